"""Opens a checkpoint of any format that we read, which it finds by looking at the files."""

import json
import logging
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Protocol

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats import hugging_face
from elastic.checkpoint.formats.paddle import pdparams, unified
from elastic.checkpoint.formats.torch import dcp, save_file
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.checkpoint.storage.reader import CheckpointReader

log = logging.getLogger(__name__)


class Format(Protocol):
    """The module of another program's format."""

    def matches(self, source: StoragePath) -> bool:
        """Returns whether a file or folder looks like this format."""

    def read(self, source: StoragePath, opened: ExitStack) -> Any:
        """Returns a state of lazy tensors, which can be read until `opened` closes."""

    def write(
        self, state: Any, destination: StoragePath, progress: Callable[[int], object]
    ) -> list[Key]:
        """Writes a state of lazy tensors. Returns the keys that the format has no place for."""


# By the names that users know. The more particular first: a Unified Checkpoint is safetensors too.
_FORMATS: list[tuple[str, Format]] = [
    ("paddle", unified),
    ("dcp", dcp),
    ("safetensors", hugging_face),
    ("paddle", pdparams),
    ("torch", save_file),
]
_COMPANION_ENDINGS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".md", ".py")
_MAX_CONFIG_BYTES = 64 << 20
# How far to look for checkpoints inside a folder that is none itself.
_MAX_NAMES_TRIED = 1000


@dataclass(frozen=True)
class Source:
    """An open checkpoint of any format."""

    path: StoragePath
    format: str
    # With lazy tensors.
    state: Any
    # If the format is ours.
    reader: CheckpointReader | None = None

    def companions(self) -> list[StoragePath]:
        """Lists the files of a model's configuration and tokenizer, which go with its weights."""
        if not self.path.is_folder():
            return []
        files = [
            self.path / name
            for name in self.path.names()
            if name.endswith(_COMPANION_ENDINGS)
            and not name.endswith(index.NAME)
            and not name.startswith(".")
        ]
        return [file for file in files if not file.is_folder()]

    def config(self) -> dict[str, Any] | None:
        """Reads the `config.json` beside the weights, if there is one."""
        folder = self.path if self.path.is_folder() else self.path.parent
        file = folder / "config.json"
        with explain_os_errors("read", file):
            if not file.exists():
                return None
            try:
                config = json.loads(file.read(_MAX_CONFIG_BYTES))
            except (ValueError, RecursionError) as error:
                raise DamagedError.of(file, f"it is not JSON ({error})") from None
        return config if isinstance(config, dict) else None


def open_source(path: StoragePath, opened: ExitStack) -> Source:
    """Opens a checkpoint, whose tensors can be read until `opened` closes."""
    with explain_os_errors("read", path):
        if not path.exists():
            raise CheckpointError(f"{path} does not exist.")
        if path.name == index.NAME:
            path = path.parent
        if _looks_like_ours(path):
            reader = opened.enter_context(CheckpointReader(path))
            return Source(path, "elastic", reader.state, reader=reader)
        for name, module in _FORMATS:
            if module.matches(path):
                log.debug("reading %s as %s", path, name)
                return Source(path, name, module.read(path, opened))
        raise CheckpointError(_why_unknown(path))


def is_foreign_checkpoint(path: StoragePath) -> bool:
    """Returns whether it looks like a checkpoint of another program's."""
    return not _looks_like_ours(path) and any(module.matches(path) for _, module in _FORMATS)


def _looks_like_ours(path: StoragePath) -> bool:
    return path.is_folder() and (index.has_data_files(path) or (path / index.NAME).exists())


def _why_unknown(path: StoragePath) -> str:
    names = path.names()[:_MAX_NAMES_TRIED] if path.is_folder() else []
    inside = [name for name in names if index.saved_time(path / name) is not None]
    if inside:
        return f"{path} is a folder of checkpoints. Name one, such as {path / inside[-1]}."
    return (
        f"{path} is not a checkpoint in a format that we read: elastic, safetensors, torch.save, "
        "torch's distributed checkpoint, Paddle's .pdparams, or PaddleNLP's Unified Checkpoint."
    )
