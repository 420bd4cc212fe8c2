"""Names a job's checkpoints, and says which are due. It does no I/O."""

import re
from collections.abc import Callable
from typing import NamedTuple

from elastic.snapshot.metadata import SaveRequest, TrainingProgress

_NAME = re.compile(r"(?:loop-([0-9]+)-)?(?:epoch-([0-9]+)-)?step-([0-9]+)-gen-([0-9]+)")


class CheckpointId(NamedTuple):
    """What a checkpoint's name says. A later checkpoint has a greater one."""

    era: int
    loop: int
    step: int
    # How many are done. It orders the states of one step, such as before and after validation.
    epoch: int = 0

    @classmethod
    def of(cls, progress: TrainingProgress) -> "CheckpointId":
        return cls(progress.era, progress.loop, progress.step, progress.epoch or 0)

    @classmethod
    def parse(cls, name: str) -> "CheckpointId | None":
        """Returns None unless that is exactly a name that a job gives."""
        match = _NAME.fullmatch(name)
        if not match:
            return None
        loop, epoch, step, era = match.groups()
        parsed = cls(era=int(era), loop=int(loop or 1) - 1, step=int(step), epoch=int(epoch or 0))
        return parsed if parsed.name == name else None

    @property
    def name(self) -> str:
        loop = f"loop-{self.loop + 1}-" if self.loop else ""
        epoch = f"epoch-{self.epoch}-" if self.epoch else ""
        return f"{loop}{epoch}step-{self.step:06}-gen-{self.era}"


class DueCheckpoint(NamedTuple):
    """A checkpoint that is wanted, with that id or a later one."""

    request: SaveRequest
    id: CheckpointId


class CheckpointDirStatus(NamedTuple):
    """Which of the awaited checkpoints one listing of the folder has found."""

    # When the listing began, in monotonic seconds.
    began: float = 0.0
    found: frozenset[DueCheckpoint] = frozenset()
    missing: frozenset[DueCheckpoint] = frozenset()


def is_milestone(progress: TrainingProgress, folder_has: Callable[[DueCheckpoint], bool]) -> bool:
    """Returns whether a checkpoint with that progress, about to be committed, is never pruned.

    It also stands in for an earlier milestone that the folder lacks. That one can no longer be
    written once this is there, and the loop may end before the workers ask for another.
    """
    if progress.save_request == SaveRequest.KEEP:
        return True
    return any(
        not folder_has(DueCheckpoint(SaveRequest.KEEP, CheckpointId(*fields)))
        for request, *fields in progress.pending
        if request == SaveRequest.KEEP
    )
