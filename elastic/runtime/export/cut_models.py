"""The models of this process whose weights or optimizer state are spread over several ranks."""

import itertools
import logging
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

from elastic.checkpoint.live import Frameworks, Sharded
from elastic.checkpoint.values import UnsupportedError
from elastic.collectives.group import Tensor
from elastic.runtime.export.gathering import LocalState
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.spread import Spread

log = logging.getLogger("elastic")

# Under each key of the state dict: a module's own table of tensors, and the name there.
Tables = dict[str, tuple[Mapping[str, Any], str]]

_numbers = itertools.count()
_models: dict[int, "CutModel"] = {}


class CutModel:
    """Reaches a model's tensors from any thread, without running or holding its modules."""

    def __init__(
        self, mesh: JobMesh, spreads: dict[Tensor, Spread], tables: Tables, modules: list[str]
    ) -> None:
        self.mesh = mesh
        # The same on every rank, since all put their models on the mesh in one order.
        self.number = next(_numbers)
        self.spreads = dict(spreads)
        # False if only the optimizer's state is sharded.
        self.has_cut_weights = has_cut_weights(mesh, spreads.values())
        self.is_collected = False
        self._tables = tables
        self._modules = modules
        self._host_copy: LocalState | None = None

    def __deepcopy__(self, _: object) -> "CutModel":
        return self

    def is_partial(self, parameter: Tensor) -> bool:
        """Whether an optimizer that has this parameter has other state on another rank."""
        spread = self.spreads.get(parameter)
        return spread is not None and has_cut_weights(self.mesh, [spread])

    def weights(self) -> LocalState:
        """Returns this rank's parameters and buffers."""
        if self._host_copy:
            return self._host_copy
        found = {key: table.get(name) for key, (table, name) in self._tables.items()}
        tensors = {key: tensor for key, tensor in found.items() if tensor is not None}
        return LocalState(list(tensors), tensors, self._modules, numbers=numbers_of(tensors))

    def move_to_host(self) -> None:
        """Frees the device once the script has let go of the model.

        The weights stay on the host: when `main()` has returned here, rank 0 may yet save them.
        """
        self.is_collected = True
        if self.has_cut_weights:
            try:
                self._host_copy = _on_host(self.weights())
            except UnsupportedError as error:
                log.debug("the weights of a deleted model are not kept: %s", error)
        self._tables = {}
        self.spreads = {}

    def forget(self) -> None:
        self._host_copy = None
        del _models[self.number]


def has_cut_weights(mesh: JobMesh, spreads: Iterable[Spread]) -> bool:
    return mesh.pp > 1 or any(spread.is_cut or spread.is_one_expert for spread in spreads)


def register(model: object, cut_model: CutModel) -> None:
    for earlier in registered():
        if earlier.is_collected:
            earlier.forget()
    _models[cut_model.number] = cut_model
    finalizer = weakref.finalize(model, cut_model.move_to_host)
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
        if held := frameworks.hold(tensor):
            array = held.memory.read()
            state.tensors[key] = Sharded(array, held.shape, held.layout) if held.layout else array
    return state
