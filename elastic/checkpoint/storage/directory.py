"""Checkpoints side by side in one folder: the latest good one, and keeping the last few."""

import contextlib
import math
import os
import re

from elastic.checkpoint import background
from elastic.checkpoint.background import log
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.state.tensors import ranks_of_call
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors, storage_path
from elastic.checkpoint.storage.reader import CheckpointReader, verify
from elastic.checkpoint.storage.safetensors import checked_size
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, ByteGather, RankSync

# The hidden name of a folder or file that is still being written. The group is its final name.
STAGED = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)


def latest(
    folder: "str | os.PathLike[str]", *, alone: bool = False, timeout: float = DEFAULT_TIMEOUT
) -> str | None:
    """The last checkpoint saved in `folder` whose every byte is good, or None if it has none.

    Every rank calls it, and they share the reading. If all are damaged it raises, since a job
    must not start over without a word.
    """
    background.wait()
    return latest_on(ranks_of_call(alone), storage_path(folder), timeout)


def latest_on(
    ranks: ByteGather, folder: StoragePath, timeout: float = DEFAULT_TIMEOUT
) -> str | None:
    agreement = RankSync(ranks, f"find the latest checkpoint in {folder}", timeout)
    names = agreement.gather(lambda: _candidates(folder) if ranks.rank == 0 else None)[0]

    def verify_my_share(name: str) -> None:
        with CheckpointReader(folder / name) as reader:
            for file, seal in reader.data_files[ranks.rank :: ranks.size]:
                verify(file, seal)

    first_error = None
    for name in names:
        try:
            agreement.gather(lambda: verify_my_share(name))  # noqa: B023
            return str(folder / name)
        except DamagedError as error:
            first_error = first_error or error
            if ranks.rank == 0:
                log.warning("passing over the checkpoint %s: %s", folder / name, error)
    if first_error:
        raise DamagedError(f"no checkpoint in {folder} is good. Of the latest, {first_error}")
    return None


def prune(saved: StoragePath, keep: int) -> None:
    """Of those whose names differ from `saved` only in the last number, so that `best` stays."""
    folder = saved.parent
    family = _family(saved.name)
    kept = 1
    for name in _newest_first(folder):
        if name == saved.name or _family(name) != family:
            continue
        # A damaged one must not take a good one's place.
        if kept < keep:
            kept += looks_whole(folder / name)
        else:
            remove(folder / name)
    for name in folder.names():
        staged = STAGED.fullmatch(name)
        if staged and _family(staged[1]) == family:
            (folder / name).remove()
        elif _family(name) == family and _is_unfinished(folder / name):
            remove(folder / name)


def _candidates(folder: StoragePath) -> list[str]:
    names = _newest_first(folder)
    with explain_os_errors("read", folder):
        if not names and index.saved_time(folder) is not None:
            raise CheckpointError(f"{folder} is itself a checkpoint. Load it, or name its parent.")
        for name in sorted(set(folder.names()) - set(names)):
            with contextlib.suppress(PermissionError):
                if not STAGED.fullmatch(name) and _is_unfinished(folder / name):
                    log.warning("passing over %s, which has no %s", folder / name, index.NAME)
    return names


def _newest_first(folder: StoragePath) -> list[str]:
    times = {}
    with explain_os_errors("read", folder):
        for name in folder.names():
            if STAGED.fullmatch(name):
                continue
            child = folder / name
            # Such as lost+found, which only root may enter.
            with contextlib.suppress(*[PermissionError] * (name == "lost+found")):
                if (saved := index.saved_time(child)) is not None:
                    times[name] = saved
                elif index.has_data_files(child) and (child / index.NAME).exists():
                    # Its time is lost. First, so that it is reported.
                    times[name] = math.inf
    return sorted(times, key=lambda name: (times[name], len(name), name), reverse=True)


def _family(name: str) -> str:
    return re.sub(r"\d+(?=\D*$)", "0", name)


def _is_unfinished(folder: StoragePath) -> bool:
    return index.has_data_files(folder) and not (folder / index.NAME).exists()


def looks_whole(folder: StoragePath) -> bool:
    try:
        found = index.read_index(folder)
        parts = [(folder, found)]
        if found.frozen:
            frozen = index.frozen_beside(folder, found.frozen)
            parts.append((frozen, index.read_index(frozen)))
        for holder, listed in parts:
            for name, seal in listed.files.values():
                checked_size(holder / name, seal)
    except CheckpointError:
        return False
    return True


def remove(folder: StoragePath) -> None:
    """The index first, so that no half is taken for a checkpoint. The user's own files stay."""
    if folder.is_local and os.path.islink(folder.path):
        return
    (folder / index.NAME).remove()
    folder.sync()
    for name in folder.names():
        if index.DATA_FILE.fullmatch(name):
            (folder / name).remove()
    if not folder.names():
        folder.remove()
