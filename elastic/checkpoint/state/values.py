"""The keys of a state, and its plain values: to JSON and back without loss."""

import base64
import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from elastic import dtypes

# The way from the root of a state to a value. Each step is a dict's key or a list's index.
Key = tuple[Hashable, ...]

DICTS: dict[str, type[dict[Any, Any]]] = {
    "counter": Counter,
    "ordered_dict": OrderedDict,
    "dict": dict,
}
# The first step of the keys of what `job.steps` keeps beside a state. Loading a state hides them.
EXTRA = "__elastic__"
# How deep a state may nest. Anything deeper most likely contains itself.
MAX_DEPTH = 100
SCALARS = (type(None), bool, int, float, complex, str, bytes, np.bool_, np.number)


@dataclass
class PerRank:
    """A value that is meant to differ between ranks.

    On another world size, `merge(saved_values, rank, world_size)` gives this rank's value.
    """

    value: Any
    merge: Callable[[list[Any], int, int], Any] | None = None


class ByRank(dict[int, Any]):
    """Every rank's `PerRank` value, as one process sees them."""

    world_size = 0


class Names(list[str]):
    """A list to which each rank adds its own, such as the parameters of an optimizer's group."""


class UnsupportedError(TypeError):
    """A checkpoint cannot hold some value. The message reads like "sparse tensor"."""


def children(value: object) -> Iterable[tuple[Any, Any]]:
    """Returns the steps and items of a dict, list or tuple, and nothing for any other value."""
    if isinstance(value, dict):
        return value.items()
    return enumerate(value) if isinstance(value, list | tuple) else ()


def is_plain(value: object) -> bool:
    """Returns whether it has only scalars in it, however deep."""
    if isinstance(value, list | tuple | set):
        return not isinstance(value, Names) and all(map(is_plain, value))
    if isinstance(value, dict):
        return not isinstance(value, ByRank) and all(map(is_plain, value.values()))
    return isinstance(value, SCALARS) or _is_numpy_scalar(value)


def dict_kind(value: dict[Any, Any]) -> str:
    """Returns the name in `DICTS` of its class, or of the nearest base."""
    return next(name for name, kind in DICTS.items() if isinstance(value, kind))


def encode(value: object) -> Any:
    """Turns a plain value into what `json` can write. Raises `UnsupportedError`."""
    if value is None or type(value) in (str, int, bool):
        return value
    if _is_numpy_scalar(value):
        array = np.asarray(value)
        return {"numpy": [dtypes.BY_NUMPY[array.dtype].name, array.tobytes().hex()]}
    match value:
        case float():
            return float(value) if math.isfinite(value) else {"float": repr(float(value))}
        case int():
            return int(value)
        case str():
            return str.__str__(value)
        case complex():
            return {"complex": [encode(value.real), encode(value.imag)]}
        case bytes():
            return {"bytes": base64.b64encode(value).decode()}
        case list():
            return [encode(item) for item in value]
        case tuple():
            return {"tuple": [encode(item) for item in value]}
        case set():
            # Sorted, since two processes order one set differently.
            return {"set": sorted(map(encode, value), key=repr)}
        case dict():
            return {dict_kind(value): [[encode(k), encode(v)] for k, v in value.items()]}
    raise UnsupportedError(type_name(value))


def decode(data: Any) -> Any:
    """Undoes `encode`. Raises `ValueError`, `TypeError` or `KeyError`."""
    if type(data) is not dict:
        return [decode(item) for item in data] if type(data) is list else data
    ((kind, body),) = data.items()
    match kind:
        case "float":
            return float(body)
        case "complex":
            return complex(*decode(body))
        case "bytes":
            return base64.b64decode(body, validate=True)
        case "tuple":
            return tuple(decode(body))
        case "set":
            return set(decode(body))
        case "numpy":
            (scalar,) = np.frombuffer(bytes.fromhex(body[1]), dtypes.BY_NAME[body[0]].numpy)
            return scalar
    return DICTS[kind](dict(decode(body)))


def type_name(value: object) -> str:
    """Returns the full name of a value's class, for an `UnsupportedError`."""
    return f"{type(value).__module__}.{type(value).__qualname__}"


def name_of(key: Key) -> str:
    """Returns a name such as `optimizer/param_groups/#0/lr`. Two keys never share one."""
    return "/".join(map(_name_of_step, key))


def shown(key: Key) -> str:
    """Returns a key's name for a message, where the root needs one too."""
    return name_of(key) or "the state"


def _name_of_step(step: Hashable) -> str:
    if not isinstance(step, str):
        return "#" + _escape(repr(step.item() if isinstance(step, np.generic) else step))
    text = _escape(step)
    # Safetensors keeps `__metadata__` for itself, and we keep `__checksums__`.
    if text.startswith(("#", "__")):
        return f"%{ord(text[0]):02X}{text[1:]}"
    return text or "%"


def _escape(text: str) -> str:
    text = text.replace("%", "%25").replace("/", "%2F")
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else f"%u{ord(c):06X}" for c in text)


def _is_numpy_scalar(value: object) -> bool:
    return isinstance(value, np.generic) and value.dtype in dtypes.BY_NUMPY
