"""Checkpoints side by side in one folder: the latest good one, and keeping the last few."""

import contextlib
import math
import os
import re
import secrets
from collections.abc import Iterable
from typing import Self

from elastic.checkpoint import background
from elastic.checkpoint.background import log
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.state.tensors import ranks_of_call
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import StoragePath, explained, place
from elastic.checkpoint.storage.index import DATA_FILE, Index
from elastic.checkpoint.storage.reader import CheckpointReader, verify
from elastic.checkpoint.storage.safetensors import checked_size
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, ByteGather, RankSync

# MERGED
# A checkpoint on its way to storage. It appears whole, or not at all.


STAGED = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)


class StagedCheckpoint:
    """A new folder is filled under a hidden name, and renamed.

    An existing one, or one in an object store, is filled in place. Its files have new names, so
    the checkpoint that is there stays good until its index is replaced.
    """

    def __init__(self, target: StoragePath, token: str, staged: bool) -> None:
        self.target = target
        self.token = token
        self.staged = staged
        self.folder = target.parent / f".{target.name}.{token}.partial" if staged else target

    @classmethod
    def begin(cls, target: StoragePath) -> Self:
        with explained("write", target):
            exists = target.exists()
            if exists and not target.is_folder():
                raise CheckpointError(f"{target} is a file, and a checkpoint is a folder.")
            if exists and not index.is_ours(target) and (target / index.NAME).exists():
                raise CheckpointError(
                    f"{target / index.NAME} is another program's. Save to another folder."
                )
        return cls(target, secrets.token_hex(4), target.renames and not exists)

    def file_of(self, rank: int) -> StoragePath:
        return self.folder / f"rank-{rank:05}.{self.token}.safetensors"

    def prepare(self) -> None:
        with explained("create", self.folder):
            self.folder.make_folder()

    def commit(self, finished: Index, marks: Iterable[str] = ()) -> None:
        """`marks` name empty files, which appear with it."""
        with explained("write", self.target):
            present = set(self.folder.names())
            if unseen := [
                rank for rank, (name, _) in finished.files.items() if name not in present
            ]:
                self.discard()
                raise CheckpointError(
                    f"rank 0 cannot see the file that rank {unseen[0]} wrote in {self.target}. "
                    "Save to a folder that all nodes share, or to a URL."
                )
            for mark in marks:
                (self.folder / mark).replace_with(b"")
            self.folder.sync()
            try:
                (self.folder / index.NAME).replace_with(finished.to_bytes())
                if self.staged:
                    self.folder.move_to(self.target)
            except OSError:
                # In place, the index may have been replaced after all.
                if self.staged:
                    self.discard()
                raise
        with contextlib.suppress(OSError):
            self._remove_older()

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            if self.staged:
                self.folder.remove()
                return
            for name in self.folder.names():
                if (match := DATA_FILE.fullmatch(name)) and match[1] == self.token:
                    (self.folder / name).remove()

    def _remove_older(self) -> None:
        """The checkpoint that was here, and what saves to this name left when they were killed."""
        target = self.target
        for name in target.names():
            data = DATA_FILE.fullmatch(name)
            staged = STAGED.fullmatch(name)
            if (data and data[1] != self.token) or (staged and staged[1] == index.NAME):
                (target / name).remove()
        for name in target.parent.names() if target.renames else ():
            if (staged := STAGED.fullmatch(name)) and staged[1] == target.name:
                (target.parent / name).remove()


def latest(
    folder: "str | os.PathLike[str]", *, alone: bool = False, timeout: float = DEFAULT_TIMEOUT
) -> str | None:
    """The last checkpoint saved in `folder` whose every byte is good, or None if it has none.

    Every rank calls it, and they share the reading. If all are damaged it raises, since a job
    must not start over without a word.
    """
    background.wait()
    return latest_on(ranks_of_call(alone), place(folder), timeout)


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
    with explained("read", folder):
        if not names and index.saved_time(folder) is not None:
            raise CheckpointError(f"{folder} is itself a checkpoint. Load it, or name its parent.")
        for name in sorted(set(folder.names()) - set(names)):
            with contextlib.suppress(PermissionError):
                if not STAGED.fullmatch(name) and _is_unfinished(folder / name):
                    log.warning("passing over %s, which has no %s", folder / name, index.NAME)
    return names


def _newest_first(folder: StoragePath) -> list[str]:
    times = {}
    with explained("read", folder):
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
    if folder.renames and os.path.islink(folder.path):
        return
    (folder / index.NAME).remove()
    folder.sync()
    for name in folder.names():
        if index.DATA_FILE.fullmatch(name):
            (folder / name).remove()
    if not folder.names():
        folder.remove()
