"""Finds, publishes and prunes `Trainer`'s own `checkpoint-N` folders.

A folder is whole once it has `STATE_FILE`. Where folders can be renamed, it is never seen without.
"""

import functools
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from elastic import mounts
from elastic.checkpoint.storage.filesystem import StoragePath
from elastic.errors import TrainingError
from elastic.frameworks.hugging_face.training.distributed import from_all_ranks
from elastic.paths import PathError, expand_home
from elastic.runtime.job import Job

# What `train` takes as `resume_from_checkpoint`.
ResumeFrom = str | os.PathLike[str] | bool | None

STATE_FILE = "trainer_state.json"
_STAGE = ".elastic-saving"
# In a bucket, before the name of a checkpoint that is saved again. It is whole while that is not.
_SPARE = ".elastic-new-"
# After all of torch's own. No two loaders may have the same.
_CPU_LOADER_PRIORITY = 9173


class TrainerCheckpointDirs:
    """The checkpoints in `output_dir`. Each is written in a stage, and then moved into place."""

    def __init__(self, output_dir: str, job: Job) -> None:
        self._output = Path(output_dir)
        self._job = job
        output = hashlib.sha256(os.fsencode(self._output.absolute())).hexdigest()[:8]
        self._temporary_prefix = f"{_STAGE}-{output}-"

    def make_stage(self) -> Path:
        """Returns the folder that Trainer is to write a checkpoint in."""
        # Apart from that of a generation that was cut off, and from other nodes'.
        stage = self._output / f"{_STAGE}-{self._job.generation}-{self._job.rank}"
        if mounts.can_rename(str(stage), is_folder=False):
            return stage
        # On such a bucket, Trainer's own ways to write a file would fail.
        return Path(tempfile.mkdtemp(prefix=self._temporary_prefix))

    def remove_stages(self) -> None:
        """Removes what killed workers have half written, and finishes what they were replacing."""
        if self._job.rank == 0:
            for spare in list(self._output.glob(f"{_SPARE}*")):
                _use_spare(spare)
        in_output = self._output.glob(f"{_STAGE}-*")
        temporary = Path(tempfile.gettempdir()).glob(f"{self._temporary_prefix}*")
        for stage in [*in_output, *temporary]:
            shutil.rmtree(stage, ignore_errors=True)

    def agree_on(self, asked: ResumeFrom) -> str | None:
        """Returns the newest that any rank is asked for. With no shared disk, they differ."""
        if asked is True:
            whole = filter(_is_whole, self._output.glob("checkpoint-*"))
            asked = max(map(str, whole), key=_step_of, default=None)
        try:
            own = expand_home(os.fspath(asked)) if asked else None
        except PathError as error:
            raise TrainingError(f"resume_from_checkpoint: {error}") from None
        found = [path for path in from_all_ranks(self._job, own) if path]
        return max(found, key=_step_of, default=None)

    def ranks_with(self, checkpoint: str) -> list[int]:
        """Returns the ranks that can read the checkpoint. Call it on every rank."""
        is_here = _is_whole(Path(checkpoint))
        return [rank for rank, found in enumerate(from_all_ranks(self._job, is_here)) if found]

    def publish(self, staged: Path, best: str | None, limit: int | None) -> None:
        """Moves it out of its stage, and then keeps only the newest `limit`, as Trainer does."""
        stage = staged.parent
        target = self._output / staged.name
        if StoragePath(str(target)).can_appear_whole():
            _move(staged, target)
            os.utime(target)
            for old in _beyond_limit(self._oldest_first(), limit, keep=(target, Path(best or ""))):
                # Or a kill would leave half of it under a checkpoint's name.
                old.rename(stage / old.name)
        else:
            if _is_whole(target):
                # Its files are replaced one by one, and it may be the only checkpoint.
                spare = self._output / f"{_SPARE}{target.name}"
                _put_files(staged, spare, _move_file)
                _use_spare(spare)
            else:
                _put_files(staged, target, _move_file)
            self._prune_in_place(limit, keep=(target, Path(best or "")))
        StoragePath(str(stage)).remove()

    def _prune_in_place(self, limit: int | None, keep: tuple[Path, Path]) -> None:
        found = self._oldest_first()
        # A bucket's folders have no time of their own.
        whole = sorted(
            filter(_is_whole, found), key=lambda path: _write_order(path, path / STATE_FILE)
        )
        expired = _beyond_limit(whole, limit, keep=keep)
        # Half a checkpoint takes no whole one's place, and goes when its turn would have come.
        last_step = max((_step_of(path.name) for path in expired), default=-1)
        halves = {path for path in found if _step_of(path.name) < last_step} - {*whole, *keep}
        for old in [*halves, *expired]:
            _remove_in_place(old)

    def _oldest_first(self) -> list[Path]:
        named = self._output.glob("checkpoint-*")
        found = [path for path in named if path.is_dir() and _step_of(path.name) >= 0]
        return sorted(found, key=lambda path: _write_order(path, path))


@functools.cache
def let_torch_load_onto_numbered_cpus() -> None:
    """Teaches torch `cpu:0`, onto which older Trainers load on several CPU workers."""
    torch.serialization.register_package(
        _CPU_LOADER_PRIORITY,
        lambda _: None,
        lambda storage, location: storage if location.startswith("cpu:") else None,
    )


def _step_of(checkpoint: str) -> int:
    number = checkpoint.rstrip("/").rpartition("-")[2]
    return int(number) if number.isdecimal() else -1


def _is_whole(checkpoint: Path) -> bool:
    # In a bucket, a kill may leave the file empty.
    state = checkpoint / STATE_FILE
    try:
        return mounts.exists(str(state)) and state.is_file() and state.stat().st_size > 0
    except FileNotFoundError:
        # Rank 0 has just begun to replace it.
        return False


def _write_order(checkpoint: Path, dated: Path) -> tuple[int, int]:
    return dated.stat().st_mtime_ns, _step_of(checkpoint.name)


def _beyond_limit(found: list[Path], limit: int | None, *, keep: tuple[Path, Path]) -> list[Path]:
    if not (limit and limit > 0):
        return []
    removable = [path for path in found if path not in keep]
    return removable[: max(len(found) - limit, 0)]


def _use_spare(spare: Path) -> None:
    """Copies a whole spare over its checkpoint, unless the user has removed that, and drops it."""
    target = spare.with_name(spare.name.removeprefix(_SPARE))
    if _is_whole(spare) and target.is_dir():
        (target / STATE_FILE).unlink(missing_ok=True)
        _put_files(spare, target, shutil.copyfile)
    _remove_in_place(spare)


def _remove_in_place(checkpoint: Path) -> None:
    (checkpoint / STATE_FILE).unlink(missing_ok=True)
    StoragePath(str(checkpoint)).remove()


def _move_file(new: Path, target: Path) -> None:
    """Copies it where it cannot be renamed."""
    shutil.move(new, target, shutil.copyfile)


def _put_files(new: Path, target: Path, put: Callable[[Path, Path], object]) -> None:
    """Moves or copies a folder's files one by one, and `STATE_FILE` last."""
    target.mkdir(parents=True, exist_ok=True)
    for child in sorted(new.iterdir(), key=lambda child: child.name == STATE_FILE):
        if child.is_dir():
            _put_files(child, target / child.name, put)
        else:
            put(child, target / child.name)


def _move(new: Path, target: Path) -> None:
    """Moves a folder. Where a repeated step finds one there, it replaces each file whole."""
    try:
        os.replace(new, target)
    except OSError:
        if not (new.is_dir() and target.is_dir()):
            raise
        for child in sorted(new.iterdir(), key=lambda child: child.name == STATE_FILE):
            _move(child, target / child.name)
        new.rmdir()
