"""Keeps track of this process's models whose weights or optimizer state are sharded."""

import itertools
import logging
import queue
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.tensors import Frameworks, Sharded
from elastic.checkpoint.state.values import UnsupportedError
from elastic.collectives.group import Tensor
from elastic.dtypes import Array
from elastic.runtime.backend import LocalState
from elastic.runtime.export.shard_sizes import ShardSizes, Weight, shape_of, size_of
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh

log = logging.getLogger(__name__)

# Under each key of the state dict: a module's own table of tensors, and the name there.
TensorSlots = dict[str, tuple[Mapping[str, Any], str]]

_numbers = itertools.count()
_models: dict[int, "ShardedModel"] = {}
# Models that the script has deleted, for a thread to move to the host. None ends that thread.
COLLECTED: "queue.SimpleQueue[ShardedModel | None]" = queue.SimpleQueue()


class GuardSupport(Protocol):
    """What guarding a model's saving asks of its framework."""

    # The functions that write tensors to a file, as `module:name`.
    savers: tuple[str, ...]
    # Of the files that `save` writes.
    suffix: str
    module_type: type

    def from_numpy(self, array: Array) -> object: ...

    def save(self, state_dict: dict[str, Any], path: str) -> None: ...

    def sharded_model_of(self, value: object) -> "ShardedModel | None":
        """Returns the value's model, if it is a module of which this rank has only a shard."""


class ShardedModel:
    """Reaches a model's tensors from any thread, without running or holding its modules."""

    def __init__(
        self,
        mesh: JobMesh,
        specs: dict[Tensor, ParamSpec],
        *,
        framework: GuardSupport,
        slots: TensorSlots,
        modules: list[str],
        trains: Callable[[Tensor], bool],
        absent: Sequence[Weight] | None,
        holders: Sequence[int] | None = None,
    ) -> None:
        """`absent` is as for `ShardSizes`. `holders` is given if another library sharded it."""
        self.mesh = mesh
        self.framework = framework
        # The same on every rank, since all put their models on the mesh in one order.
        self.number = next(_numbers)
        self.specs = dict(specs)
        # False if only the optimizer's state is sharded.
        self.has_sharded_weights = absent is None or has_sharded_weights(mesh, specs.values())
        # The ranks that have one copy of the weights between them, this one included.
        self.holders = holders or _holders(mesh, specs.values())
        self.is_collected = False
        self._is_stage = absent is None
        self._slots = slots
        self._modules = modules
        self._host_copy: LocalState | None = None
        self.sizes = ShardSizes(self._own_weights(trains), absent)

    def __deepcopy__(self, _: object) -> "ShardedModel":
        return self

    def is_partial(self, parameter: Tensor) -> bool:
        """Returns whether an optimizer of this parameter has other state on another rank."""
        spec = self.specs.get(parameter)
        return spec is not None and (self._is_stage or has_sharded_weights(self.mesh, [spec]))

    def weights(self) -> LocalState:
        """Returns this rank's parameters and buffers."""
        # In this order, since another thread may be moving them.
        slots = self._slots
        if self._host_copy:
            return self._host_copy
        found = {key: table.get(name) for key, (table, name) in slots.items()}
        tensors = {key: tensor for key, tensor in found.items() if tensor is not None}
        return LocalState(list(tensors), tensors, self._modules, numbers=numbers_of(tensors))

    def note_collected(self) -> None:
        """Queues the move to the host.

        The garbage collector calls this on any thread and amid anything, so it moves no tensor.
        """
        self.is_collected = True
        if self.has_sharded_weights:
            COLLECTED.put(self)
        else:
            self._drop_tensors()

    def move_to_host(self) -> None:
        """Frees the device once the script has deleted the model.

        The weights stay on the host: when `main()` has returned here, rank 0 may yet save them.
        """
        try:
            if self.number in _models:
                self._host_copy = _on_host(self.weights())
        except (UnsupportedError, CheckpointError, RuntimeError, MemoryError) as error:
            log.debug("the weights of a deleted model are not kept: %s", error)
        self._drop_tensors()

    def forget(self) -> None:
        """Unregisters the model, and frees its copy on the host."""
        self._host_copy = None
        del _models[self.number]

    def _drop_tensors(self) -> None:
        self._slots = {}
        self.specs = {}

    def _own_weights(self, trains: Callable[[Tensor], bool]) -> list[Weight]:
        names: dict[Tensor, list[str]] = {}
        for key, (table, name) in self._slots.items():
            tensor = table.get(name)
            if tensor is not None:
                names.setdefault(tensor, []).append(key)
        weights = []
        for tensor, own_names in names.items():
            spec = self.specs.get(tensor)
            whole = spec.shape if spec else (shape_of(tensor) or ())
            shard = spec.layout.shard(whole, self.mesh.rank) if spec else None
            weight = Weight(
                names=own_names,
                whole_size=size_of(whole),
                own_size=size_of(shard.shape if shard else whole),
                is_parameter=spec is not None,
                trains=trains(tensor),
            )
            weights.append(weight)
        return weights


def has_sharded_weights(mesh: JobMesh, specs: Iterable[ParamSpec]) -> bool:
    """Returns whether no rank holds all of these parameters whole."""
    return mesh.pp > 1 or any(spec.is_sharded or spec.is_one_expert for spec in specs)


def _holders(mesh: JobMesh, specs: Iterable[ParamSpec]) -> Sequence[int]:
    axes = {"pp", "tp", "ep"}
    for spec in specs:
        # The script's own FSDP2 may shard over any axes.
        if spec.is_sharded and spec.scale is None:
            return mesh.world.ranks_along()
        if spec.is_fully_sharded:
            axes.add("sharding")
    return mesh.world.ranks_along(*sorted(axes))


def register(model: object, sharded_model: ShardedModel) -> None:
    """Adds a model, and forgets those that the script has deleted."""
    _models[sharded_model.number] = sharded_model
    for earlier in registered():
        if earlier.is_collected:
            earlier.forget()
    finalizer = weakref.finalize(model, sharded_model.note_collected)
    finalizer.atexit = False


def registered() -> list[ShardedModel]:
    """Returns the models, oldest first."""
    return list(_models.values())


def owner_of(parameter: Tensor) -> ShardedModel | None:
    """Returns the newest model that has this parameter."""
    return next((model for model in reversed(registered()) if parameter in model.specs), None)


def numbers_of(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """Names each parameter among these by its model and its place there."""
    numbers = {}
    for key, tensor in tensors.items():
        model = owner_of(tensor)
        if model:
            numbers[key] = f"{model.number}/{model.specs[tensor].number}"
    return numbers


def _on_host(state: LocalState) -> LocalState:
    frameworks = Frameworks()
    for key, tensor in state.tensors.items():
        local = frameworks.local_tensor(tensor)
        if local:
            array = local.memory.read()
            state.tensors[key] = (
                Sharded(array, local.shape, local.layout) if local.layout else array
            )
    return state
