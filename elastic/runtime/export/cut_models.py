"""The models of this process whose weights or optimizer state are spread over several ranks."""

import itertools
import logging
import queue
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from elastic.checkpoint.state.tensors import Frameworks, Sharded
from elastic.checkpoint.state.values import UnsupportedError
from elastic.collectives.group import Tensor
from elastic.runtime.export.gathering import LocalState
from elastic.runtime.export.part_shapes import PartShapes, Weight, shape_of, size_of
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh

log = logging.getLogger(__name__)

# Under each key of the state dict: a module's own table of tensors, and the name there.
Tables = dict[str, tuple[Mapping[str, Any], str]]

_numbers = itertools.count()
_models: dict[int, "CutModel"] = {}
# Models that the script has let go of, for a thread to move to the host. None ends that thread.
COLLECTED: "queue.SimpleQueue[CutModel | None]" = queue.SimpleQueue()


class CutModel:
    """Reaches a model's tensors from any thread, without running or holding its modules."""

    def __init__(
        self,
        mesh: JobMesh,
        spreads: dict[Tensor, ParamSpec],
        *,
        tables: Tables,
        modules: list[str],
        trains: Callable[[Tensor], bool],
        absent: Sequence[Weight] | None,
        holders: Sequence[int] | None = None,
    ) -> None:
        """`absent` is as for `PartShapes`. `holders` is given if another library has cut it."""
        self.mesh = mesh
        # The same on every rank, since all put their models on the mesh in one order.
        self.number = next(_numbers)
        self.spreads = dict(spreads)
        # False if only the optimizer's state is sharded.
        self.has_cut_weights = absent is None or has_cut_weights(mesh, spreads.values())
        # The ranks that have one copy of the weights between them, this one included.
        self.holders = holders or _holders(mesh, spreads.values())
        self.is_collected = False
        self._is_stage = absent is None
        self._tables = tables
        self._modules = modules
        self._host_copy: LocalState | None = None
        self.shapes = PartShapes(self._own_weights(trains), absent)

    def __deepcopy__(self, _: object) -> "CutModel":
        return self

    def is_partial(self, parameter: Tensor) -> bool:
        """Whether an optimizer that has this parameter has other state on another rank."""
        spread = self.spreads.get(parameter)
        return spread is not None and (self._is_stage or has_cut_weights(self.mesh, [spread]))

    def weights(self) -> LocalState:
        """Returns this rank's parameters and buffers."""
        # In this order, since another thread may be moving them.
        tables = self._tables
        if self._host_copy:
            return self._host_copy
        found = {key: table.get(name) for key, (table, name) in tables.items()}
        tensors = {key: tensor for key, tensor in found.items() if tensor is not None}
        return LocalState(list(tensors), tensors, self._modules, numbers=numbers_of(tensors))

    def note_collected(self) -> None:
        """Runs in the garbage collector, on any thread and amid anything, so it moves no tensor."""
        self.is_collected = True
        if self.has_cut_weights:
            COLLECTED.put(self)
        else:
            self._let_go()

    def move_to_host(self) -> None:
        """Frees the device once the script has let go of the model.

        The weights stay on the host: when `main()` has returned here, rank 0 may yet save them.
        """
        try:
            if self.number in _models:
                self._host_copy = _on_host(self.weights())
        except (UnsupportedError, RuntimeError, MemoryError) as error:
            log.debug("the weights of a deleted model are not kept: %s", error)
        self._let_go()

    def _let_go(self) -> None:
        self._tables = {}
        self.spreads = {}

    def _own_weights(self, trains: Callable[[Tensor], bool]) -> list[Weight]:
        names: dict[Tensor, list[str]] = {}
        for key, (table, name) in self._tables.items():
            if (tensor := table.get(name)) is not None:
                names.setdefault(tensor, []).append(key)
        weights = []
        for tensor, own_names in names.items():
            spread = self.spreads.get(tensor)
            whole = spread.shape if spread else shape_of(tensor) or ()
            shard = spread.layout.shard(whole, self.mesh.rank) if spread else None
            weight = Weight(
                names=own_names,
                whole_size=size_of(whole),
                own_size=size_of(shard.shape if shard else whole),
                is_parameter=spread is not None,
                trains=trains(tensor),
            )
            weights.append(weight)
        return weights

    def forget(self) -> None:
        self._host_copy = None
        del _models[self.number]


def has_cut_weights(mesh: JobMesh, spreads: Iterable[ParamSpec]) -> bool:
    return mesh.pp > 1 or any(spread.is_sharded or spread.is_one_expert for spread in spreads)


def _holders(mesh: JobMesh, spreads: Iterable[ParamSpec]) -> Sequence[int]:
    axes = {"pp", "tp", "ep"}
    for spread in spreads:
        # The script's own FSDP2 may shard over any axes.
        if spread.is_sharded and spread.scale is None:
            return mesh.world.ranks_along()
        if spread.is_fully_sharded:
            axes.add("sharding")
    return mesh.world.ranks_along(*sorted(axes))


def register(model: object, cut_model: CutModel) -> None:
    _models[cut_model.number] = cut_model
    for earlier in registered():
        if earlier.is_collected:
            earlier.forget()
    finalizer = weakref.finalize(model, cut_model.note_collected)
    finalizer.atexit = False


def registered() -> list[CutModel]:
    """Oldest first."""
    return list(_models.values())


def owner_of(parameter: Tensor) -> CutModel | None:
    return next((model for model in reversed(registered()) if parameter in model.spreads), None)


def numbers_of(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Names each parameter among these by its model and its place there."""
    numbers = {}
    for key, tensor in tensors.items():
        if model := owner_of(tensor):
            numbers[key] = f"{model.number}/{model.spreads[tensor].number}"
    return numbers


def _on_host(state: LocalState) -> LocalState:
    frameworks = Frameworks()
    for key, tensor in state.tensors.items():
        if held := frameworks.local_tensor(tensor):
            array = held.memory.read()
            state.tensors[key] = Sharded(array, held.shape, held.layout) if held.layout else array
    return state
