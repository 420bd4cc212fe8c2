"""Safetensors as Hugging Face lays them out: one file, or a folder that `transformers` opens."""

import json
from collections.abc import Callable
from contextlib import ExitStack
from fnmatch import fnmatch
from typing import Any

from elastic.checkpoint.errors import DamagedError
from elastic.checkpoint.formats import indexed
from elastic.checkpoint.formats.pickle.file_range import head_of
from elastic.checkpoint.state import discovery
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.storage.filesystem import StoragePath

_INDEX = "model.safetensors.index.json"
_IN_FOLDER = ("model.safetensors", _INDEX, "adapter_model.safetensors")
# In a file's metadata: JSON from each name to the one that it is tied to.
_TIES = "tied_weights"
# The one tie that `transformers` makes again from config.json in every family that has these names.
_HEAD = "lm_head.weight"
_EMBEDDINGS = ("model.embed_tokens.weight", "transformer.wte.weight")


def matches(source: StoragePath) -> bool:
    """Returns whether it is a safetensors file or index, or a model's folder of them."""
    if source.is_folder():
        return any(
            name in _IN_FOLDER or fnmatch(name, "model-*.safetensors") for name in source.names()
        )
    if source.name.endswith((".safetensors", ".safetensors.index.json")):
        return True
    # The end of the header's length, and the start of its JSON.
    return head_of(source)[4:10] == b'\0\0\0\0{"'


def read(source: StoragePath, opened: ExitStack) -> Any:
    """Returns `{"model": tensors}`, with the ties restored that the files leave out."""
    file = indexed.first_in(source, _IN_FOLDER, _INDEX)
    metadata: dict[str, str] = {}
    model = indexed.read_indexed(file, opened, metadata)
    for name, first in _recorded_ties(file, metadata).items():
        # Another tool may have changed one of the two, and kept the metadata.
        if first in model and (name not in model or model[name].equals(model[first])):
            model[name] = model[first]
    embedding = next((name for name in _EMBEDDINGS if name in model), None)
    if embedding and _HEAD not in model and file.name in _IN_FOLDER and _ties_its_head(file.parent):
        model[_HEAD] = model[embedding]
    if metadata.get("format") == "pt":
        for tensor in model.values():
            tensor.framework = "torch"
    return {"model": model}


def write(state: Any, destination: StoragePath, progress: Callable[[int], object]) -> list[Key]:
    """Writes the state's model as one file, or as a folder. Returns what it leaves out."""
    key, model = discovery.find_model(state)
    tensors = {name: value for name, value in model.items() if indexed.can_hold(name, value)}
    left_out = [(*key, name) for name in model if name not in tensors]

    # Of tied names, the first is the one that stays.
    first_names: dict[LazyTensor, str] = {}
    for name in sorted(tensors, key=lambda name: name not in _EMBEDDINGS):
        first_names.setdefault(tensors[name], name)
    ties = {
        name: first_names[tensor] for name, tensor in tensors.items() if first_names[tensor] != name
    }
    metadata = {"format": "pt"}
    if ties:
        metadata[_TIES] = json.dumps(ties)

    if destination.name.endswith(".safetensors"):
        untied = {name: tensor for name, tensor in tensors.items() if name not in ties}
        indexed.write_tensors(untied, destination, progress, metadata=metadata)
    else:
        # `transformers` gives random values to a missing name that it does not know to be tied.
        if ties.get(_HEAD) in _EMBEDDINGS:
            del tensors[_HEAD]
        indexed.write_indexed(
            tensors,
            destination,
            "model",
            progress=progress,
            metadata=metadata,
            always_index=False,
            shard_bytes=indexed.SHARD_BYTES,
        )
    return discovery.keys_outside(state, key) + left_out


def _recorded_ties(file: StoragePath, metadata: dict[str, str]) -> dict[str, str]:
    """Returns our ties, and those of `safetensors.torch.save_model`, whose keys are the names."""
    theirs = {name: first for name, first in metadata.items() if "." in name}
    try:
        ties = theirs | json.loads(metadata.get(_TIES, "{}"))
    except (ValueError, TypeError, RecursionError):
        raise DamagedError.of(file, f"{_TIES} in its metadata is not a JSON object") from None
    return {name: first for name, first in ties.items() if isinstance(first, str)}


def _ties_its_head(folder: StoragePath) -> bool:
    file = folder / "config.json"
    if not file.exists():
        return False
    config = indexed.read_json(file)
    match config:
        case {"architectures": [str(name), *_]} if name.endswith(("ForCausalLM", "LMHeadModel")):
            # Older configs leave out what has its default value.
            return config.get("tie_word_embeddings", True) is True
    return False
