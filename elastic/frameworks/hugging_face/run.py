"""One call of `Trainer.train`, as a loop of `job.steps` that Trainer's own loop pulls along."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from elastic.frameworks.hugging_face.epochs import Epochs, changed
from elastic.frameworks.hugging_face.folders import Folders
from elastic.frameworks.hugging_face.record import Record
from elastic.frameworks.hugging_face.refusals import refuse
from elastic.frameworks.torch.training import seeds
from elastic.runtime.batches import host_seeded
from elastic.runtime.errors import TrainingError
from elastic.runtime.job import Job
from elastic.runtime.trainer import Loaded


class Run:
    # Set as Trainer gets to them.
    loader: Any
    epochs: Epochs
    prepared: tuple[Any, Any]
    record: Record

    def __init__(self, job: Job, folders: Folders) -> None:
        self._job, self.folders = job, folders
        self._steps: Any = None
        self._has_stepped = False
        # Why Trainer's own checkpoint cannot be used. It matters only if the job has no state.
        self._unreadable: str | None = None
        self._waiting: Iterator[Loaded] = iter(())
        # In the current step, on all ranks together.
        self.micro_batches = 0
        self.is_filler = False

    def choose_checkpoint(self, asked: Any) -> str | None:
        """Of Trainer's own. Whatever `job.steps` has kept is loaded over it."""
        self.folders.sweep()
        if (checkpoint := self.folders.agree_on(asked)) is None:
            return None
        holders = self.folders.holders(checkpoint)
        if len(holders) == self._job.world_size:
            return checkpoint
        self._unreadable = f"{checkpoint} is no whole checkpoint of Trainer's. Name another."
        if holders:
            lacking = next(rank for rank in range(self._job.world_size) if rank not in holders)
            self._unreadable = (
                f"rank {holders[0]} has {checkpoint}, and rank {lacking} has not. Copy it to every "
                "node, or name an output_dir that all nodes share."
            )
        return None

    def begin(self, total: int, state: dict[str, Any], record: Record) -> bool:
        """Restores the state. Returns whether any step is left."""
        self.record = record
        self._steps = self._job.steps(total, state, dataset=self.epochs)
        has_steps = next(self._steps, None) is not None
        if self._unreadable and has_steps and not record.was_restored:
            raise TrainingError(f"cannot resume: {self._unreadable}")
        return has_steps

    def next_batches(self) -> list[Loaded]:
        """Ends the step before. For a planned change it raises `SystemExit`."""
        if self._has_stepped:
            self.record.note()
            next(self._steps)
        batches, self.micro_batches = self.epochs.current
        self._has_stepped, self._waiting = True, iter(batches)
        return batches

    @contextlib.contextmanager
    def micro_batch(self, accelerator: Any, model: Any) -> Iterator[int]:
        """Gives the weight of its loss, which turns the mean over the ranks into a sum."""
        of = next(self._waiting).of
        self.is_filler, backward = of.is_filler, accelerator.backward
        calls: list[Any] = []
        ranks = self._job.world_size

        def weighted_backward(loss: Any, **keywords: Any) -> None:
            calls.append(None)
            backward(loss * 0 if of.is_filler else loss, **keywords)

        with (
            host_seeded(of.seed),
            seeds.seeded(of.seed, self._job.device),
            changed(accelerator, backward=weighted_backward),
        ):
            yield 0 if of.is_filler else ranks
        if not calls:
            raise refuse(
                "a training_step that runs backward by itself",
                "Call self.accelerator.backward(loss), through which the loss is weighted",
            )
        # DDP has taken the mean. A weight on the loss would round bfloat16 otherwise on each size.
        if accelerator.sync_gradients and ranks > 1:
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(ranks)

    def end(self, is_finished: bool) -> None:
        """A callback that stops the training early leaves the loop as a `break` does."""
        if self._has_stepped:
            self.record.note()
        if is_finished and self._has_stepped:
            next(self._steps, None)
        self.close()

    def close(self) -> None:
        self.is_filler = False
        if self._steps is not None:
            self._steps.close()

    def say(self, text: str) -> None:
        if self._job.rank == 0:
            print(f"[elastic] {text}", file=sys.stderr)
