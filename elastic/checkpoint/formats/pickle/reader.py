"""Reads other programs' pickles, and never imports or runs what they name.

`pickle.Unpickler` with a `find_class` is not enough: a file can still set attributes on whatever
is allowed, make it fill gigabytes for one memo index, or overflow the C stack with a deep key.
"""

import io
import pickle
import struct
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

from elastic.checkpoint.errors import CheckpointError, DamagedError
from elastic.checkpoint.formats.pickle import numpy_arrays
from elastic.checkpoint.formats.pickle.file_range import FileRange
from elastic.checkpoint.formats.pickle.numpy_arrays import Stored, Unbuilt

# By module and name, the stand-in for each global that a file may use.
Allowed = Mapping[tuple[str, str], object]

# What a stand-in, or the code that picks a result apart, raises when a file makes no sense.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)
_NEWEST_PROTOCOL = 5
_MAX_DEPTH = 100
_MAX_NAME_BYTES = 1000
_MAX_KEY_PARTS = 1000
# How many values a result may have beyond one for each byte, by holding a part several times.
_MAX_REPEATS = 10_000_000
# The bytes of an array of this size or more are read only on demand.
_MIN_LAZY_BYTES = 4096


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
    """Reads one pickle, from where the seekable `file` stands. `where` names it in errors.

    `allowed` maps (module, name) to a stand-in, which the file may call with any arguments.
    Plain containers and NumPy's arrays and scalars need no entry. If `file` is `span.stream()`,
    pass `span`: arrays then come as `LazyTensor`s, and their bytes stay in the file, except under
    protocol 2, which stores them as text.
    """
    unpickler = _Unpickler(
        file, where, {**_ALWAYS, **allowed}, persistent_load=persistent_load, span=span
    )
    try:
        result = unpickler.run()
        _measure(result, {}, _MAX_REPEATS + unpickler.size)
    except MemoryError:
        raise CheckpointError(f"{where} needs more memory to read than there is.") from None
    except MALFORMED as error:
        why = str(error)[:200] if type(error) is ValueError else type(error).__name__
        raise DamagedError.of(where, f"its pickle is not valid ({why})") from None
    return result


def _hashable(value: Any) -> Any:
    """Returns a key that is safe to hash. Hashing a tuple recurses without a limit."""
    if type(value) is tuple:
        parts = [value]
        for part in parts:
            if type(part) is tuple:
                parts += part
            if len(parts) > _MAX_KEY_PARTS:
                raise ValueError("a key is too large")
    return value


def _measure(value: object, known: dict[int, tuple[int, int]], max_count: int) -> tuple[int, int]:
    """Returns and limits a value's size and depth as a tree, which is how others will walk it."""
    if isinstance(value, Unbuilt):
        raise ValueError("an array has no data")
    if not isinstance(value, dict | list | tuple | set | frozenset):
        return 1, 0
    if id(value) not in known:
        # Only a value that contains itself meets this, and so comes out too deep.
        known[id(value)] = 1, _MAX_DEPTH
        children = value.values() if isinstance(value, dict) else value
        count = 1
        depth = 1
        for child in children:
            child_count, child_depth = _measure(child, known, max_count)
            count += child_count
            depth = max(depth, child_depth + 1)
        if depth > _MAX_DEPTH or count > max_count:
            raise ValueError("a value contains itself, nests too deeply or repeats too often")
        known[id(value)] = count, depth
    return known[id(value)]


def _pairs(pairs: Any) -> Iterable[tuple[Any, Any]]:
    return pairs.items() if isinstance(pairs, dict) else ((_hashable(k), v) for k, v in pairs)


def _bytes(data: object = b"", encoding: str = "latin1") -> bytes:
    if isinstance(data, str) and encoding in ("latin1", "latin-1"):
        return data.encode("latin1")
    if not isinstance(data, bytes):
        raise ValueError("bytes are in an unknown encoding")
    return data


_ALWAYS: Allowed = {
    ("collections", "OrderedDict"): lambda pairs=(): OrderedDict(_pairs(pairs)),
    ("collections", "Counter"): lambda pairs=(): Counter(dict(_pairs(pairs))),
    ("builtins", "set"): lambda items=(): set(map(_hashable, items)),
    ("builtins", "frozenset"): lambda items=(): frozenset(map(_hashable, items)),
    ("builtins", "complex"): lambda real, imaginary: complex(real, imaginary),
    ("builtins", "bytes"): _bytes,
    ("builtins", "bytearray"): _bytes,
    ("_codecs", "encode"): _bytes,
    **numpy_arrays.ALLOWED,
}
_CONSTANTS = {
    pickle.NONE: None,
    pickle.NEWTRUE: True,
    pickle.NEWFALSE: False,
    pickle.EMPTY_TUPLE: (),
}
_EMPTY = {pickle.EMPTY_DICT: dict, pickle.EMPTY_LIST: list, pickle.EMPTY_SET: set}
_MUTATIONS = {
    pickle.SETITEM,
    pickle.SETITEMS,
    pickle.APPEND,
    pickle.APPENDS,
    pickle.ADDITEMS,
    pickle.BUILD,
    pickle.FRAME,
}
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


class _Unpickler:
    """The stack machine of pickle's protocols 2 to 5."""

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
        # The ids of the globals that the file has named. It may call nothing else.
        self._named: set[int] = set()

    def run(self) -> Any:
        if self._read(1) != pickle.PROTO:
            raise ValueError("it does not start as protocol 2 or later does")
        protocol = self._read_number("B")
        if protocol > _NEWEST_PROTOCOL:
            raise CheckpointError(
                f"{self._where} has pickle protocol {protocol}, and {_NEWEST_PROTOCOL} is the "
                "newest known. Upgrade elastic-run, or save it with an older protocol."
            )
        while (code := self._read(1)) != pickle.STOP:
            if code in _PUTS:
                self._remember(self._read_number(_PUTS[code]))
            elif code == pickle.MEMOIZE:
                self._remember(len(self._memo))
            elif code == pickle.MARK:
                self._marks.append(self._stack)
                self._stack = []
            elif code in _MUTATIONS:
                self._mutate(code)
            else:
                # In two steps, since making the value may switch to the stack below a mark.
                value = self._value(code)
                self._stack.append(value)
        if self._marks or len(self._stack) != 1:
            raise ValueError("it stops in the middle of a value")
        return self._pop()

    def _value(self, code: bytes) -> Any:
        if code in _GETS:
            return self._memo[self._read_number(_GETS[code])]
        if code in _NUMBERS:
            return self._read_number(_NUMBERS[code])
        if code in _TEXTS:
            return self._read_counted(_TEXTS[code]).decode("utf-8", "surrogatepass")
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _EMPTY:
            return _EMPTY[code]()
        if code in _TUPLES:
            return tuple(reversed([self._stack.pop() for _ in range(_TUPLES[code])]))
        if code in _BYTES:
            return self._read_bytes(self._read_number(_BYTES[code]))
        if code in _LONGS:
            return int.from_bytes(self._read_counted(_LONGS[code]), "little", signed=True)
        if code in _PYTHON_2_TEXTS:
            return self._read_counted(_PYTHON_2_TEXTS[code]).decode("utf-8", "surrogateescape")
        match code:
            case pickle.TUPLE:
                return tuple(self._pop_marked())
            case pickle.FROZENSET:
                return frozenset(map(_hashable, self._pop_marked()))
            case pickle.GLOBAL:
                return self._find(self._read_line(), self._read_line())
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

    def _mutate(self, code: bytes) -> None:
        """Runs an instruction that makes no new value."""
        match code:
            case pickle.SETITEM:
                value = self._pop()
                key = self._pop()
                self._top(dict)[_hashable(key)] = value
            case pickle.SETITEMS:
                items = self._pop_marked()
                target = self._top(dict)
                for key, value in zip(items[::2], items[1::2], strict=True):
                    target[_hashable(key)] = value
            case pickle.APPEND | pickle.APPENDS:
                items = [self._pop()] if code == pickle.APPEND else self._pop_marked()
                self._top(list).extend(items)
            case pickle.ADDITEMS:
                items = self._pop_marked()
                self._top(set).update(map(_hashable, items))
            case pickle.BUILD:
                self._build(self._pop())
            case pickle.FRAME:
                self._check_left(self._read_number("<Q"))

    def _build(self, state: object) -> None:
        target = self._stack[-1]
        if isinstance(target, Unbuilt):
            built = self._finished(target.build(state))
            self._stack[-1] = built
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
        value = self._stack[-1]
        self._memo[key] = value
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

    def _read_bytes(self, size: int) -> bytes | FileRange:
        self._check_left(size)
        if self._span is None or size < _MIN_LAZY_BYTES or not self._awaits_array_data():
            return self._read(size)
        end = self._file.seek(size, io.SEEK_CUR)
        return self._span.part(end - size, size)

    def _awaits_array_data(self) -> bool:
        below = self._marks[-1][-1] if self._marks and self._marks[-1] else None
        return numpy_arrays.awaits_data(below, len(self._stack))

    def _read_line(self) -> str:
        line = self._file.readline(_MAX_NAME_BYTES)
        if not line.endswith(b"\n"):
            raise ValueError("a name has no end")
        return line[:-1].decode()

    def _read_number(self, form: str) -> Any:
        return struct.unpack(form, self._read(struct.calcsize(form)))[0]

    def _read_counted(self, form: str) -> bytes:
        size = self._read_number(form)
        self._check_left(size)
        return self._read(size)

    def _check_left(self, size: int) -> None:
        left = self.size - self._file.tell()
        if size > left:
            why = f"its pickle declares {size:,} bytes where {left:,} are left"
            raise DamagedError.of(self._where, why)

    def _read(self, size: int) -> bytes:
        data = self._file.read(size)
        if len(data) < size:
            raise DamagedError.of(self._where, "its pickle ends early")
        return data
