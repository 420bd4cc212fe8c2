"""`Trainer`'s own `checkpoint-N` folders, which appear whole and go whole."""

import functools
import os
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from elastic.errors import TrainingError
from elastic.paths import PathError, expand_home
from elastic.runtime.job import Job

STATE_FILE = "trainer_state.json"
_STAGE = ".elastic-saving"
# After all of torch's own. No two loaders may have the same.
_CPU_LOADER_PRIORITY = 9173


class TrainerCheckpointDirs:
    def __init__(self, output_dir: str, job: Job) -> None:
        self._output = Path(output_dir)
        self._job = job
        # Apart from that of a generation that was cut off, and from other nodes'.
        self.stage = self._output / f"{_STAGE}-{job.generation}-{job.rank}"

    def sweep(self) -> None:
        """What killed workers have left."""
        for stage in self._output.glob(f"{_STAGE}-*"):
            shutil.rmtree(stage, ignore_errors=True)

    def agree_on(self, asked: Any) -> str | None:
        """What `resume_from_checkpoint` means. With no shared disk, each node has another last."""
        if asked is True:
            whole = self._output.glob(f"checkpoint-*/{STATE_FILE}")
            asked = max((str(file.parent) for file in whole), key=_step_of, default=None)
        try:
            own = expand_home(os.fspath(asked)) if asked else None
        except PathError as error:
            raise TrainingError(f"resume_from_checkpoint: {error}") from None
        found: list[str] = [*filter(None, self._gather(own))]
        return max(found, key=_step_of, default=None)

    def holders(self, checkpoint: str) -> list[int]:
        """The ranks that can read it. Every rank asks."""
        found = self._gather(os.path.isfile(os.path.join(checkpoint, STATE_FILE)))
        return [rank for rank, has_it in enumerate(found) if has_it]

    def publish(self, name: str, best: str | None, limit: int | None) -> None:
        """Moves it out of the stage, and then keeps only the newest `limit`, as Trainer does."""
        _move(self.stage / name, self._output / name)
        os.utime(self._output / name)
        found = self._oldest_first()
        spare = [path for path in found if path not in (self._output / name, Path(best or ""))]
        for path in spare[: max(len(found) - limit, 0)] if limit and limit > 0 else ():
            # Or a kill would leave half of it under a checkpoint's name.
            path.rename(self.stage / path.name)
        shutil.rmtree(self.stage)

    def share_weights(self, model: torch.nn.Module, holder: int) -> None:
        for tensor in model.state_dict().values():
            if isinstance(tensor, torch.Tensor):
                dist.broadcast(tensor, holder)

    def _oldest_first(self) -> list[Path]:
        named = self._output.glob("checkpoint-*")
        found = [path for path in named if path.is_dir() and _step_of(path.name) >= 0]
        return sorted(found, key=lambda path: (path.stat().st_mtime_ns, _step_of(path.name)))

    def _gather(self, own: object) -> list[Any]:
        found = [own] * self._job.world_size
        if self._job.world_size > 1:
            dist.all_gather_object(found, own)
        return found


@functools.cache
def let_torch_load_onto_numbered_cpus() -> None:
    """On several CPU workers, older Trainers load onto `cpu:0`, which torch does not know."""
    torch.serialization.register_package(
        _CPU_LOADER_PRIORITY,
        lambda _: None,
        lambda storage, location: storage if location.startswith("cpu:") else None,
    )


def _step_of(checkpoint: str) -> int:
    number = checkpoint.rstrip("/").rpartition("-")[2]
    return int(number) if number.isdecimal() else -1


def _move(new: Path, place: Path) -> None:
    """A step that is done again finds its folder there. Each file is then replaced whole."""
    try:
        os.replace(new, place)
    except OSError:
        if not (new.is_dir() and place.is_dir()):
            raise
        for child in sorted(new.iterdir(), key=lambda child: child.name == STATE_FILE):
            _move(child, place / child.name)
        new.rmdir()
