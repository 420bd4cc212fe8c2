"""One step of `job.steps`, as the script gets it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from elastic.runtime.course import Course
from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.own_passes import StepBatches, unscaled
from elastic.runtime.trainer import Loaded, LossFunction, WeightFunction
from elastic.runtime.updates import note_training


class Share(NamedTuple):
    """A rank's part of one global batch."""

    batches: list[Loaded]
    # Names the samples of all of it, when it is asked.
    samples: Callable[[], list[Any]]
    # How many micro-batches all ranks have together, less the fillers.
    micro_batches: int = 1


class Step:
    def __init__(self, index: int, mesh: JobMesh, course: Course, share: Share | None) -> None:
        self.index = index
        # Counts on through the epochs of `job.epochs`.
        self.global_index = course.first + index
        self._mesh, self._course, self._share = mesh, course, share
        self._batches: StepBatches | None = None

    @property
    def samples(self) -> list[Any]:
        """The global batch, as indices into the dataset, or of a stream as (shard, number)."""
        return self._need_share("samples").samples()

    @property
    def batches(self) -> StepBatches:
        """This rank's micro-batches, for the script's own passes. Its `len()` is of all ranks'."""
        if self._batches is None:
            share = self._need_share("batches")
            self._batches = StepBatches(self._mesh, share.batches, share.micro_batches)
        StepBatches.current = self._batches
        return self._batches

    @property
    def batch_index(self) -> int:
        """Which global batch it trains on: its own index, until batches have been skipped."""
        return self._course.batch_of(self.index)

    @property
    def is_replay(self) -> bool:
        """Whether the job had finished this step before, and has gone back."""
        return self._course.is_replay(self.global_index)

    def save(self, keep: bool = False) -> None:
        """Asks for a checkpoint at the end of this step. With `keep`, it is never pruned."""
        self._course.save(keep)

    def stop(self) -> None:
        """Ends the training after this step, for good. Every rank calls it."""
        self._course.stop(True)

    def forward_backward(
        self,
        model: Any,
        loss_fn: LossFunction | None = None,
        weight: WeightFunction | None = None,
        *,
        scaler: Any = None,
    ) -> Any:
        """Adds the gradients of the global batch's mean loss, which it returns on every rank."""
        mesh, batches = self._mesh, self._need_share("forward_backward").batches
        note_training()
        with unscaled():
            return mesh.trainer.forward_backward(mesh, model, batches, loss_fn, weight, scaler)

    def _need_share(self, name: str) -> Share:
        if self._share is None:
            raise TrainingError(
                f"step.{name} needs data. Give job.steps dataset= and global_batch=."
            )
        return self._share
