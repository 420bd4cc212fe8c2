"""What one loop of `job.steps` has yet to do, and how its steps reach those who keep the state."""

from collections.abc import Callable
from dataclasses import dataclass

from elastic.runtime.skips import Skips, batch_of


@dataclass(frozen=True)
class Course:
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
