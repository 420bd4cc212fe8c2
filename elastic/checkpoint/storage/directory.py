"""Checkpoints side by side in one folder: the latest good one, and keeping the last few."""

import contextlib
import logging
import math
import os
import re
from functools import partial

from elastic.checkpoint import background
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.state.tensors import ranks_of_call
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import (
    STAGED,
    StoragePath,
    explain_os_errors,
    storage_path,
)
from elastic.checkpoint.storage.reader import CheckpointReader, verify
from elastic.checkpoint.storage.safetensors import checked_size
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, ByteGather, RankSync

log = logging.getLogger(__name__)


def latest(
    folder: "str | os.PathLike[str]", *, alone: bool = False, timeout: float = DEFAULT_TIMEOUT
) -> str | None:
    """Returns the last checkpoint saved in `folder` whose every byte is good, or None.

    Every rank calls it, and they share the reading. If all are damaged it raises, since a job
    must not start over without a word.
    """
    background.wait()
    return latest_on(ranks_of_call(alone), storage_path(folder), timeout)


def latest_on(
    ranks: ByteGather, folder: StoragePath, timeout: float = DEFAULT_TIMEOUT
) -> str | None:
    """Does what `latest` does, among the given ranks."""
    sync = RankSync(ranks, f"find the latest checkpoint in {folder}", timeout)
    names = sync.gather(lambda: _candidates(folder) if ranks.rank == 0 else None)[0]

    def verify_own_files(name: str) -> None:
        with CheckpointReader(folder / name) as reader:
            for file, digest in reader.data_files[ranks.rank :: ranks.size]:
                verify(file, digest)

    first_error = None
    for name in names:
        try:
            sync.gather(partial(verify_own_files, name))
        except DamagedError as error:
            first_error = first_error or error
            if ranks.rank == 0:
                log.warning("passing over the checkpoint %s: %s", folder / name, error)
        else:
            log.debug("the latest good checkpoint is %s", folder / name)
            return str(folder / name)
    if first_error:
        raise DamagedError(f"no checkpoint in {folder} is good. Of the latest, {first_error}")
    return None


def prune(saved: StoragePath, keep: int) -> None:
    """Removes all but `keep` of a series, of which `saved` is the newest, and unfinished saves.

    The names of a series differ only in their last number, so a checkpoint called `best` stays.
    """
    folder = saved.parent
    series = _series_of(saved.name)
    kept = 1
    for name in _newest_first(folder):
        if name == saved.name or _series_of(name) != series:
            continue
        if kept >= keep:
            remove(folder / name)
        elif looks_whole(folder / name):
            # A damaged one must not take a good one's place.
            kept += 1
    for name in folder.names():
        staged = STAGED.fullmatch(name)
        if staged and _series_of(staged[1]) == series:
            (folder / name).remove()
        elif _series_of(name) == series and is_unfinished(folder / name):
            remove(folder / name)
    folder.abort_uploads(lambda path: _series_of(path.partition("/")[0]) == series)


def _candidates(folder: StoragePath) -> list[str]:
    names = _newest_first(folder)
    with explain_os_errors("read", folder):
        if not names and index.saved_time(folder) is not None:
            raise CheckpointError(f"{folder} is itself a checkpoint. Load it, or name its parent.")
        for name in sorted(set(folder.names()) - set(names)):
            with contextlib.suppress(PermissionError):
                if not STAGED.fullmatch(name) and is_unfinished(folder / name):
                    log.warning("passing over %s, which has no %s", folder / name, index.NAME)
    return names


def _newest_first(folder: StoragePath) -> list[str]:
    times = {}
    with explain_os_errors("read", folder):
        for name in folder.names():
            if STAGED.fullmatch(name):
                continue
            try:
                saved = _saved_time(folder / name)
            except PermissionError:
                # Only root may enter that.
                if name == "lost+found":
                    continue
                raise
            if saved is not None:
                times[name] = saved
    return sorted(times, key=lambda name: (times[name], len(name), name), reverse=True)


def _saved_time(folder: StoragePath) -> float | None:
    saved = index.saved_time(folder)
    if saved is None and index.has_data_files(folder) and (folder / index.NAME).exists():
        # Its time is lost. It counts as the newest, so that it is reported.
        return math.inf
    return saved


def _series_of(name: str) -> str:
    return re.sub(r"\d+(?=\D*$)", "0", name)


def is_unfinished(folder: StoragePath) -> bool:
    """Returns whether it has rank files and no index."""
    return index.has_data_files(folder) and not (folder / index.NAME).exists()


def looks_whole(folder: StoragePath) -> bool:
    """Returns whether its index is good and its files have their sizes, without reading them."""
    try:
        found = index.read_index(folder)
        parts = [(folder, found)]
        if found.frozen:
            frozen = index.frozen_beside(folder, found.frozen)
            parts.append((frozen, index.read_index(frozen)))
        for part, its_index in parts:
            for name, digest in its_index.files.values():
                checked_size(part / name, digest)
    except CheckpointError as error:
        log.debug("%s is not whole: %s", folder, error)
        return False
    return True


def remove(folder: StoragePath) -> None:
    """Removes a checkpoint, unless it is a link. The user's own files in it stay."""
    if folder.is_local and os.path.islink(folder.path):
        return
    log.debug("removing the checkpoint %s", folder)
    # The index goes first, so that no half is taken for a checkpoint.
    (folder / index.NAME).remove()
    folder.sync()
    for name in folder.names():
        if index.DATA_FILE.fullmatch(name) or index.is_draft(name):
            (folder / name).remove()
    if not folder.names():
        folder.remove()
