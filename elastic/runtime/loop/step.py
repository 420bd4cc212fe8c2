"""One step of `job.steps`, as the script gets it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.backend import LoadedMicroBatch, LossFunction, WeightFunction
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step_batches import StepBatches, unscaled
from elastic.runtime.loop.updates import note_training
from elastic.snapshot.skips import Skips, batch_of

# MERGED
# What one loop of `job.steps` has yet to do, and how its steps reach those who keep the state.


@dataclass(frozen=True)
class LoopContext:
    # Counted from 0 in each epoch.
    indices: range
    save: Callable[[bool], None]
    # Takes whether it is for good, and not only for this launch.
    stop: Callable[[bool], None] = lambda _: None
    # Takes a step's global index.
    is_replay: Callable[[int], bool] = lambda _: False
    skips: Skips = ()
    # For a checkpoint that another library writes after that many steps. Every rank calls it.
    check_finite: Callable[[int], None] = lambda _: None
    # None outside `job.epochs`.
    epoch: int | None = None
    # How many steps the earlier epochs had.
    first: int = 0
    # In `job.epochs`, by their global indices: the steps that are skipped, in place of `skips`.
    left_out: Skips = ()

    def is_left_out(self, index: int) -> bool:
        return any(start <= self.first + index < stop for start, stop in self.left_out)

    def follows_skip(self, index: int) -> bool:
        """Whether this loop has skipped a batch by that step."""
        here = self.first + index
        has_left_out = any(start <= here and stop > self.first for start, stop in self.left_out)
        return has_left_out or self.batch_of(index) != index

    def batch_of(self, index: int) -> int:
        """The number of the global batch that a step trains on. It is greater after a skip."""
        return batch_of(index, self.skips)


# MERGED
# What each of this rank's micro-batches counts for in the global batch.


def loss_fractions(
    model: GradSync, loaded: list[LoadedMicroBatch], weight: WeightFunction | None
) -> list[float]:
    mesh = model.mesh
    weights = [micro_batch_weight(one, weight) for one in loaded]
    total = model.autograd.float64_tensor([sum(weights)], mesh.backend.device)
    if mesh.data_size > 1:
        mesh.group("dp", "sharding").all_reduce(total)
    return [own and own / total.item() for own in weights]


def expert_parameters(model: GradSync) -> set[Tensor]:
    """Returns the parameters whose gradient also comes from other ranks' micro-batches."""
    if model.mesh.ep == 1:
        return set()
    spreads = model.specs.items()
    return {parameter for parameter, spread in spreads if "ep" in spread.layout.grid.names}


def micro_batch_weight(loaded: LoadedMicroBatch, weight: WeightFunction | None) -> float:
    if loaded.spec.is_padding:
        return 0.0
    return _checked(weight(loaded.batch)) if weight else float(len(loaded.spec.samples))


def _checked(weight: Any) -> float:
    try:
        if 0 <= float(weight) < float("inf"):
            return float(weight)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TrainingError(
        f"weight(batch) gave {weight!r}. It must be one number: how many things the loss is "
        "the mean of."
    )


class LocalBatch(NamedTuple):
    """A rank's part of one global batch."""

    batches: list[LoadedMicroBatch]
    # Names the samples of all of it, when it is asked.
    samples: Callable[[], list[Any]]
    # How many micro-batches all ranks have together, less the fillers.
    micro_batches: int = 1


class Step:
    def __init__(
        self, index: int, mesh: JobMesh, loop: LoopContext, local_batch: LocalBatch | None
    ) -> None:
        self.index = index
        # Counts on through the epochs of `job.epochs`.
        self.global_index = loop.first + index
        self._mesh = mesh
        self._loop = loop
        self._local_batch = local_batch
        self._batches: StepBatches | None = None

    @property
    def samples(self) -> list[Any]:
        """The global batch, as indices into the dataset, or of a stream as (shard, number)."""
        return self._require_data("samples").samples()

    @property
    def batches(self) -> StepBatches:
        """This rank's micro-batches, for the script's own passes. Its `len()` is of all ranks'."""
        if self._batches is None:
            local_batch = self._require_data("batches")
            self._batches = StepBatches(self._mesh, local_batch.batches, local_batch.micro_batches)
        StepBatches.current = self._batches
        return self._batches

    @property
    def batch_index(self) -> int:
        """Which global batch it trains on: its own index, until batches have been skipped."""
        return self._loop.batch_of(self.index)

    @property
    def is_replay(self) -> bool:
        """Whether the job had finished this step before, and has gone back."""
        return self._loop.is_replay(self.global_index)

    def save(self, keep: bool = False) -> None:
        """Asks for a checkpoint at the end of this step. With `keep`, it is never pruned."""
        self._loop.save(keep)

    def stop(self) -> None:
        """Ends the training after this step, for good. Every rank calls it."""
        self._loop.stop(True)

    def forward_backward(
        self,
        model: Any,
        loss_fn: LossFunction | None = None,
        weight: WeightFunction | None = None,
        *,
        scaler: Any = None,
    ) -> Any:
        """Adds the gradients of the global batch's mean loss, which it returns on every rank."""
        mesh = self._mesh
        batches = self._require_data("forward_backward").batches
        note_training()
        with unscaled():
            return mesh.backend.forward_backward(
                mesh, model, batches, loss_fn=loss_fn, weight=weight, scaler=scaler
            )

    def _require_data(self, name: str) -> LocalBatch:
        if self._local_batch is None:
            raise TrainingError(
                f"step.{name} needs data. Give job.steps dataset= and global_batch=."
            )
        return self._local_batch
