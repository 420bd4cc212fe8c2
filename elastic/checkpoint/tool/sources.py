"""A checkpoint of any format that we read, found by looking at it."""

import importlib
import json
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from elastic.checkpoint import index
from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.reader import Reader
from elastic.checkpoint.storage import Place, explained

# The more particular first: a Unified Checkpoint is safetensors too.
_FORMATS = {
    "paddle_unified": "paddle",
    "dcp": "dcp",
    "hugging_face": "safetensors",
    "paddle_files": "paddle",
    "torch_file": "torch",
}
_COMPANION_ENDINGS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".md", ".py")
_LONGEST_CONFIG = 64 << 20


@dataclass(frozen=True)
class Source:
    place: Place
    format: str
    state: Any
    # If it is ours.
    reader: Reader | None = None

    def companions(self) -> list[Place]:
        """A model's configuration and tokenizer, which travel with its weights."""
        if not self.place.is_folder():
            return []
        names = [name for name in self.place.names() if name.endswith(_COMPANION_ENDINGS)]
        files = [self.place / name for name in names if not name.endswith(index.NAME)]
        return [file for file in files if not file.is_folder() and not file.name.startswith(".")]

    def config(self) -> dict[str, Any] | None:
        file = (self.place if self.place.is_folder() else self.place.parent) / "config.json"
        with explained("read", file):
            if not file.exists():
                return None
            try:
                config = json.loads(file.read(_LONGEST_CONFIG))
            except (ValueError, RecursionError) as error:
                raise DamagedError.of(file, f"it is not JSON ({error})") from None
        return config if isinstance(config, dict) else None


def open_source(source: Place, opened: ExitStack) -> Source:
    with explained("read", source):
        if not source.exists():
            raise CheckpointError(f"{source} does not exist.")
        if source.name == index.NAME:
            source = source.parent
        if (name := format_of(source)) is None:
            raise CheckpointError(_unknown(source))
        if name == "elastic":
            reader = opened.enter_context(Reader(source))
            return Source(source, name, reader.state, reader)
        return Source(source, _FORMATS[name], foreign(name).read(source, opened))


def format_of(source: Place) -> str | None:
    if source.is_folder() and (index.has_data_files(source) or (source / index.NAME).exists()):
        return "elastic"
    return next((name for name in _FORMATS if foreign(name).matches(source)), None)


def foreign(name: str) -> ModuleType:
    return importlib.import_module(f"elastic.checkpoint.formats.{name}")


def _unknown(source: Place) -> str:
    names = source.names()[:1000] if source.is_folder() else []
    if inside := [name for name in names if index.saved_time(source / name) is not None]:
        return f"{source} is a folder of checkpoints. Name one, such as {source / inside[-1]}."
    return (
        f"{source} is not a checkpoint in a format that we read: elastic, safetensors, torch.save, "
        "torch's distributed checkpoint, Paddle's .pdparams, or PaddleNLP's Unified Checkpoint."
    )
