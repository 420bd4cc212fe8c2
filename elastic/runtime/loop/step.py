"""One step of `job.steps` as the script gets it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic.errors import TrainingError
from elastic.runtime.backend import LossFunction, WeightFunction
from elastic.runtime.data.sampler import LoadedMicroBatch
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.step_batches import StepBatches, unscaled
from elastic.runtime.loop.updates import note_training
from elastic.snapshot.skips import Skips, batch_of


@dataclass(frozen=True)
class LoopContext:
    """Tells a data source which steps a loop has left, and connects each step to that loop."""

    # Counted from 0 in each epoch.
    indices: range
    # Takes whether the checkpoint is never to be pruned.
    save: Callable[[bool], None]
    # Takes whether it is for good, and not only for this launch.
    stop: Callable[[bool], None] = lambda _: None
    # Takes a step's global index.
    is_replay: Callable[[int], bool] = lambda _: False
    # Outside `job.epochs`: the batches that are skipped. Later steps move up in the data.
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
        """Returns whether the script does not get that step at all."""
        return any(start <= self.first + index < stop for start, stop in self.left_out)

    def follows_skip(self, index: int) -> bool:
        """Returns whether this loop has skipped a batch by that step."""
        global_index = self.first + index
        has_left_out = any(
            start <= global_index and stop > self.first for start, stop in self.left_out
        )
        return has_left_out or self.batch_of(index) != index

    def batch_of(self, index: int) -> int:
        """Returns the number of the global batch that a step trains on. A skip makes it greater."""
        return batch_of(index, self.skips)


class LocalBatch(NamedTuple):
    """A rank's part of one global batch."""

    batches: list[LoadedMicroBatch]
    # Lists the samples of the whole global batch.
    samples: Callable[[], list[Any]]
    # How many micro-batches all ranks have together, not counting padding.
    micro_batches: int = 1


class Step:
    """What the script gets for one optimizer step: its index, its data, and controls."""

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
            self._batches = StepBatches(
                self._mesh,
                local_batch.batches,
                global_count=local_batch.micro_batches,
                earlier_steps=self.index - self._loop.indices.start,
            )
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
