"""The `Backend` interface: what a running job asks of the framework that it trains with."""

import importlib.util
import sys
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, cast

from elastic.collectives.store import Store
from elastic.dtypes import Array
from elastic.errors import TrainingError
from elastic.framework import FRAMEWORKS, imported_plugins, plugin_of
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch
from elastic.runtime.meeting import Meet
from elastic.runtime.monitor.flight_recorder import Recorder
from elastic.sharding.grid import Grid

if TYPE_CHECKING:
    from elastic.runtime.data.loaders.adapter import LoaderAdapter
    from elastic.runtime.job_mesh import JobMesh

# Takes the model's output and the batch.
LossFunction = Callable[[Any, Any], Any]
# Takes a batch, and returns how many things its loss is the mean of.
WeightFunction = Callable[[Any], Any]
Collate = Callable[[list[Any]], Any]


class Evaluator(Protocol):
    """A model's forward passes for one `job.evaluate`."""

    @property
    def weight(self) -> WeightFunction | None:
        """What the model's own loss is the mean of. None counts samples."""

    def start_reading(self, number: Any) -> Callable[[], float]:
        """Returns a function that gives a tensor's only element. Only that waits for a device."""

    def evaluating(self, seed: int) -> AbstractContextManager[None]:
        """Sets eval mode and no gradients. Afterwards the model and generators are as before."""

    def measure(self, loaded: LoadedMicroBatch, counts: bool) -> tuple[Any] | None:
        """Returns `(loss_fn(...),)` for a micro-batch, or None before the last pipeline stage."""


@dataclass
class LocalState:
    """One rank's state dict, under the keys that the model has with no wrappers."""

    # Of `tensors` and `objects` together, in the model's order.
    keys: list[str]
    tensors: dict[str, Any]
    # The modules' names in order, including the stubs of other pipeline stages.
    modules: list[str]
    # What is not a tensor, such as a module's extra state.
    objects: dict[str, Any] = field(default_factory=dict)
    # Each parameter's place in the whole model, which shows the ties that no one rank sees.
    numbers: dict[str, str] = field(default_factory=dict)
    # What torch records about each module, by its name.
    metadata: dict[str, Any] = field(default_factory=dict)


@dataclass
class WholeState:
    """The whole model's state dict, on the host."""

    values: OrderedDict[str, Any]
    metadata: dict[str, Any]
    # The fused weights of Paddle's fleet that are only their shards end to end.
    in_rank_order: list[str]


class StateDicts(Protocol):
    """What `job.full_state_dict` asks of a framework."""

    def local_state(self, model: object, mesh: "JobMesh") -> LocalState:
        """Returns this rank's state dict, or refuses what is not the framework's model."""

    def broadcast(self, data: Array, root: int, mesh: "JobMesh") -> None:
        """Fills an array of bytes on the host with the root's, on all ranks."""

    def from_numpy(self, array: Array) -> object: ...

    def as_state_dict(self, whole: WholeState) -> dict[str, Any]: ...

    def guard_if_sharded(self, value: object, mesh: "JobMesh") -> None:
        """Guards the saving of a model that the script has sharded itself."""


class Backend(Protocol):
    """A framework, once this process has joined the job with it. It is `mesh.backend`."""

    # "torch" or "paddle".
    framework: str
    # In the framework's own form.
    device: Any
    # What carries the collectives, such as "nccl". It is the `backend=` of `elastic.init`.
    library: str
    # In seconds, of a wait for other ranks.
    timeout: float

    @property
    def store(self) -> Store: ...

    @property
    def state_dicts(self) -> StateDicts: ...

    def share_communicator(self, ranks: Sequence[int], name: str) -> None:
        """Has our group of those ranks use the framework's own, if it can. All ranks call it."""

    def process_group(self, ranks: Sequence[int], name: str) -> Any:
        """Returns the framework's own group of those ranks."""

    def device_mesh(self, grid: Grid, axes: Sequence[str]) -> Any:
        """Returns the framework's own mesh over those axes, through this rank."""

    def load(
        self, dataset: Any, collate: Collate | None, steps: Iterable[list[MicroBatch]], loaders: int
    ) -> Generator[list[LoadedMicroBatch], None, None]:
        """Yields each step's micro-batches, which that many processes load ahead."""

    def reduces_gradients(self, value: object) -> bool:
        """Returns whether it is a model whose gradients the framework reduces, as under DDP."""

    def watch_optimizers(self) -> None:
        """Has each optimizer's step call `updates.note_training` from now on."""

    def describe_loader(self, given: Any) -> "LoaderAdapter":
        """Wraps a script's `DataLoader`, or refuses another framework's."""

    def own_pass(self, mesh: "JobMesh", loaded: LoadedMicroBatch) -> AbstractContextManager[Any]:
        """Gives the batch on the device, and seeds the generators for the script's own passes."""

    def framework_type(self, device: Any) -> Any:
        """Returns the `Framework`, with its operations on modules."""

    def loop_norms(self, mesh: "JobMesh", state: object) -> Any:
        """Returns the `LoopNorms` of a loop with that state."""

    def bare_models(self, mesh: "JobMesh", state: object) -> Any:
        """Returns the `BareModels` of a loop with that state."""

    def prepare_loader(self) -> None:
        """Prepares a process that has been forked to load data."""

    def forward_backward(
        self,
        mesh: "JobMesh",
        model: Any,
        loaded: list[LoadedMicroBatch],
        *,
        loss_fn: LossFunction | None,
        weight: WeightFunction | None,
        scaler: Any,
    ) -> Any:
        """Adds the gradients of the global batch's mean loss, and returns that loss."""

    def evaluator(self, mesh: "JobMesh", model: Any, loss_fn: LossFunction | None) -> Evaluator:
        """Returns what runs the model for one `job.evaluate`."""

    def call_recorder(self) -> Recorder | None:
        """Returns the framework's record of the collectives that it makes without us, if any."""

    def abort(self) -> None:
        """Aborts all of the framework's own groups at once, the script's too, with a deadline."""

    def close(self) -> None:
        """Leaves the job, as the process exits."""


class BackendPlugin(Protocol):
    """What a job asks of a framework's plugin."""

    def start_backend(self, library: str, device: Any, timeout: float, meet: Meet) -> Backend:
        """Joins the job. `library` is the `backend=` of `elastic.init`.

        It calls `meet` once it has the store, and before it makes any process group.
        """

    def guard_libraries(self) -> None:
        """Keeps libraries that count the workers themselves from changing what a step does."""

    def peft_models(self, state: object) -> list[dict[str, Any]]:
        """Describes the PEFT models in the state, for a checkpoint's metadata."""


def choose_framework(framework: str | None) -> str:
    """Returns the framework that is named, or else imported, or else installed."""
    if framework not in (None, *FRAMEWORKS):
        raise TrainingError(f"there is no framework {framework!r}. Use {' or '.join(FRAMEWORKS)}.")
    names = [framework] if framework else FRAMEWORKS
    imported = [name for name in names if name in sys.modules]
    found = imported or [name for name in names if importlib.util.find_spec(name)]
    if not found:
        extras = " or ".join(f"elastic-run[{name}]" for name in names)
        raise TrainingError(f"elastic.init() needs {' or '.join(names)}. Install {extras}.")
    return found[0]


def start_backend(
    framework: str, *, library: str, device: Any, timeout: float, meet: Meet
) -> Backend:
    """Joins the job with that framework. Every rank calls it."""
    return cast(BackendPlugin, plugin_of(framework)).start_backend(library, device, timeout, meet)


def backend_plugins() -> list[BackendPlugin]:
    """Returns the plugin of each framework that the script has imported."""
    return cast(list[BackendPlugin], imported_plugins())


def check_framework(of_model: str, backend: Backend) -> None:
    """Refuses a model of another framework than the job's."""
    if of_model != backend.framework:
        raise TrainingError(
            f"the model is {of_model}'s, and elastic.init() has chosen {backend.framework}. Call "
            f'elastic.init(framework="{of_model}").'
        )
