"""Names, finds and prunes a job's checkpoints in `--checkpoint-dir`.

Each name carries its `era`: the generation, counted on through all runs in this folder. So a
generation that was cut off and still runs can overwrite nothing of a later one's. Nor does it
prune that, and what it wrote is never preferred.
"""

import contextlib
import logging
import os
import re
import secrets
from functools import cached_property
from typing import Any

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.state import fused
from elastic.checkpoint.storage import directory, index
from elastic.checkpoint.storage.filesystem import (
    STAGED,
    StoragePath,
    explain_os_errors,
    storage_path,
)
from elastic.checkpoint.storage.reader import CheckpointReader
from elastic.checkpoint.storage.safetensors import TensorWrite
from elastic.concurrency.backoff import Backoff, wait_until
from elastic.dtypes import BY_NAME
from elastic.formatting import listed
from elastic.snapshot.checkpoint_id import CheckpointId, DueCheckpoint, is_milestone
from elastic.snapshot.client import frozen
from elastic.snapshot.metadata import Boundary, SaveRequest, TrainingProgress
from elastic.snapshot.persist.owner import Owner, read_owner

log = logging.getLogger(__name__)

# In each rank's file, and not in the index, so that it is no part of the user's state.
_GENERATORS = "__generators__"
# The fields of `TrainingProgress` that an index stores, as its `job`.
_REQUIRED_FIELDS = ("run", "generation", "era", "loop", "step", "order")
_OPTIONAL_FIELDS = (
    "skipped",
    "resumed_from",
    "exempt",
    "total",
    "finish",
    "epoch",
    "epoch_start",
    "boundaries",
    "script",
    "epoch_length",
)
# A checkpoint with a file of this name is never pruned.
KEEP = "KEEP"
# A job may be pointed at a folder that holds much else.
_MOST_LOOKED_INTO = 100
_MOST_LISTED = 20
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
    """A local folder or a URL. Every method may block on storage."""

    def __init__(self, location: str) -> None:
        self.root = storage_path(location)

    def check_writable(self) -> None:
        """Makes the folder if need be. Raises `CheckpointError` if it cannot be written in."""
        with explain_os_errors("create", self.root):
            self.root.make_folder()
        if self.root.is_local and not os.access(self.root.path, os.W_OK | os.X_OK):
            raise CheckpointError(f"cannot write in {self.root}. Name a folder that you own.")
        if self.root.is_local and self.root.may_be_bucket():
            with explain_os_errors("use", self.root):
                self._check_can_replace_and_delete()

    def _check_can_replace_and_delete(self) -> None:
        """Tries what `owner` and pruning need, and a bucket may be mounted without."""
        probe = self.root / f".probe.{secrets.token_hex(4)}.partial"
        try:
            probe.replace_with(b"\n")
            probe.replace_with(b"\n")
        except OSError:
            with contextlib.suppress(OSError):
                probe.remove()
            raise
        try:
            probe.remove()
        except PermissionError:
            raise CheckpointError(
                f"cannot delete {probe}, so no checkpoint could be pruned. Give Mountpoint "
                "--allow-delete, or use an s3:// URL."
            ) from None

    def wait_until_writable(self, timeout: float) -> None:
        """Returns once a file can be written here, or after that many seconds."""
        probe = self.root / f".probe.{secrets.token_hex(4)}.partial"

        def is_writable() -> bool:
            try:
                self.root.make_folder()
                probe.replace_with(b"\n")
                probe.remove()
            except OSError as error:
                log.debug("cannot write in %s yet: %s", self.root, error)
                return False
            return True

        wait_until(is_writable, timeout, Backoff(_PROBE_INTERVAL, _PROBE_INTERVAL))

    def checkpoints(self) -> list[CheckpointId]:
        """Lists the finished checkpoints, newest first."""
        with explain_os_errors("read", self.root):
            finished = [
                checkpoint
                for checkpoint in self._named()
                if (self.path_of(checkpoint) / index.NAME).exists()
            ]
        return sorted(finished, reverse=True)

    def other_checkpoints(self) -> list[str]:
        """Lists what is a checkpoint even so, in a folder that has no `checkpoints`.

        Raises if the folder is itself one, or if one of a job's own has lost its index.
        """
        if self.root.is_local and index.is_ours(self.root):
            raise CheckpointError(
                f"{self.root} is itself a checkpoint. Make its parent the --checkpoint-dir."
            )
        with explain_os_errors("read", self.root):
            names = sorted(self.root.names(), key=lambda name: not CheckpointId.parse(name))
            return [name for name in names[:_MOST_LOOKED_INTO] if self._is_checkpoint(name)]

    def path_of(self, checkpoint: CheckpointId) -> StoragePath:
        return self.root / checkpoint.name

    def lacks(self, progress: TrainingProgress) -> bool:
        """Whether it has neither that state nor a later one. Raises if another job has it."""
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

    def check_lineage(self, checkpoint: CheckpointId, run: str, found_era: int) -> None:
        """Raises unless `run` wrote that checkpoint, or it is of an era that `run` found here."""
        if self._is_anothers(checkpoint, run, found_era):
            raise FolderInUseError(
                f"another job has written {checkpoint.name} to {self.root} since this one began. "
                "Give each job a --checkpoint-dir of its own."
            )

    def found_era(self, run: str) -> int | None:
        """Returns the highest era that was here when that run began to train, if it has."""
        with explain_os_errors("read", self.root):
            owner = read_owner(self.root)
        return owner.found_eras.get(run) if owner else None

    def has(self, due: DueCheckpoint) -> bool:
        """Whether a checkpoint here meets that request. Raises `OSError`."""
        needed = [index.NAME, KEEP] if due.request == SaveRequest.KEEP else [index.NAME]
        return any(
            all((self.path_of(checkpoint) / name).exists() for name in needed)
            for checkpoint in self._named()
            if checkpoint >= due.id
        )

    def marks_for(self, progress: TrainingProgress) -> list[str]:
        """Returns the empty files that the next checkpoint gets, if this is --checkpoint-dir."""
        with explain_os_errors("read", self.root):
            return [KEEP] if is_milestone(progress, self.has) else []

    def frozen_of(self, progress: TrainingProgress) -> StoragePath:
        """Returns where the frozen weights of that state go."""
        assert progress.frozen
        return self.root / index.FROZEN / progress.frozen

    def lacks_frozen(self, progress: TrainingProgress) -> bool:
        return bool(progress.frozen) and not directory.looks_whole(self.frozen_of(progress))

    def keep(self, checkpoint: StoragePath) -> None:
        """Exempts a checkpoint from pruning, if it is in this folder."""
        if str(checkpoint.parent) == str(self.root):
            with explain_os_errors("write in", checkpoint):
                (checkpoint / KEEP).replace_with(b"")

    def resumed_from(self, checkpoints: list[CheckpointId]) -> str | None:
        """Returns the `--resume-from` that the first of them which can be read has obeyed."""
        for checkpoint in checkpoints:
            job = self._job_of(checkpoint)
            if job:
                return job.get("resumed_from")
        return None

    def prune(self, saved: CheckpointId, keep: int) -> None:
        """Removes this job's checkpoints before `saved`, so that `keep` are left with it."""
        needed = self._still_needed(saved, keep)
        with explain_os_errors("prune", self.root):
            for name in self.root.names():
                staged = STAGED.fullmatch(name)
                checkpoint = CheckpointId.parse(staged[1] if staged else name)
                if checkpoint is None or checkpoint >= saved:
                    continue
                if staged:
                    (self.root / name).remove()
                elif checkpoint not in needed:
                    self._remove(checkpoint)
            self._prune_frozen(saved)

        def is_older(path: str) -> bool:
            checkpoint = CheckpointId.parse(path.partition("/")[0])
            return checkpoint is not None and checkpoint < saved

        self.root.abort_uploads(is_older)

    def _still_needed(self, saved: CheckpointId, keep: int) -> set[CheckpointId]:
        """Returns the checkpoints before `saved` that must stay."""
        # If it cannot be read, nothing tells this job's checkpoints from another's.
        job = index.read_index(self.path_of(saved)).job
        assert job is not None
        found_era = job["era"] - job["generation"]
        exempt = []
        whole = []
        for checkpoint in self.checkpoints():
            if checkpoint >= saved:
                continue
            if (
                (self.path_of(checkpoint) / KEEP).exists()
                or self._is_anothers(checkpoint, job["run"], found_era)
                or self._job_of(checkpoint).get("script") not in (None, job.get("script"))
            ):
                exempt.append(checkpoint)
            # A damaged one must not take a good one's place.
            elif directory.looks_whole(self.path_of(checkpoint)):
                whole.append(checkpoint)
        kept = {*exempt, *whole[: keep - 1]}
        return kept | self._boundaries_of([saved, *kept])

    def _boundaries_of(self, checkpoints: list[CheckpointId]) -> set[CheckpointId]:
        """Returns the earlier checkpoints that a job needs to resume from those."""
        needed = set()
        for checkpoint in checkpoints:
            for fields in self._job_of(checkpoint).get("boundaries", ()):
                earlier = CheckpointId.parse(Boundary.read(fields).checkpoint or "")
                if earlier:
                    needed.add(earlier)
        return needed

    def _remove(self, checkpoint: CheckpointId) -> None:
        path = self.path_of(checkpoint)
        log.debug("pruning %s", path)
        # Another writer may be pruning too.
        with contextlib.suppress(FileNotFoundError):
            if self.root.may_be_bucket() and not (path / index.NAME).exists():
                # An unfinished milestone's.
                (path / KEEP).remove()
            directory.remove(path)

    def _prune_frozen(self, saved: CheckpointId) -> None:
        """Removes unused frozen weights, but no newer ones: their checkpoint may be on its way."""
        home = self.root / index.FROZEN
        names = home.names() if home.is_folder() else []
        if len(names) < 2:
            return
        own = index.read_index(self.path_of(saved)).frozen
        if not own:
            return
        # Under any name, since the user may have copied one.
        children = [self.root / name for name in self.root.names()]
        needed = {
            index.read_index(child).frozen
            for child in children
            if index.saved_time(child) is not None
        }
        newest = index.saved_time(home / own) or 0.0
        for name in names:
            if STAGED.fullmatch(name):
                (home / name).remove()
            elif name not in needed:
                is_older = (index.saved_time(home / name) or newest) < newest
                if is_older or directory.is_unfinished(home / name):
                    directory.remove(home / name)

    def _named(self) -> list[CheckpointId]:
        """Lists what is named as a job's checkpoints are, finished or not."""
        return list(filter(None, map(CheckpointId.parse, self.root.names())))

    def _is_checkpoint(self, name: str) -> bool:
        child = self.root / name
        has_a_jobs_name = CheckpointId.parse(name) is not None
        try:
            if STAGED.fullmatch(name) or not index.is_ours(child):
                return False
        except OSError as error:
            if has_a_jobs_name:
                raise
            log.debug("passing over %s: %s", child, error)
            return False
        # A bucket is filled in place, so there a first save may have been cut short.
        if has_a_jobs_name and not (child / index.NAME).exists() and child.can_appear_whole():
            raise CheckpointError(
                f"{child} has no {index.NAME}, and there is no other checkpoint. Restore "
                "that file, or remove the folder to start at step 0."
            )
        return True

    def _is_anothers(self, checkpoint: CheckpointId, run: str, found_era: int) -> bool:
        """Whether another run has written it, after that one had begun."""
        if checkpoint.era <= found_era:
            return False
        job = self._job_of(checkpoint)
        return bool(job) and job.get("run") != run

    def _job_of(self, checkpoint: CheckpointId) -> dict[str, Any]:
        """Returns the `job` field of its index, which is empty if that cannot be read."""
        try:
            return index.read_index(self.path_of(checkpoint)).job or {}
        except CheckpointError as error:
            log.debug("cannot tell whose %s is: %s", checkpoint.name, error)
            return {}


class StoredCheckpoint:
    """A job's checkpoint, opened to be restored from in the same way as a `Snapshot`."""

    def __init__(self, folder: StoragePath) -> None:
        reader = CheckpointReader(folder)
        self.reader = reader
        self.world_size = reader.index.world_size
        self.frozen_keys = frozen.keys_in(reader.index.entries)
        if reader.index.job is None:
            raise CheckpointError(
                f"{folder} was not written by job.steps, so its step is unknown. Move it "
                "elsewhere, and load it with elastic.checkpoint.load before the loop."
            )
        try:
            job = reader.index.job
            fields = {name: job[name] for name in _REQUIRED_FIELDS}
            fields |= {name: job[name] for name in _OPTIONAL_FIELDS if name in job}
            self.progress = TrainingProgress(**fields, frozen=reader.index.frozen)
        except (KeyError, TypeError) as error:
            raise DamagedError.of(folder / index.NAME, f"its job lacks {error}") from None

    @cached_property
    def state(self) -> Any:
        return fused.with_marks_by_width(self.reader.state)

    @property
    def extra(self) -> dict[str, Any]:
        return self.reader.extra

    def generators(self, rank: int) -> bytes | None:
        """Returns the state of that rank's random generators, if it was saved."""
        if rank not in self.reader.index.files:
            return None
        file = self.reader.file_of(rank)
        if _GENERATORS not in file.slots:
            return None
        return file.tensor(_GENERATORS).array().tobytes()


def job_field(progress: TrainingProgress) -> dict[str, Any]:
    """Returns what a checkpoint's index stores of the progress."""
    fields = {name: getattr(progress, name) for name in _REQUIRED_FIELDS + _OPTIONAL_FIELDS}
    if progress.peft:
        fields["peft"] = progress.peft
    return fields


def marks_of(progress: TrainingProgress) -> list[str]:
    """Returns the empty files that go into its checkpoint."""
    return [KEEP] if progress.save_request == SaveRequest.KEEP else []


def generators_slot(data: bytes | None) -> list[TensorWrite]:
    """Returns the tensor, if any, under which a rank's file stores its random generators."""
    if data is None:
        return []
    return [TensorWrite(_GENERATORS, BY_NAME["uint8"], (len(data),), lambda: [memoryview(data)])]


def resolve_resume_from(
    text: str, folder: CheckpointDir | None, checkpoints: list[CheckpointId]
) -> StoragePath:
    """Returns the checkpoint that `--resume-from` names. The folder's come newest first."""
    name = re.sub(r"@[0-9]+$", "", text)
    if name.isdecimal():
        matches = [checkpoint for checkpoint in checkpoints if checkpoint.step == int(name)]
    elif CheckpointId.parse(name):
        matches = [checkpoint for checkpoint in checkpoints if checkpoint.name == name]
    else:
        return storage_path(name)
    assert folder is not None
    if matches:
        return folder.path_of(matches[0])
    steps = sorted({checkpoint.step for checkpoint in checkpoints})[-_MOST_LISTED:]
    has = "It has none at all"
    if steps:
        has = f"It has those of step {listed([str(step) for step in steps])}"
    raise CheckpointError(f"--resume-from {text} names no checkpoint in {folder.root}. {has}.")
