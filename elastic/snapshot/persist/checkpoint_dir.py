"""A job's checkpoints in `--checkpoint-dir`.

Each name carries its era, so a generation that was cut off and still runs can overwrite nothing
of a later one's. Nor does it prune that, and what it wrote is never preferred.
"""

import contextlib
import os
import re
import secrets
import time
from typing import Any

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.storage import directory, index
from elastic.checkpoint.storage.directory import STAGED
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors, storage_path
from elastic.checkpoint.storage.reader import CheckpointReader
from elastic.checkpoint.storage.safetensors import TensorWrite
from elastic.dtypes import BY_NAME
from elastic.formatting import listed
from elastic.snapshot.checkpoint_id import CheckpointId, DueCheckpoint, is_milestone
from elastic.snapshot.client import frozen
from elastic.snapshot.metadata import Boundary, SaveRequest, TrainingProgress
from elastic.snapshot.persist.owner import Owner, read_owner

# In each rank's file, and not in the index, so that it is no part of the user's state.
_GENERATORS = "__generators__"
_FIELDS = ("run", "generation", "era", "loop", "step", "order")
# Earlier releases have not written these.
_LATER_FIELDS = (
    *("skipped", "resumed_from", "exempt"),
    *("total", "finish", "epoch", "epoch_start", "boundaries", "script", "epoch_length"),
)
# A checkpoint with a file of this name is never pruned.
KEEP = "KEEP"
# A job may be pointed at a folder that holds much else.
_MOST_LOOKED_INTO = 100
_PROBE_INTERVAL = 0.5


class FolderInUseError(CheckpointError):
    """Another job has the folder."""

    @classmethod
    def held_by(cls, owner: Owner, folder: StoragePath) -> "FolderInUseError":
        return cls(
            f"another job ({owner}) is using {folder}. Give each job a --checkpoint-dir of its "
            "own, or end that job first."
        )


class CheckpointDir:
    def __init__(self, location: str) -> None:
        self.root = storage_path(location)

    def check_writable(self) -> None:
        with explain_os_errors("create", self.root):
            self.root.make_folder()
        if self.root.is_local and not os.access(self.root.path, os.W_OK | os.X_OK):
            raise CheckpointError(f"cannot write in {self.root}. Name a folder that you own.")

    def wait_until_writable(self, patience: float) -> None:
        """Returns once a file can be written here, or after that many seconds."""
        deadline = time.monotonic() + patience
        probe = self.root / f".probe.{secrets.token_hex(4)}.partial"
        while time.monotonic() < deadline:
            try:
                self.root.make_folder()
                probe.replace_with(b"\n")
                probe.remove()
                return
            except OSError:
                time.sleep(_PROBE_INTERVAL)

    def checkpoints(self) -> list[CheckpointId]:
        """Of the finished checkpoints, newest first."""
        with explain_os_errors("read", self.root):
            found = filter(None, map(CheckpointId.parse, self.root.names()))
            return sorted(
                (it for it in found if (self.path_of(it) / index.NAME).exists()), reverse=True
            )

    def strays(self) -> list[str]:
        """With no `stamps`: the checkpoints that are here even so. Raises for a job's own."""
        if self.root.is_local and index.is_ours(self.root):
            raise CheckpointError(
                f"{self.root} is itself a checkpoint. Make its parent the --checkpoint-dir."
            )
        found = []
        with explain_os_errors("read", self.root):
            names = sorted(self.root.names(), key=lambda name: not CheckpointId.parse(name))
            for name in names[:_MOST_LOOKED_INTO]:
                child = self.root / name
                is_own = bool(CheckpointId.parse(name))
                with contextlib.suppress(*[OSError] * (not is_own)):
                    found += [name] * (not STAGED.fullmatch(name) and index.is_ours(child))
                # An object store is filled in place, so there a first save may have been cut short.
                is_incomplete = is_own and name in found and not (child / index.NAME).exists()
                if is_incomplete and self.root.is_local:
                    raise CheckpointError(
                        f"{child} has no {index.NAME}, and there is no other checkpoint. Restore "
                        "that file, or remove the folder to start at step 0."
                    )
        return found

    def path_of(self, stamp: CheckpointId) -> StoragePath:
        return self.root / stamp.name

    def lacks(self, progress: TrainingProgress) -> bool:
        """False too if a later generation has written here. Raises if another job has it."""
        newest = next(iter(self.checkpoints()), None)
        if newest is not None and newest >= CheckpointId.of(progress):
            self.check_lineage(newest, progress.run, progress.era - progress.generation)
            return False
        with explain_os_errors("read", self.root):
            owner = read_owner(self.root)
        # A job on its way out may still add to the era from which its successor has begun.
        if owner and owner.run != progress.run and progress.era > owner.found_era:
            raise FolderInUseError.held_by(owner, self.root)
        return True

    def check_lineage(self, stamp: CheckpointId, run: str, found_era: int) -> None:
        """Raises unless `run` wrote that checkpoint, or it is of an era that `run` found here."""
        if self._is_anothers(stamp, run, found_era):
            raise FolderInUseError(
                f"another job has written {stamp.name} to {self.root} since this one began. "
                "Give each job a --checkpoint-dir of its own."
            )

    def found_era(self, run: str) -> int | None:
        """The highest era that was here when that run began to train, if it has."""
        with explain_os_errors("read", self.root):
            owner = read_owner(self.root)
        return owner.found_eras.get(run) if owner else None

    def has(self, due: DueCheckpoint) -> bool:
        """Raises `OSError`."""
        stamps = filter(None, map(CheckpointId.parse, self.root.names()))
        needed = [index.NAME, KEEP] if due.request == SaveRequest.KEEP else [index.NAME]
        later = (self.path_of(stamp) for stamp in stamps if stamp >= due.id)
        return any(all((checkpoint / name).exists() for name in needed) for checkpoint in later)

    def marks_for(self, progress: TrainingProgress) -> list[str]:
        """Returns the empty files that the next checkpoint gets, if this is --checkpoint-dir."""
        with explain_os_errors("read", self.root):
            return [KEEP] if is_milestone(progress, self.has) else []

    def frozen_of(self, progress: TrainingProgress) -> StoragePath:
        assert progress.frozen
        return self.root / index.FROZEN / progress.frozen

    def lacks_frozen(self, progress: TrainingProgress) -> bool:
        return bool(progress.frozen) and not directory.looks_whole(self.frozen_of(progress))

    def keep(self, checkpoint: StoragePath) -> None:
        """If it is one of these."""
        if str(checkpoint.parent) == str(self.root):
            with explain_os_errors("write in", checkpoint):
                (checkpoint / KEEP).replace_with(b"")

    def prune(self, saved: CheckpointId, keep: int) -> None:
        # If it cannot be read, nothing tells this job's checkpoints from another's.
        job = index.read_index(self.path_of(saved)).job
        assert job is not None
        run = job["run"]
        found_era = job["era"] - job["generation"]
        older = [stamp for stamp in self.checkpoints() if stamp < saved]
        spared = [
            stamp
            for stamp in older
            if (self.path_of(stamp) / KEEP).exists()
            or self._is_anothers(stamp, run, found_era)
            or self._script_of(stamp) not in (None, job.get("script"))
        ]
        older = [stamp for stamp in older if stamp not in spared]
        # A damaged one must not take a good one's place.
        kept = [stamp for stamp in older if directory.looks_whole(self.path_of(stamp))][: keep - 1]
        kept += self._boundaries_of([saved, *kept, *spared])
        with explain_os_errors("prune", self.root):
            for name in self.root.names():
                staged = STAGED.fullmatch(name)
                stamp = CheckpointId.parse(staged[1] if staged else name)
                if stamp and stamp < saved and staged:
                    (self.root / name).remove()
                elif stamp and stamp < saved and stamp not in kept + spared:
                    with contextlib.suppress(FileNotFoundError):
                        directory.remove(self.root / name)
                        if not self.root.is_local:
                            # An unfinished milestone's.
                            (self.root / name / KEEP).remove()
            self._prune_frozen(saved)

    def _boundaries_of(self, stamps: list[CheckpointId]) -> list[CheckpointId]:
        """Returns the earlier checkpoints that a job needs to resume from those."""
        jobs = filter(None, map(self._job_of, stamps))
        boundaries = (Boundary.read(fields) for job in jobs for fields in job.get("boundaries", ()))
        needed = (CheckpointId.parse(boundary.checkpoint or "") for boundary in boundaries)
        return list(filter(None, needed))

    def _prune_frozen(self, saved: CheckpointId) -> None:
        """Newer ones stay, since the checkpoint that needs them may be on its way."""
        home = self.root / index.FROZEN
        names = home.names() if home.is_folder() else []
        if len(names) < 2 or not (own := index.read_index(self.path_of(saved)).frozen):
            return
        # Under any name, since the user may have copied one.
        there = [self.root / name for name in self.root.names()]
        needed = {index.read_index(it).frozen for it in there if index.saved_time(it) is not None}
        newest = index.saved_time(home / own) or 0.0
        for name in names:
            if STAGED.fullmatch(name):
                (home / name).remove()
            elif name not in needed and (index.saved_time(home / name) or newest) < newest:
                directory.remove(home / name)

    def _is_anothers(self, stamp: CheckpointId, run: str, found_era: int) -> bool:
        """Whether another run has written it, after that one had begun."""
        other = self._job_of(stamp) if stamp.era > found_era else None
        return other is not None and other.get("run") != run

    def _script_of(self, stamp: CheckpointId) -> str | None:
        return (self._job_of(stamp) or {}).get("script")

    def resumed_from(self, stamps: list[CheckpointId]) -> str | None:
        """As the first of them that can be read says."""
        return next(filter(None, map(self._job_of, stamps)), {}).get("resumed_from")

    def _job_of(self, stamp: CheckpointId) -> dict[str, Any] | None:
        with contextlib.suppress(CheckpointError):
            return index.read_index(self.path_of(stamp)).job
        return None


class StoredCheckpoint:
    """A checkpoint, with what a snapshot has too."""

    def __init__(self, folder: StoragePath) -> None:
        self.reader = reader = CheckpointReader(folder)
        self.world_size = reader.index.world_size
        self.frozen_keys = frozen.keys_in(reader.index.entries)
        if reader.index.job is None:
            raise CheckpointError(
                f"{folder} was not written by job.steps, so its step is unknown. Move it "
                "elsewhere, and load it with elastic.checkpoint.load before the loop."
            )
        try:
            job = reader.index.job
            fields = {name: job[name] for name in _FIELDS}
            fields |= {name: job[name] for name in _LATER_FIELDS if name in job}
            self.progress = TrainingProgress(**fields, frozen=reader.index.frozen)
        except (KeyError, TypeError) as error:
            raise DamagedError.of(folder / index.NAME, f"its job lacks {error}") from None

    @property
    def state(self) -> Any:
        return self.reader.state

    @property
    def extra(self) -> dict[str, Any]:
        return self.reader.extra

    def generators(self, rank: int) -> bytes | None:
        file = self.reader.file_of(rank) if rank in self.reader.index.files else None
        if file is None or _GENERATORS not in file.slots:
            return None
        return file.tensor(_GENERATORS).array().tobytes()


def job_field(progress: TrainingProgress) -> dict[str, Any]:
    fields = {name: getattr(progress, name) for name in _FIELDS + _LATER_FIELDS}
    return fields | ({"peft": progress.peft} if progress.peft else {})


def marks_of(progress: TrainingProgress) -> list[str]:
    return [KEEP] * (progress.save_request == SaveRequest.KEEP)


def generators_slot(data: bytes | None) -> list[TensorWrite]:
    if data is None:
        return []
    return [TensorWrite(_GENERATORS, BY_NAME["uint8"], (len(data),), lambda: [memoryview(data)])]


# MERGED
# `--resume-from`: which checkpoint it names.


_MOST_LISTED = 20


def resolve_resume_from(
    text: str, folder: CheckpointDir | None, stamps: list[CheckpointId]
) -> StoragePath:
    """`text` is as `Policy.resume_from` has it, and `stamps` are the folder's, newest first."""
    name = re.sub(r"@[0-9]+$", "", text)
    if not (name.isdecimal() or CheckpointId.parse(name)):
        return storage_path(name)
    assert folder is not None
    for stamp in stamps:
        if stamp.step == int(name) if name.isdecimal() else stamp.name == name:
            return folder.path_of(stamp)
    steps = [str(step) for step in sorted({stamp.step for stamp in stamps})[-_MOST_LISTED:]]
    has = f"It has those of step {listed(steps)}" if steps else "It has none at all"
    raise CheckpointError(f"--resume-from {text} names no checkpoint in {folder.root}. {has}.")
