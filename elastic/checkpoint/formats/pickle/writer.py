"""Writes pickles that name classes which we have not imported, and that `weights_only` reads."""

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.lazy import LazyTensor

# The only instruction for a long integer that `weights_only` reads takes up to 255 bytes.
_MAX_INT_BITS = 255 * 8


@dataclass(frozen=True)
class Global:
    """A class or function, by name."""

    module: str
    name: str

    def __call__(self, *arguments: object) -> "Call":
        return Call(self, arguments)

    def new(self, state: object) -> "New":
        return New(self, state)


@dataclass(eq=False)
class Call:
    """The result of calling a global."""

    function: Global
    arguments: tuple[object, ...]


@dataclass(eq=False)
class New:
    """An instance that is made with no arguments, and then given its state."""

    kind: Global
    state: object


@dataclass(eq=False)
class Persistent:
    """An object that the reader looks up by its `persistent_load`."""

    identity: object


class _Code(bytes):
    """Instructions, as opposed to a value that is bytes."""


def dumps(value: object, of_tensor: Callable[[LazyTensor], object] | None = None) -> bytes:
    """Pickles a value, and for each tensor what `of_tensor` gives. NumPy's scalars get plain."""
    out = bytearray(pickle.PROTO + b"\x02")
    memo: dict[Global, bytes] = {}

    def put(*parts: object) -> None:
        for part in parts:
            match part:
                case _Code():
                    out.extend(part)
                case Global() if part in memo:
                    out.extend(pickle.LONG_BINGET + memo[part])
                case Global(module, name):
                    memo[part] = struct.pack("<I", len(memo))
                    out.extend(pickle.GLOBAL + f"{module}\n{name}\n".encode())
                    out.extend(pickle.LONG_BINPUT + memo[part])
                case LazyTensor() if of_tensor:
                    put(of_tensor(part))
                case _:
                    put(*_parts(part))

    put(value)
    return bytes(out + pickle.STOP)


def _parts(value: object) -> list[object]:
    """Returns the instructions and the simpler values that a value is pickled as."""
    mark = _Code(pickle.MARK)
    match value:
        case np.generic():
            return [value.item()]
        case None:
            return [_Code(pickle.NONE)]
        case bool():
            return [_Code(pickle.NEWTRUE if value else pickle.NEWFALSE)]
        case int() if value.bit_length() < 32:
            return [_Code(pickle.BININT + struct.pack("<i", value))]
        case int() if value.bit_length() < _MAX_INT_BITS:
            data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
            return [_Code(pickle.LONG1 + bytes([len(data)]) + data)]
        case float():
            return [_Code(pickle.BINFLOAT + struct.pack(">d", value))]
        case str():
            text = value.encode("utf-8", "surrogatepass")
            if len(text) < 2**32:
                return [_Code(pickle.BINUNICODE + struct.pack("<I", len(text)) + text)]
        case bytes():
            return [Global("_codecs", "encode")(value.decode("latin1"), "latin1")]
        case complex():
            return [Global("builtins", "complex")(value.real, value.imag)]
        case set():
            return [Global("builtins", "set")(sorted(value, key=repr))]
        case tuple():
            return [mark, *value, _Code(pickle.TUPLE)]
        case list():
            return [_Code(pickle.EMPTY_LIST), mark, *value, _Code(pickle.APPENDS)]
        case Counter():
            return [Global("collections", "Counter")(dict(value))]
        case dict():
            is_ordered = isinstance(value, OrderedDict)
            empty = (
                Global("collections", "OrderedDict")() if is_ordered else _Code(pickle.EMPTY_DICT)
            )
            items = [part for item in value.items() for part in item]
            return [empty, mark, *items, _Code(pickle.SETITEMS)] if items else [empty]
        case Call(function, arguments):
            return [function, arguments, _Code(pickle.REDUCE)]
        case New(kind, state):
            return [kind, (), _Code(pickle.NEWOBJ), state, _Code(pickle.BUILD)]
        case Persistent(identity):
            return [identity, _Code(pickle.BINPERSID)]
    raise CheckpointError(
        f"the state has a value of type {type(value).__name__} that torch.load would refuse, for "
        "its kind or its size. Leave it out with --select."
    )
