"""Reads and writes the file `owner`: which run of a job may write to a `--checkpoint-dir`."""

import json
import logging
from dataclasses import asdict, dataclass

from elastic.checkpoint.storage.filesystem import StoragePath

log = logging.getLogger(__name__)

_NAME = "owner"
_LONGEST = 64 << 10
_RUNS_REMEMBERED = 256
# Of those that came after the owner and were refused, which must not crowd the owner out.
_REFUSED_RUNS_REMEMBERED = 16


@dataclass(frozen=True)
class Owner:
    """The run that has the folder. The file stores these fields under their names."""

    run: str
    # Where its rank 0 runs. The number is meaningful only within `pid_space`.
    host: str
    pid_space: str
    pid: int
    # The runs that have owned the folder, oldest first, each with the era that it found there.
    found_eras: dict[str, int]
    # Of the launcher that answers for the job if that process ends, or 0.
    launcher_pid: int = 0

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    @property
    def found_era(self) -> int:
        return self.found_eras.get(self.run, 0)

    def began_after(self, run: str) -> bool:
        """Whether the owner first came to the folder later than `run` did."""
        runs = list(self.found_eras)
        return run in runs and self.run in runs[runs.index(run) + 1 :]


def read_owner(folder: StoragePath) -> Owner | None:
    """Returns the owner, or None if the file is absent or damaged. Raises `OSError`."""
    try:
        fields = json.loads((folder / _NAME).read(_LONGEST))
        return Owner(
            run=str(fields["run"]),
            host=str(fields["host"]),
            pid_space=str(fields["pid_space"]),
            pid=int(fields["pid"]),
            found_eras={run: int(era) for run, era in fields["found_eras"].items()},
            launcher_pid=int(fields.get("launcher_pid", 0)),
        )
    except FileNotFoundError:
        return None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        log.debug("ignoring %s: %r", folder / _NAME, error)
        return None


def write_owner(folder: StoragePath, owner: Owner) -> None:
    """Replaces the file, with only the most recent runs in it."""
    runs = list(owner.found_eras)
    first_refused = runs.index(owner.run) + 1
    runs = runs[:first_refused] + runs[first_refused:][-_REFUSED_RUNS_REMEMBERED:]
    recent = {run: owner.found_eras[run] for run in runs[-_RUNS_REMEMBERED:]}
    text = json.dumps(asdict(owner) | {"found_eras": recent})
    (folder / _NAME).replace_with(f"{text}\n".encode())
