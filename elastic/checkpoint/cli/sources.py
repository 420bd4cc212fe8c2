"""A checkpoint of any format that we read, found by looking at it."""

import importlib
import json
from contextlib import ExitStack
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats import indexed, peft
from elastic.checkpoint.formats.peft import Adapted, Adapter
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.entries import TensorEntry
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage import index
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors, storage_path
from elastic.checkpoint.storage.reader import CheckpointReader
from elastic.formatting import listed

# The more particular first: a Unified Checkpoint is safetensors too.
_FORMATS = {
    "paddle.unified": "paddle",
    "torch.dcp": "dcp",
    "hugging_face": "safetensors",
    "paddle.pdparams": "paddle",
    "torch.save_file": "torch",
}
_COMPANION_ENDINGS = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".md", ".py")
_LONGEST_CONFIG = 64 << 20


@dataclass(frozen=True)
class Source:
    path: StoragePath
    format: str
    state: Any
    # If it is ours.
    reader: CheckpointReader | None = None

    def companions(self) -> list[StoragePath]:
        """A model's configuration and tokenizer, which travel with its weights."""
        if not self.path.is_folder():
            return []
        names = [name for name in self.path.names() if name.endswith(_COMPANION_ENDINGS)]
        files = [self.path / name for name in names if not name.endswith(index.NAME)]
        return [file for file in files if not file.is_folder() and not file.name.startswith(".")]

    def config(self) -> dict[str, Any] | None:
        file = (self.path if self.path.is_folder() else self.path.parent) / "config.json"
        with explain_os_errors("read", file):
            if not file.exists():
                return None
            try:
                config = json.loads(file.read(_LONGEST_CONFIG))
            except (ValueError, RecursionError) as error:
                raise DamagedError.of(file, f"it is not JSON ({error})") from None
        return config if isinstance(config, dict) else None


def open_source(source: StoragePath, opened: ExitStack) -> Source:
    with explain_os_errors("read", source):
        if not source.exists():
            raise CheckpointError(f"{source} does not exist.")
        if source.name == index.NAME:
            source = source.parent
        if (name := format_of(source)) is None:
            raise CheckpointError(_unknown(source))
        if name == "elastic":
            reader = opened.enter_context(CheckpointReader(source))
            return Source(source, name, reader.state, reader)
        return Source(source, _FORMATS[name], foreign(name).read(source, opened))


def format_of(source: StoragePath) -> str | None:
    if source.is_folder() and (index.has_data_files(source) or (source / index.NAME).exists()):
        return "elastic"
    return next((name for name in _FORMATS if foreign(name).matches(source)), None)


def foreign(name: str) -> ModuleType:
    return importlib.import_module(f"elastic.checkpoint.formats.{name}")


def _unknown(source: StoragePath) -> str:
    names = source.names()[:1000] if source.is_folder() else []
    if inside := [name for name in names if index.saved_time(source / name) is not None]:
        return f"{source} is a folder of checkpoints. Name one, such as {source / inside[-1]}."
    return (
        f"{source} is not a checkpoint in a format that we read: elastic, safetensors, torch.save, "
        "torch's distributed checkpoint, Paddle's .pdparams, or PaddleNLP's Unified Checkpoint."
    )


# MERGED
# Finding a source's PEFT adapters, and their configs.


def find(
    source: Source, state: Any, selected: str | None, config_file: str | None
) -> tuple[list[Adapter], list[Key]]:
    """And what is left out. `state` is the selected part of the source."""
    models = {_name(selected, key): (key, model) for key, model in discovery.models(state)}
    noted = [it for it in _noted(source) if it.key in models]
    if len(noted) > 1:
        names = listed([f"{it.key or 'the state'} at {it.prefix!r}" for it in noted])
        raise CheckpointError(f"the source has PEFT models in {names}. Choose one with --select.")
    key, model = models[noted[0].key] if noted else discovery.find_model(state)
    if config_file is not None:
        adapted = _given(config_file, model, noted)
    elif noted:
        adapted = noted[0]
    else:
        raise CheckpointError(
            f"{source.path} has no PEFT config, which only job.steps and elastic.attach store. "
            f"If it is of a PEFT model, give --adapter-config with an {peft.CONFIG}, as "
            'model.peft_config["default"].save_pretrained writes.'
        )
    adapters = peft.adapters_of(model, adapted)
    taken = {name for adapter in adapters for name in adapter.names}
    lost = [(*key, name) for name in _trained(source, _name(selected, key)) if name not in taken]
    return adapters, lost + discovery.keys_outside(state, key)


def _name(selected: str | None, key: Key) -> str:
    return "/".join(filter(None, [selected, values.name_of(key)]))


def _noted(source: Source) -> list[Adapted]:
    job = (source.reader.index.job if source.reader else None) or {}
    try:
        return [
            Adapted(
                str(it["key"]),
                str(it["prefix"]),
                {name: dict(config) for name, config in it["configs"].items()},
                tuple(map(str, it["embeddings"])),
            )
            for it in job.get("peft") or ()
        ]
    except index.MALFORMED as error:
        raise index.invalid(source.path, error) from None


def _given(file: str, model: dict[Any, Any], noted: list[Adapted]) -> Adapted:
    if not (found := storage_path(file)).exists():
        raise CheckpointError(f"--adapter-config {file} does not exist.")
    config = indexed.read_json(indexed.first_in(found, (), peft.CONFIG))
    if "peft_type" not in config:
        raise CheckpointError(f"{file} has no peft_type, so it is no {peft.CONFIG}.")
    configs = {"default": config | {"inference_mode": True}}
    if noted:
        return Adapted(noted[0].key, noted[0].prefix, configs, noted[0].embeddings)
    keys = (key for key in model if isinstance(key, str) and peft.BASE in key)
    return Adapted("", "".join(next(keys, "").partition(peft.BASE)[:2]), configs)


def _trained(source: Source, model: str) -> list[Any]:
    """The model's parameters that were not frozen, if the checkpoint tells."""
    if not (source.reader and source.reader.index.frozen):
        return []
    return [
        key[-1]
        for key, entry in source.reader.index.entries.items()
        if isinstance(entry, TensorEntry)
        and not entry.is_buffer
        and values.name_of(key[:-1]) == model
    ]
