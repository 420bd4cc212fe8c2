"""Pickles that name classes which we have not imported, in what `weights_only` reads."""

import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.lazy import LazyTensor


@dataclass(frozen=True)
class Global:
    module: str
    name: str

    def __call__(self, *arguments: object) -> "Call":
        return Call(self, arguments)

    def new(self, state: object) -> "New":
        return New(self, state)


@dataclass(eq=False)
class Call:
    function: Global
    arguments: tuple[object, ...]


@dataclass(eq=False)
class New:
    kind: Global
    state: object


@dataclass(eq=False)
class Persistent:
    identity: object


class _Code(bytes):
    """Instructions, as opposed to a value that is bytes."""


def dumps(value: object, of_tensor: Callable[[LazyTensor], object] | None = None) -> bytes:
    """NumPy's scalars become Python's."""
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
    code = _Code
    mark = _Code(pickle.MARK)
    match value:
        case np.generic():
            return [value.item()]
        case None:
            return [code(pickle.NONE)]
        case bool():
            return [code(pickle.NEWTRUE if value else pickle.NEWFALSE)]
        case int() if value.bit_length() < 32:
            return [code(pickle.BININT + struct.pack("<i", value))]
        case int() if (size := value.bit_length() // 8 + 1) < 256:
            return [
                code(pickle.LONG1 + bytes([size]) + value.to_bytes(size, "little", signed=True))
            ]
        case float():
            return [code(pickle.BINFLOAT + struct.pack(">d", value))]
        case str() if len(text := value.encode("utf-8", "surrogatepass")) < 2**32:
            return [code(pickle.BINUNICODE + struct.pack("<I", len(text)) + text)]
        case bytes():
            return [Global("_codecs", "encode")(value.decode("latin1"), "latin1")]
        case complex():
            return [Global("builtins", "complex")(value.real, value.imag)]
        case set():
            return [Global("builtins", "set")(sorted(value, key=repr))]
        case tuple():
            return [mark, *value, code(pickle.TUPLE)]
        case list():
            return [code(pickle.EMPTY_LIST), mark, *value, code(pickle.APPENDS)]
        case Counter():
            return [Global("collections", "Counter")(dict(value))]
        case dict():
            is_ordered = isinstance(value, OrderedDict)
            empty = (
                Global("collections", "OrderedDict")() if is_ordered else code(pickle.EMPTY_DICT)
            )
            items = [part for item in value.items() for part in item]
            return [empty, mark, *items, code(pickle.SETITEMS)] if items else [empty]
        case Call(function, arguments):
            return [function, arguments, code(pickle.REDUCE)]
        case New(kind, state):
            return [kind, (), code(pickle.NEWOBJ), state, code(pickle.BUILD)]
        case Persistent(identity):
            return [identity, code(pickle.BINPERSID)]
    raise CheckpointError(
        f"the state has a value of type {type(value).__name__} that torch.load would refuse, for "
        "its kind or its size. Leave it out with --select."
    )
