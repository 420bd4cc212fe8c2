"""Finds, publishes and prunes `Trainer`'s own `checkpoint-N` folders, each atomically."""

import functools
import os
import shutil
from pathlib import Path

import torch

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face.training.distributed import from_all_ranks
from elastic.paths import PathError, expand_home
from elastic.runtime.job import Job

# What `train` takes as `resume_from_checkpoint`.
ResumeFrom = str | os.PathLike[str] | bool | None

STATE_FILE = "trainer_state.json"
_STAGE = ".elastic-saving"
# After all of torch's own. No two loaders may have the same.
_CPU_LOADER_PRIORITY = 9173


class TrainerCheckpointDirs:
    """The checkpoints in `output_dir`. Each is written in `stage`, and then moved into place."""

    def __init__(self, output_dir: str, job: Job) -> None:
        self._output = Path(output_dir)
        self._job = job
        # Apart from that of a generation that was cut off, and from other nodes'.
        self.stage = self._output / f"{_STAGE}-{job.generation}-{job.rank}"

    def remove_stages(self) -> None:
        """Removes what killed workers have half written."""
        for stage in self._output.glob(f"{_STAGE}-*"):
            shutil.rmtree(stage, ignore_errors=True)

    def agree_on(self, asked: ResumeFrom) -> str | None:
        """Returns the newest that any rank is asked for. With no shared disk, they differ."""
        if asked is True:
            whole = self._output.glob(f"checkpoint-*/{STATE_FILE}")
            asked = max((str(file.parent) for file in whole), key=_step_of, default=None)
        try:
            own = expand_home(os.fspath(asked)) if asked else None
        except PathError as error:
            raise TrainingError(f"resume_from_checkpoint: {error}") from None
        found = [path for path in from_all_ranks(self._job, own) if path]
        return max(found, key=_step_of, default=None)

    def ranks_with(self, checkpoint: str) -> list[int]:
        """Returns the ranks that can read the checkpoint. Call it on every rank."""
        is_here = os.path.isfile(os.path.join(checkpoint, STATE_FILE))
        return [rank for rank, found in enumerate(from_all_ranks(self._job, is_here)) if found]

    def publish(self, name: str, best: str | None, limit: int | None) -> None:
        """Moves it out of the stage, and then keeps only the newest `limit`, as Trainer does."""
        _move(self.stage / name, self._output / name)
        os.utime(self._output / name)
        if limit and limit > 0:
            found = self._oldest_first()
            protected = (self._output / name, Path(best or ""))
            removable = [path for path in found if path not in protected]
            for path in removable[: max(len(found) - limit, 0)]:
                # Or a kill would leave half of it under a checkpoint's name.
                path.rename(self.stage / path.name)
        shutil.rmtree(self.stage)

    def _oldest_first(self) -> list[Path]:
        named = self._output.glob("checkpoint-*")
        found = [path for path in named if path.is_dir() and _step_of(path.name) >= 0]
        return sorted(found, key=lambda path: (path.stat().st_mtime_ns, _step_of(path.name)))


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
