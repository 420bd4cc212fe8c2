"""A job's checkpoints in `--checkpoint-dir`.

Each name carries its era, so a generation that was cut off and still runs can overwrite nothing
of a later one's. Nor does it prune that, and what it wrote is never preferred.
"""

import contextlib
import os
import re
from typing import Any, NamedTuple

from elastic.checkpoint import index, series
from elastic.checkpoint.draft import STAGED
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.reader import Reader
from elastic.checkpoint.storage import Place, explained, place
from elastic.checkpoint.tensor_file import Outgoing
from elastic.dtypes import BY_NAME
from elastic.runtime.recovery.parts import Progress

# In each rank's file, and not in the index, so that it is no part of the user's state.
_GENERATORS = "__generators__"
_FIELDS = ("run", "generation", "era", "loop", "step", "order")
_NAME = re.compile(r"(?:loop-([0-9]+)-)?step-([0-9]+)-gen-([0-9]+)")


class Stamp(NamedTuple):
    era: int
    loop: int
    step: int

    @classmethod
    def of(cls, progress: Progress) -> "Stamp":
        return cls(progress.era, *progress.place)

    @classmethod
    def parse(cls, name: str) -> "Stamp | None":
        match = _NAME.fullmatch(name)
        stamp = cls(int(match[3]), int(match[1] or 1) - 1, int(match[2])) if match else None
        return stamp if stamp and stamp.name == name else None

    @property
    def name(self) -> str:
        return f"loop-{self.loop + 1}-" * bool(self.loop) + f"step-{self.step:06}-gen-{self.era}"


class Folder:
    def __init__(self, location: str) -> None:
        self.place = place(location)

    def check_writable(self) -> None:
        with explained("create", self.place):
            self.place.make_folder()
        if self.place.renames and not os.access(self.place.path, os.W_OK | os.X_OK):
            raise CheckpointError(f"cannot write in {self.place}. Name a folder that you own.")

    def stamps(self) -> list[Stamp]:
        """Of the finished checkpoints, newest first."""
        with explained("read", self.place):
            found = filter(None, map(Stamp.parse, self.place.names()))
            return sorted((it for it in found if (self.at(it) / index.NAME).exists()), reverse=True)

    def at(self, stamp: Stamp) -> Place:
        return self.place / stamp.name

    def lacks(self, progress: Progress) -> bool:
        """False too if a later generation has written here."""
        stamp = Stamp.of(progress)
        return all(other < stamp and other[1:] != stamp[1:] for other in self.stamps()[:1])

    def prune(self, saved: Stamp, keep: int) -> None:
        older = [stamp for stamp in self.stamps() if stamp < saved]
        # A damaged one must not take a good one's place.
        kept = [stamp for stamp in older if series.looks_whole(self.at(stamp))][: keep - 1]
        with explained("prune", self.place):
            for name in self.place.names():
                staged = STAGED.fullmatch(name)
                stamp = Stamp.parse(staged[1] if staged else name)
                if stamp and stamp < saved and staged:
                    (self.place / name).remove()
                elif stamp and stamp < saved and stamp not in kept:
                    with contextlib.suppress(FileNotFoundError):
                        series.remove(self.place / name)


class Stored:
    """A checkpoint, with what a snapshot has too."""

    def __init__(self, folder: Place) -> None:
        self.reader = reader = Reader(folder)
        self.world_size = reader.index.world_size
        if reader.index.job is None:
            raise CheckpointError(
                f"{folder} was not written by job.steps, so its step is unknown. Move it "
                "elsewhere, and load it with elastic.checkpoint.load before the loop."
            )
        try:
            self.progress = Progress(*(reader.index.job[name] for name in _FIELDS))
        except (KeyError, TypeError) as error:
            raise DamagedError.of(folder / index.NAME, f"its job lacks {error}") from None

    @property
    def state(self) -> Any:
        return self.reader.state

    def generators(self, rank: int) -> bytes | None:
        file = self.reader.file_of(rank) if rank in self.reader.index.files else None
        if file is None or _GENERATORS not in file.slots:
            return None
        return file.tensor(_GENERATORS).array().tobytes()


def job_field(progress: Progress) -> dict[str, Any]:
    return {name: getattr(progress, name) for name in _FIELDS}


def generators_slot(data: bytes | None) -> list[Outgoing]:
    if data is None:
        return []
    return [Outgoing(_GENERATORS, BY_NAME["uint8"], (len(data),), lambda: [memoryview(data)])]
