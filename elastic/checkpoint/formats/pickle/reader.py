"""Reads other programs' pickles, and never imports or runs what they name.

`pickle.Unpickler` with a `find_class` is not enough: a file can still set attributes on whatever
is allowed, make it fill gigabytes for one memo index, or overflow the C stack with a deep key.
"""

import io
import pickle
import re
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.pickle.file_range import FileRange, read_strided
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.safetensors import read_shape
from elastic.dtypes import BY_NAME, BY_NUMPY, Array
from elastic.sharding.box import Box, Piece, Shape, strides_of

# MERGED
# Stand-ins for what NumPy pickles. Its own functions trust their input, down to pointers.


@dataclass(eq=False)
class Unbuilt:
    """It gives way to what `build` makes of the state that follows it."""

    build: Callable[[Any], object]
    memo_keys: list[int] = field(default_factory=list)


@dataclass(frozen=True)
class Stored:
    dtype: np.dtype[Any]
    shape: Shape
    is_fortran: bool
    data: bytes | FileRange

    def array(self) -> Array:
        assert isinstance(self.data, bytes)
        flat = np.frombuffer(self.data, self.dtype)
        flat = flat.astype(self.dtype.newbyteorder("="), copy=False)
        return flat.reshape(self.shape, order="F" if self.is_fortran else "C")

    def tensor(self) -> LazyTensor:
        if isinstance(data := self.data, bytes):
            return LazyTensor.of_array(self.array())
        strides = strides_of(self.shape[::-1])[::-1] if self.is_fortran else strides_of(self.shape)
        in_bytes = tuple(step * self.dtype.itemsize for step in strides)
        whole = Piece(Box.whole(self.shape), 0, in_bytes)

        def read(box: Box, out: Array) -> None:
            read_strided(data.fill, whole.narrow(box).offset, in_bytes, out)
            if not self.dtype.isnative:
                out.byteswap(inplace=True)

        return LazyTensor(BY_NUMPY[self.dtype.newbyteorder("=")], self.shape, read)


def awaits_data(below_mark: object, above_mark: int) -> bool:
    """Whether the bytes that come next are an array's, given what is on the stack."""
    if isinstance(below_mark, Unbuilt):
        return below_mark.build is _array and above_mark == 4
    return below_mark is _from_buffer and above_mark == 0


def _dtype(code: object, *_: object) -> Unbuilt:
    is_number = isinstance(code, str) and re.fullmatch(r"[biufc]\d\d?", code)
    if not (is_number or isinstance(code, np.dtype)) or np.dtype(code) not in BY_NUMPY:  # type: ignore[call-overload]
        shown = code[:20] if isinstance(code, str) else "?"
        raise ValueError(f"an array has the dtype {shown!r}, and only numbers are read")
    dtype = np.dtype(code)  # type: ignore[call-overload]
    return Unbuilt(lambda state: dtype.newbyteorder(">") if state[1] == ">" else dtype)


def _stored(data: object, dtype: object, lengths: Any, is_fortran: bool) -> Stored:
    if isinstance(data, str):
        data = data.encode("utf-8", "surrogateescape")
    if not isinstance(data, bytes | FileRange) or not isinstance(dtype, np.dtype):
        raise ValueError("an array holds something other than numbers")
    shape = read_shape(list(lengths))
    size = data.size if isinstance(data, FileRange) else len(data)
    if size != prod(shape) * dtype.itemsize:
        raise ValueError(f"an array of {dtype} declares the shape {list(shape)} in {size:,} bytes")
    return Stored(dtype, shape, is_fortran, data)


def _array(state: Any) -> Stored:
    _, shape, dtype, is_fortran, data = state
    return _stored(data, dtype, shape, bool(is_fortran))


def _from_buffer(
    data: object, dtype: object, shape: object, order: str, axes: Any = None
) -> Stored:
    if order not in ("C", "F") or axes is not None:
        raise ValueError("an array has its axes out of order, which needs protocol 4")
    return _stored(data, dtype, shape, order == "F")


_FUNCTIONS: dict[tuple[str, str], object] = {
    ("multiarray", "_reconstruct"): lambda *_: Unbuilt(_array),
    ("multiarray", "scalar"): lambda dtype, data: _stored(data, dtype, (), False).array()[()],
    ("numeric", "_frombuffer"): _from_buffer,
}
ALLOWED: dict[tuple[str, str], object] = {
    ("numpy", "ndarray"): "numpy.ndarray",
    ("numpy", "dtype"): _dtype,
    **{("ml_dtypes", name): BY_NAME[name].numpy for name in BY_NAME if hasattr(ml_dtypes, name)},
    **{
        (f"numpy.{core}.{module}", name): function
        for core in ("core", "_core")
        for (module, name), function in _FUNCTIONS.items()
    },
}


Allowed = Mapping[tuple[str, str], object]

# What a stand-in, or the code that picks a result apart, raises when a file makes no sense.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_NEWEST_PROTOCOL = 5
_DEEPEST = 100
_LONGEST_NAME = 1000
_LARGEST_KEY = 1000
# How many values a result may have beyond one for each byte, by holding a part several times.
_MOST_REPEATS = 10_000_000
_LEFT_IN_FILE = 4096


@dataclass(eq=False)
class Instance:
    """An object of a class that we never import."""

    kind: str
    arguments: tuple[Any, ...] = ()
    state: Any = field(default=None, repr=False)


@dataclass(frozen=True)
class Class:
    """On an allow-list, it gives an `Instance` with whatever the file has for that object."""

    kind: str

    def __call__(self, *arguments: object) -> Instance:
        return Instance(self.kind, arguments)


def load(
    file: BinaryIO,
    where: object,
    allowed: Allowed,
    persistent_load: Callable[[Any], object] | None = None,
    *,
    span: FileRange | None = None,
) -> Any:
    """One pickle, from where the seekable `file` stands. `where` names it in errors.

    `allowed` maps (module, name) to a stand-in, which the file may call with any arguments.
    Plain containers and NumPy's arrays and scalars need no entry. If `file` is `span.stream()`,
    pass `span`: arrays then come as `LazyTensor`s, and their bytes stay in the file, except under
    protocol 2, which stores them as text.
    """
    machine = _Machine(file, where, {**_ALWAYS, **allowed}, persistent_load, span)
    try:
        result = machine.run()
        _measure(result, {}, _MOST_REPEATS + machine.size)
    except MemoryError:
        raise CheckpointError(f"{where} needs more memory to read than there is.") from None
    except MALFORMED as error:
        why = str(error)[:200] if type(error) is ValueError else type(error).__name__
        raise DamagedError.of(where, f"its pickle is not valid ({why})") from None
    return result


def _key(value: Any) -> Any:
    """Hashing a tuple recurses without a limit."""
    if type(value) is tuple:
        parts = [value]
        for part in parts:
            parts += part if type(part) is tuple else ()
            if len(parts) > _LARGEST_KEY:
                raise ValueError("a key is too large")
    return value


def _measure(value: object, known: dict[int, tuple[int, int]], most: int) -> tuple[int, int]:
    """The count and the depth of a value as a tree, which is how everyone else will walk it."""
    if isinstance(value, Unbuilt):
        raise ValueError("an array has no data")
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return 1, 0
    if id(value) not in known:
        # Whoever meets this is inside the value.
        known[id(value)] = 1, _DEEPEST
        children = value.values() if isinstance(value, dict) else value
        count = 1
        depth = 1
        for child in children:
            below = _measure(child, known, most)
            count = count + below[0]
            depth = max(depth, below[1] + 1)
        if depth > _DEEPEST or count > most:
            raise ValueError("a value contains itself, nests too deeply or repeats too often")
        known[id(value)] = count, depth
    return known[id(value)]


def _pairs(pairs: Any) -> Iterable[tuple[Any, Any]]:
    return pairs.items() if isinstance(pairs, dict) else ((_key(k), v) for k, v in pairs)


def _bytes(data: object = b"", encoding: str = "latin1") -> bytes:
    if isinstance(data, str) and encoding in ("latin1", "latin-1"):
        return data.encode("latin1")
    if not isinstance(data, bytes):
        raise ValueError("bytes are in an unknown encoding")
    return data


_ALWAYS: Allowed = {
    ("collections", "OrderedDict"): lambda pairs=(): OrderedDict(_pairs(pairs)),
    ("collections", "Counter"): lambda pairs=(): Counter(dict(_pairs(pairs))),
    ("builtins", "set"): lambda items=(): set(map(_key, items)),
    ("builtins", "frozenset"): lambda items=(): frozenset(map(_key, items)),
    ("builtins", "complex"): lambda real, imaginary: complex(real, imaginary),
    ("builtins", "bytes"): _bytes,
    ("builtins", "bytearray"): _bytes,
    ("_codecs", "encode"): _bytes,
    **ALLOWED,
}
_CONSTANTS = {
    pickle.NONE: None,
    pickle.NEWTRUE: True,
    pickle.NEWFALSE: False,
    pickle.EMPTY_TUPLE: (),
}
_EMPTY = {pickle.EMPTY_DICT: dict, pickle.EMPTY_LIST: list, pickle.EMPTY_SET: set}
_TUPLES = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
# Each of these is followed by a number, in that format.
_NUMBERS = {pickle.BININT1: "B", pickle.BININT2: "<H", pickle.BININT: "<i", pickle.BINFLOAT: ">d"}
_PUTS = {pickle.BINPUT: "B", pickle.LONG_BINPUT: "<I"}
_GETS = {pickle.BINGET: "B", pickle.LONG_BINGET: "<I"}
_LONGS = {pickle.LONG1: "B", pickle.LONG4: "<I"}
_TEXTS = {pickle.SHORT_BINUNICODE: "B", pickle.BINUNICODE: "<I", pickle.BINUNICODE8: "<Q"}
_PYTHON_2_TEXTS = {pickle.SHORT_BINSTRING: "B", pickle.BINSTRING: "<I"}
_BYTES = {
    pickle.SHORT_BINBYTES: "B",
    pickle.BINBYTES: "<I",
    pickle.BINBYTES8: "<Q",
    pickle.BYTEARRAY8: "<Q",
}


class _Machine:
    """Protocols 2 to 5."""

    def __init__(
        self,
        file: BinaryIO,
        where: object,
        allowed: Allowed,
        persistent_load: Callable[[Any], object] | None,
        span: FileRange | None,
    ) -> None:
        self._file = file
        self._where = where
        self._allowed = allowed
        self._persistent_load = persistent_load
        self._span = span
        start = file.tell()
        self.size = file.seek(0, io.SEEK_END)
        file.seek(start)
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._named: set[int] = set()

    def run(self) -> Any:
        if self._take(1) != pickle.PROTO:
            raise ValueError("it does not start as protocol 2 or later does")
        if (protocol := self._number("B")) > _NEWEST_PROTOCOL:
            raise CheckpointError(
                f"{self._where} has pickle protocol {protocol}, and {_NEWEST_PROTOCOL} is the "
                "newest known. Upgrade elastic-run, or save it with an older protocol."
            )
        while (code := self._take(1)) != pickle.STOP:
            if code in _PUTS:
                self._remember(self._number(_PUTS[code]))
            elif code == pickle.MEMOIZE:
                self._remember(len(self._memo))
            elif code == pickle.MARK:
                self._marks.append(self._stack)
                self._stack = []
            elif not self._change(code):
                value = self._value(code)
                self._stack.append(value)
        if self._marks or len(self._stack) != 1:
            raise ValueError("it stops in the middle of a value")
        return self._pop()

    def _value(self, code: bytes) -> Any:
        if code in _GETS:
            return self._memo[self._number(_GETS[code])]
        if code in _NUMBERS:
            return self._number(_NUMBERS[code])
        if code in _TEXTS:
            return self._counted(_TEXTS[code]).decode("utf-8", "surrogatepass")
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _EMPTY:
            return _EMPTY[code]()
        if code in _TUPLES:
            return tuple(reversed([self._stack.pop() for _ in range(_TUPLES[code])]))
        if code in _BYTES:
            return self._payload(self._number(_BYTES[code]))
        if code in _LONGS:
            return int.from_bytes(self._counted(_LONGS[code]), "little", signed=True)
        if code in _PYTHON_2_TEXTS:
            return self._counted(_PYTHON_2_TEXTS[code]).decode("utf-8", "surrogateescape")
        match code:
            case pickle.TUPLE:
                return tuple(self._pop_marked())
            case pickle.FROZENSET:
                return frozenset(map(_key, self._pop_marked()))
            case pickle.GLOBAL:
                return self._find(self._line(), self._line())
            case pickle.STACK_GLOBAL:
                name = self._pop()
                return self._find(self._pop(), name)
            case pickle.REDUCE | pickle.NEWOBJ:
                arguments = self._pop()
                function = self._pop()
                if id(function) not in self._named or type(arguments) is not tuple:
                    raise ValueError("it calls what is not a function")
                return self._finished(function(*arguments))
            case pickle.BINPERSID if self._persistent_load:
                return self._persistent_load(self._pop())
        raise ValueError(f"byte {self._file.tell() - 1:,} is the unexpected instruction {code!r}")

    def _change(self, code: bytes) -> bool:
        """Whether the instruction was one that makes no new value."""
        match code:
            case pickle.SETITEM | pickle.SETITEMS:
                is_one = code == pickle.SETITEM
                items = [self._pop(), self._pop()][::-1] if is_one else self._pop_marked()
                target = self._top(dict)
                for key, value in zip(items[::2], items[1::2], strict=True):
                    target[_key(key)] = value
            case pickle.APPEND | pickle.APPENDS:
                items = [self._pop()] if code == pickle.APPEND else self._pop_marked()
                self._top(list).extend(items)
            case pickle.ADDITEMS:
                items = self._pop_marked()
                self._top(set).update(map(_key, items))
            case pickle.BUILD:
                self._build(self._pop())
            case pickle.FRAME:
                self._check_left(self._number("<Q"))
            case _:
                return False
        return True

    def _build(self, state: object) -> None:
        target = self._stack[-1]
        if isinstance(target, Unbuilt):
            self._stack[-1] = built = self._finished(target.build(state))
            self._memo.update(dict.fromkeys(target.memo_keys, built))
        elif isinstance(target, Instance):
            target.state = state
        # torch hangs the versions of its modules on a state dict. They are not part of the state.
        elif not isinstance(target, OrderedDict):
            raise ValueError("it sets attributes on what has none")

    def _finished(self, value: object) -> object:
        if isinstance(value, Stored):
            return value.array() if self._span is None else value.tensor()
        return value

    def _find(self, module: object, name: object) -> object:
        if type(module) is not str or type(name) is not str:
            raise ValueError("a name is not text")
        found = ("builtins" if module == "__builtin__" else module, name)
        if found not in self._allowed:
            raise CheckpointError(
                f"{self._where} asks for {'.'.join(found)[:200]!r}, which is not on the list of "
                "plain data, and a checkpoint's code is never run. If you trust the file, load "
                "it with its own framework, and save only its dense tensors and plain values."
            )
        self._named.add(id(self._allowed[found]))
        return self._allowed[found]

    def _remember(self, key: int) -> None:
        value = self._memo[key] = self._stack[-1]
        if isinstance(value, Unbuilt):
            value.memo_keys.append(key)

    def _top(self, kind: type) -> Any:
        if not isinstance(self._stack[-1], kind):
            raise ValueError(f"it adds items to what is not a {kind.__name__}")
        return self._stack[-1]

    def _pop(self) -> Any:
        return self._stack.pop()

    def _pop_marked(self) -> list[Any]:
        items = self._stack
        self._stack = self._marks.pop()
        return items

    def _payload(self, size: int) -> bytes | FileRange:
        self._check_left(size)
        if self._span is None or size < _LEFT_IN_FILE or not self._awaits_array_data():
            return self._take(size)
        return self._span.part(self._file.seek(size, io.SEEK_CUR) - size, size)

    def _awaits_array_data(self) -> bool:
        below = self._marks[-1][-1] if self._marks and self._marks[-1] else None
        return awaits_data(below, len(self._stack))

    def _line(self) -> str:
        if not (line := self._file.readline(_LONGEST_NAME)).endswith(b"\n"):
            raise ValueError("a name has no end")
        return line[:-1].decode()

    def _number(self, form: str) -> Any:
        return struct.unpack(form, self._take(struct.calcsize(form)))[0]

    def _counted(self, form: str) -> bytes:
        self._check_left(size := self._number(form))
        return self._take(size)

    def _check_left(self, size: int) -> None:
        if size > (left := self.size - self._file.tell()):
            why = f"its pickle declares {size:,} bytes where {left:,} are left"
            raise DamagedError.of(self._where, why)

    def _take(self, size: int) -> bytes:
        if len(data := self._file.read(size)) < size:
            raise DamagedError.of(self._where, "its pickle ends early")
        return data
