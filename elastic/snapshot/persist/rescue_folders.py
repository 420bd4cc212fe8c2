"""Makes, measures and finds the folders that hold rescue checkpoints.

Each is an ordinary `--checkpoint-dir` of one run, which only its owner can open. The launcher uses
this too, so it imports no NumPy. Every function may block on storage. So at its exit the
launcher tidies up in a child: `python -m elastic.snapshot.persist.rescue_folders ACTION FOLDER...`.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import shutil
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import IO

from elastic import logs, mounts
from elastic.formatting import size

# By name, since this may run as `__main__`.
log = logging.getLogger("elastic.snapshot.persist.rescue_folders")

DEFAULT_NAME = "elastic-rescue"
# In a folder for as long as its training is unfinished.
_MARK = "RESCUE"
_MARK_TEXT = "A job that did not finish has left its state here. Resume with --checkpoint-dir.\n"
_IGNORE = ".gitignore"
# As in any `--checkpoint-dir`, it has `job.run_id`.
RUN_ID = "run-id"
# For the index, plain values and the filesystem's own needs.
_SPARE_SHARE = 0.02
_SPARE_BYTES = 1 << 20
_PROBE_BYTES = 32 << 20
# A smaller state is written in little more time than it takes to measure the disk.
_WORTH_A_PROBE = 8 * _PROBE_BYTES


class UnfitFolderError(OSError):
    """A rescue cannot go to that folder. The message names it."""


def default_roots(environ: Mapping[str, str]) -> tuple[str, ...]:
    """Returns the folders in which a run may get one of its own, the best first."""
    try:
        current = os.getcwd()
    except FileNotFoundError:
        # It has been deleted.
        current = ""
    state = os.path.expanduser(environ.get("XDG_STATE_HOME") or "~/.local/state")
    # Apart for each current folder, since every project has a train.py.
    project = hashlib.sha256(os.fsencode(current)).hexdigest()[:8]
    roots = os.path.join(current, DEFAULT_NAME), os.path.join(state, DEFAULT_NAME, project)
    return tuple(filter(os.path.isabs, roots))


def script_name(target: str) -> str:
    """Returns the short name of a script's path or module, which is safe in a file name."""
    name = os.path.basename(target.rstrip("/"))
    return re.sub(r"[^\w.-]", "_", name, flags=re.ASCII)[:64]


def of_run(roots: Iterable[str], script: str, run: str) -> list[str]:
    """Returns the folders that this run's rescue may go to. None of them need exist."""
    launch = hashlib.sha256(run.encode()).hexdigest()[:8]
    return [os.path.join(root, f"{script}-{launch}") for root in roots]


def check_room(folder: str, state_bytes: int) -> None:
    """Raises `OSError` unless the state can be written there. Creates nothing."""
    parent = _nearest_existing(folder)
    if not (parent.is_dir() and os.access(parent, os.W_OK | os.X_OK)):
        raise UnfitFolderError(f"{parent} is not a folder that this user can write in")
    needed = state_bytes * (1 + _SPARE_SHARE) + _SPARE_BYTES
    usage = shutil.disk_usage(parent)
    # Some network filesystems report no size at all.
    if usage.total and usage.free < needed:
        raise UnfitFolderError(f"{parent} has {size(usage.free)} free, of {size(needed)} needed")


def seconds_to_write(folder: str, state_bytes: int, nodes: int) -> float:
    """Estimates the time that the state takes, if that many nodes share the work."""
    if state_bytes < _WORTH_A_PROBE:
        return 0.0
    return state_bytes / nodes / _bytes_per_second(_nearest_existing(folder))


def create(folder: str, run_id: str) -> None:
    """Makes the folder, unless this user has made it already."""
    path = Path(folder)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.mkdir(mode=0o700, exist_ok=True)
    if not _is_own(path):
        raise UnfitFolderError(f"{folder} is a link, or another user's")
    for name, text in {_IGNORE: "*\n", _MARK: _MARK_TEXT, RUN_ID: f"{run_id}\n"}.items():
        if not (path / name).exists():
            (path / name).write_bytes(text.encode(errors="replace"))


def is_marked(folder: str) -> bool:
    """Whether the folder is marked as holding unfinished training."""
    return mounts.exists(os.path.join(folder, _MARK))


def unmark(folder: str) -> None:
    """Turns it into a plain folder of checkpoints, which no launch mentions."""
    Path(folder, _MARK).unlink(missing_ok=True)


def of_script(roots: Iterable[str], script: str) -> list[str]:
    """Lists the folders that runs of that script have, whatever is in them."""
    pattern = re.compile(re.escape(script) + "-[0-9a-f]{8}")
    folders = []
    for root in roots:
        try:
            names = os.listdir(root)
        except OSError as error:
            log.debug("no rescues in %s: %s", root, error)
            continue
        folders += [os.path.join(root, name) for name in names if pattern.fullmatch(name)]
    return folders


def holding_a_rescue(folders: Iterable[str]) -> list[str]:
    """Returns those that have a checkpoint of this user's unfinished training, newest first."""
    saved_at = {}
    for folder in folders:
        try:
            if _is_own(Path(folder)) and is_marked(folder):
                saved_at[folder] = newest_checkpoint(folder).stat().st_mtime
        except OSError as error:
            log.debug("no rescue in %s: %s", folder, error)
    return sorted(saved_at, key=saved_at.__getitem__, reverse=True)


def newest_checkpoint(folder: str) -> Path:
    """Returns the checkpoint that was written last. Raises `OSError` if there is none."""
    indexes = _indexes_in(folder)
    if not indexes:
        raise FileNotFoundError(f"{folder} has no checkpoint")
    return max(indexes, key=lambda index: index.stat().st_mtime).parent


def remove_drafts(folder: str) -> None:
    """Removes what a write that was cut short has left, and the folder if that was all."""
    if not is_marked(folder):
        return
    for staged in list(Path(folder).rglob(".*.partial")):
        shutil.rmtree(staged, ignore_errors=True)
    if not _indexes_in(folder):
        remove(folder)


def remove(folder: str) -> None:
    """Removes a rescue, unless a job has resumed in it, which leaves files of its own there."""
    if not is_marked(folder):
        return
    files = {path.name for path in Path(folder).iterdir() if not path.is_dir()}
    if files - {RUN_ID} != {_MARK, _IGNORE}:
        return
    shutil.rmtree(folder, ignore_errors=True)
    root = Path(folder).parent
    if root.name == DEFAULT_NAME:
        # It fails if other runs have rescues there.
        with contextlib.suppress(OSError):
            root.rmdir()


def _indexes_in(folder: str) -> list[Path]:
    return list(Path(folder).glob("[!.]*/index.json"))


def _is_own(folder: Path) -> bool:
    if folder.is_symlink():
        return False
    # A network filesystem may show our own files under another user's id.
    status = folder.stat()
    return status.st_uid == os.geteuid() or status.st_uid == _owner_of_new_files(folder)


def _owner_of_new_files(folder: Path) -> int:
    with _probe_file(folder) as file:
        return os.fstat(file.fileno()).st_uid


@contextlib.contextmanager
def _probe_file(folder: Path) -> Iterator[IO[bytes]]:
    if not mounts.is_fuse(str(folder)):
        # With no name, so that no kill leaves it behind.
        with tempfile.TemporaryFile(dir=folder) as file:
            yield file
        return
    # A bucket deletes a file only once that has been uploaded.
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe.", suffix=".partial") as named:
        try:
            yield named.file
        finally:
            named.flush()
            os.fsync(named.fileno())


def _nearest_existing(folder: str) -> Path:
    return Path(mounts.nearest_existing(folder))


@functools.cache
def _bytes_per_second(folder: Path) -> float:
    # Random, since a filesystem may compress.
    block = os.urandom(1 << 20)
    with _probe_file(folder) as file:
        began = time.monotonic()
        for _ in range(_PROBE_BYTES // len(block)):
            file.write(block)
        file.flush()
        os.fsync(file.fileno())
        return _PROBE_BYTES / (time.monotonic() - began)


def main(action: str, *folders: str) -> None:
    """Applies an action to each of the folders."""
    logs.configure()
    actions = {"remove": remove, "remove-drafts": remove_drafts, "unmark": unmark}
    for folder in folders:
        actions[action](folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
