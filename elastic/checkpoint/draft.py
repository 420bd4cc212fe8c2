"""A checkpoint on its way to storage. It appears whole, or not at all."""

import contextlib
import re
import secrets
from collections.abc import Iterable
from typing import Self

from elastic.checkpoint import index
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.index import DATA_FILE, Index
from elastic.checkpoint.storage import Place, explained

STAGED = re.compile(r"\.(.+)\.[0-9a-f]{8}\.partial", re.DOTALL)


class Draft:
    """A new folder is filled under a hidden name, and renamed.

    An existing one, or one in an object store, is filled in place. Its files have new names, so
    the checkpoint that is there stays good until its index is replaced.
    """

    def __init__(self, target: Place, token: str, staged: bool) -> None:
        self.target, self.token, self.staged = target, token, staged
        self.folder = target.parent / f".{target.name}.{token}.partial" if staged else target

    @classmethod
    def begin(cls, target: Place) -> Self:
        with explained("write", target):
            exists = target.exists()
            if exists and not target.is_folder():
                raise CheckpointError(f"{target} is a file, and a checkpoint is a folder.")
            if exists and not index.is_ours(target) and (target / index.NAME).exists():
                raise CheckpointError(
                    f"{target / index.NAME} is another program's. Save to another folder."
                )
        return cls(target, secrets.token_hex(4), target.renames and not exists)

    def file_of(self, rank: int) -> Place:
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
            data, staged = DATA_FILE.fullmatch(name), STAGED.fullmatch(name)
            if (data and data[1] != self.token) or (staged and staged[1] == index.NAME):
                (target / name).remove()
        for name in target.parent.names() if target.renames else ():
            if (staged := STAGED.fullmatch(name)) and staged[1] == target.name:
                (target.parent / name).remove()
