"""Files of `torch.save`, and folders of them as `transformers` used to write."""

from collections.abc import Callable
from contextlib import ExitStack
from fnmatch import fnmatch
from typing import Any

from elastic.checkpoint import parts
from elastic.checkpoint.errors import DamagedError
from elastic.checkpoint.formats import archive, indexed, torch_pickle
from elastic.checkpoint.formats.span import Span, head_of
from elastic.checkpoint.storage import Place, explained
from elastic.checkpoint.values import Key, Names

_INDEX = "pytorch_model.bin.index.json"
_IN_FOLDER = ("pytorch_model.bin", _INDEX, "adapter_model.bin")


def matches(source: Place) -> bool:
    if source.is_folder():
        return any(n in _IN_FOLDER or fnmatch(n, "pytorch_model-*.bin") for n in source.names())
    if source.name.endswith((".pt", ".pth", ".bin", ".bin.index.json")):
        return True
    head = head_of(source)
    return head.startswith(archive.MAGIC) or torch_pickle.has_old_magic(head)


def read(source: Place, opened: ExitStack) -> Any:
    def read_shard(file: Place) -> dict[Any, Any]:
        if not isinstance(shard := torch_pickle.load(Span.open(file, opened)), dict):
            raise DamagedError.of(file, "it is not a dict of tensors")
        return shard

    source = indexed.first_in(source, _IN_FOLDER, _INDEX)
    if source.name.endswith(".json"):
        return indexed.follow_index(source, read_shard)
    state = torch_pickle.load(Span.open(source, opened))
    name_parameters(state)
    return state


def write(state: Any, destination: Place, progress: Callable[[int], object]) -> list[Key]:
    with explained("write", destination), destination.writing() as write_bytes:
        torch_pickle.save(state, write_bytes, progress)
    return []


def name_parameters(state: object) -> None:
    """Keys each optimizer by its own `param_names`. The model's order would be only a guess."""
    for _, optimizer in list(parts.optimizers(state)):
        groups = optimizer["param_groups"]
        if not all(map(_has_names, groups)):
            continue
        pairs = [p for g in groups for p in zip(g["params"], g["param_names"], strict=True)]
        names = dict(pairs)
        is_one_to_one = len(pairs) == len(names) == len(set(names.values()))
        if is_one_to_one and optimizer["state"].keys() <= names.keys():
            optimizer["state"] = {names[key]: held for key, held in optimizer["state"].items()}
            for group in groups:
                group["params"] = Names(group.pop("param_names"))


def _has_names(group: object) -> bool:
    match group:
        case {"params": list(numbers), "param_names": list(names)} if len(numbers) == len(names):
            is_named = all(type(name) is str for name in names)
            return is_named and (numbers == names or all(type(n) is int for n in numbers))
    return False
