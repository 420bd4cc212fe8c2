"""Turns objects into JSON and tensors, and back, without running what a checkpoint names.

It reads an object as pickle would, by its items and attributes. But it calls no constructor and no
`__setstate__`, other than those of a few of Python's value types, and it stores no function.
"""

import argparse
import array
import ast
import datetime
import decimal
import enum
import fractions
import functools
import importlib
import itertools
import pathlib
import random
import sys
import uuid
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable
from types import BuiltinFunctionType, MemberDescriptorType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from elastic.checkpoint.state import values
from elastic.checkpoint.state.tensors import Frameworks
from elastic.checkpoint.state.values import UnsupportedError, type_name
from elastic.frameworks.hugging_face.script_state import tables
from elastic.runtime.loop.analysis.variable_flow import is_random_generator, members_of

# Each is rebuilt by calling it with plain arguments.
_VALUE_TYPES = (
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
    *(decimal.Decimal, fractions.Fraction, pathlib.PosixPath, range, bytearray, array.array),
)
# An object must be one of these with attributes, since any other base hides its contents.
_BASES = (
    *(defaultdict, OrderedDict, dict, list, deque, set, frozenset, tuple),
    *(SimpleNamespace, object),
)
_OTHER_TYPES = (Counter, ChainMap, UserDict, UserList, argparse.Namespace, uuid.UUID)
PYTHONS_TYPES: dict[str, type] = {
    f"{kind.__module__}.{kind.__qualname__}": kind
    for kind in (*_VALUE_TYPES, *_BASES, *_OTHER_TYPES)
}
# Of a defaultdict that is made during the training.
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set, Counter)}
# Each is rebuilt from its `str`.
_PARSERS: dict[str, Callable[[str], object]] = {
    "itertools.count": lambda text: itertools.count(*ast.literal_eval(f"[{text[6:-1]}]")),
    "torch.dtype": lambda text: vars(torch)[text.removeprefix("torch.")],
    "pandas.Timestamp": lambda text: importlib.import_module("pandas").Timestamp(text),
    "pandas.Timedelta": lambda text: importlib.import_module("pandas").Timedelta(text),
}


class ToolError(UnsupportedError):
    """A value holds something that each process makes for itself, such as a file."""

    def __init__(self, tool: object) -> None:
        super().__init__(type_name(tool))
        self.tool = tool


class Encoder:
    """Describes values for one snapshot. What they share stays shared."""

    def __init__(
        self,
        known: dict[str, object],
        *,
        is_tool: Callable[[object], bool],
        find_class: Callable[[str], type],
        hold: Callable[[torch.Tensor], str],
    ) -> None:
        """A restart has the `known` objects under the same names. `hold` stores a tensor."""
        self._names: dict[int, str | int] = {id(value): name for name, value in known.items()}
        # So that no id is reused.
        self._encoded: list[object] = []
        self._is_tool = is_tool
        self._find_class = find_class
        self._hold = hold

    def encode(self, value: object) -> list[Any]:
        """Raises `UnsupportedError`, and then forgets the parts that it had been through."""
        count = len(self._encoded)
        try:
            return self._encode(value)
        except (UnsupportedError, RecursionError) as error:
            while len(self._encoded) > count:
                del self._names[id(self._encoded.pop())]
            if isinstance(error, RecursionError):
                raise UnsupportedError("chain of objects that is too long") from None
            raise

    def _encode(self, value: Any, *, is_key: bool = False) -> list[Any]:
        if isinstance(value, enum.Enum):
            return ["enum", self._name_class(value), value.name]
        if isinstance(value, values.SCALARS):
            return ["value", values.encode(value)]
        if is_simple(type(value)):
            parts = list(map(self._encode, value)) if isinstance(value, tuple) else str(value)
            return ["simple", _public_name(type(value)), parts]
        is_named = id(value) in self._names
        # A layer may be a key. Otherwise, having it may stand for having put a hook on it.
        if self._is_tool(value) and not (is_key and is_named):
            raise ToolError(value)
        if is_named:
            return ["same", self._names[id(value)]]
        number = len(self._encoded)
        self._names[id(value)] = number
        self._encoded.append(value)
        return ["new", number, *self._contents(value)]

    def _contents(self, value: Any) -> list[Any]:
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return ["tensor", self._hold(value.detach()), value.device.type == "cpu"]
        if type(value) is np.ndarray and value.dtype.names is None:
            return ["array", value.dtype.str, value.shape, self._array_data(value)]
        if type(value) is list and set(map(type, value)) == {float}:
            return ["floats", self._array_data(np.array(value))]
        if is_random_generator(value):
            state = Frameworks().handle_of(value).state
            return ["generator", kind_of_generator(value), self._encode(state)]
        if tables.is_table(value):
            return ["table", self._encode(tables.as_plain(value))]
        if type(value) in _VALUE_TYPES:
            return ["call", self._name_class(value), self._encode(value.__reduce_ex__(2)[1])]
        kind: type = type(value)
        base = base_of(kind)
        if base is None:
            raise UnsupportedError(type_name(value))
        name = self._name_class(value)
        items: list[Any] = []
        if isinstance(value, dict):
            for key, item in value.items():
                items += self._encode(key, is_key=True), self._encode(item)
        elif base not in (SimpleNamespace, object):
            items += map(self._encode, value)
        attributes = {key: self._encode(item) for key, item in attributes_of(value).items()}
        return ["object", name, _setting_of(value), items, attributes]

    def _array_data(self, value: np.ndarray[Any, Any]) -> Any:
        if value.dtype.hasobject:
            return list(map(self._encode, value.flat))
        data = np.require(value, requirements=("C", "W")).reshape(-1).view(np.uint8)
        return self._hold(torch.from_numpy(data))

    def _name_class(self, value: object) -> str:
        name = type_name(value)
        if self._find_class(name) is not type(value):
            raise UnsupportedError(name)
        return name


class Decoder:
    """Undoes `Encoder`, if possible in the objects that the script has, which others may share."""

    def __init__(
        self,
        known: dict[str, object],
        *,
        find_class: Callable[[str], type],
        tensors: dict[str, torch.Tensor],
        device: torch.device,
    ) -> None:
        self._named: dict[str | int, object] = dict(known.items())
        self._filled = set(map(id, known.values()))
        self._find_class = find_class
        self._tensors = tensors
        self._device = device

    def decode(self, saved: list[Any], current: Any) -> Any:
        """Returns the value. Raises `UnsupportedError` if it needs what this process lacks."""
        match saved:
            case ["value", data]:
                return values.decode(data)
            case ["enum", name, member]:
                return getattr(self._find_class(name), "__members__", {})[member]
            case ["simple", name, str() as text] if name in _PARSERS:
                return _PARSERS[name](text)
            case ["simple", name, items]:
                return _new_tuple(name, [self.decode(item, None) for item in items])
            case ["same", name] if name in self._named:
                return self._named[name]
            case ["new", number, *contents]:
                current = None if id(current) in self._filled else current
                value = self._decode_new(number, contents, current)
                self._named[number] = value
                self._filled.add(id(value))
                return value
        raise UnsupportedError("reference to an object that is gone")

    def _decode_new(self, number: int, contents: list[Any], current: Any) -> Any:
        match contents:
            case ["tensor", name, is_on_host]:
                return self._tensor(self._tensors[name], current, is_on_host=is_on_host)
            case ["array", dtype, shape, data]:
                return _assigned(current, self._array(np.dtype(dtype), data).reshape(shape))
            case ["floats", data]:
                return _assigned(current, self._array(np.dtype(float), data).tolist())
            case ["generator", kind, state]:
                generator = current if is_random_generator(current) else new_generator(*kind)
                Frameworks().handle_of(generator).restore(self.decode(state, None))
                return generator
            case ["table", table]:
                return tables.filled(current, self.decode(table, None))
            case ["call", name, arguments] if PYTHONS_TYPES.get(name) in _VALUE_TYPES:
                return _assigned(current, PYTHONS_TYPES[name](*self.decode(arguments, None)))
            case ["object", name, setting, items, attributes]:
                kind = self._find_class(name)
                value = self._container(number, kind, setting, items=items, current=current)
                old = attributes_of(value)
                for key, item in attributes.items():
                    set_attribute(value, key, self.decode(item, old.get(key)))
                return value
        raise UnsupportedError(f"value of the kind {contents[0]}")

    def _container(
        self, number: int, kind: type, setting: Any, *, items: list[Any], current: Any
    ) -> Any:
        """Makes the object and gives it its items, by the methods of its base alone."""
        base: Any = base_of(kind)
        if base is None:
            raise UnsupportedError(kind.__qualname__)
        is_alike = type(current) is kind
        old = list(current) if is_alike and base in (list, deque, tuple) else []
        old += [None] * len(items)
        if base in (tuple, frozenset):
            return base.__new__(kind, map(self.decode, items, old))
        value = current if is_alike else _new_object(kind, base, setting)
        # Before its parts, which may refer to it.
        self._named[number] = value
        self._filled.add(id(value))
        if isinstance(value, dict):
            before = dict(value.items())
            base.clear(value)
            for key_data, item in zip(items[::2], items[1::2], strict=True):
                key = self.decode(key_data, None)
                base.__setitem__(value, key, self.decode(item, before.get(key)))
        elif base in (list, deque, set):
            decoded = list(map(self.decode, items, old))
            base.clear(value)
            (set.update if base is set else base.extend)(value, decoded)
        return value

    def _tensor(self, saved: torch.Tensor, current: Any, *, is_on_host: bool) -> torch.Tensor:
        is_tensor = isinstance(current, torch.Tensor)
        if is_tensor and (current.shape, current.dtype) == (saved.shape, saved.dtype):
            current.detach().copy_(saved)
            return current  # type: ignore[no-any-return]
        return saved.to("cpu" if is_on_host else self._device, copy=True)

    def _array(self, dtype: np.dtype[Any], data: Any) -> np.ndarray[Any, Any]:
        if dtype.hasobject:
            return np.fromiter((self.decode(item, None) for item in data), object, len(data))
        return self._tensors[data].numpy().copy().view(dtype)


@functools.cache
def base_of(kind: type) -> type | None:
    """Returns the one of `_BASES` that holds all but its attributes, or None if it has more."""
    for base in kind.__mro__:
        if base in _BASES:
            return base
        # A class that is written in C.
        if isinstance(vars(base).get("__new__"), BuiltinFunctionType):
            break
    return None


def is_simple(kind: type) -> bool:
    """Returns whether a text or a few items say all of such a value, as of a named tuple."""
    name = _public_name(kind)
    has_fields = hasattr(kind, "_fields") or hasattr(kind, "n_sequence_fields")
    if issubclass(kind, tuple) and (has_fields or kind is torch.Size):
        return find_imported(name) is kind
    return name in _PARSERS


def _public_name(kind: type) -> str:
    # Before release 3, pandas's classes have the names of its private modules.
    module = str(kind.__module__)
    return f"{'pandas' if module.startswith('pandas.') else module}.{kind.__qualname__}"


def attributes_of(value: object) -> dict[str, Any]:
    """Returns those in its `__dict__` and in its slots."""
    kind: type = type(value)
    slots = _slots_of(kind)
    found = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return found | dict(members_of(value))


@functools.cache
def _slots_of(kind: type) -> list[str]:
    members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
    named = itertools.chain.from_iterable(members)
    return [name for name, member in named if isinstance(member, MemberDescriptorType)]


def set_attribute(owner: object, name: str, value: object) -> None:
    """Assigns it without calling a property or `__setattr__`."""
    slot = getattr(type(owner), name, None)
    if isinstance(slot, MemberDescriptorType):
        slot.__set__(owner, value)
    else:
        vars(owner)[name] = value


def find_imported(name: str) -> Any:
    """Returns what has that full name, or None. It imports nothing, and wakes no lazy module."""
    parts = name.split(".")
    for count in range(len(parts) - 1, 0, -1):
        found: object = sys.modules.get(".".join(parts[:count]))
        for part in parts[count:]:
            found = getattr(found, "__dict__", {}).get(part)
        if found is not None:
            return found
    return None


def kind_of_generator(generator: Any) -> list[str]:
    """Returns the arguments for `new_generator`."""
    if isinstance(generator, torch.Generator):
        return ["torch", generator.device.type]
    if isinstance(generator, np.random.Generator):
        return ["numpy", type(generator.bit_generator).__name__]
    return [type(generator).__name__, ""]


def new_generator(library: str, detail: str) -> object:
    """Makes one like a generator that the script has made during the training."""
    if library == "torch":
        return torch.Generator(detail)
    if library == "numpy":
        return np.random.Generator(getattr(np.random, detail)())
    return np.random.RandomState() if library == "RandomState" else random.Random()


def _setting_of(value: object) -> object:
    if isinstance(value, defaultdict):
        return getattr(value.default_factory, "__name__", None)
    return value.maxlen if isinstance(value, deque) else None


def _new_object(kind: type, base: Any, setting: Any) -> Any:
    value = base.__new__(kind)
    if base is deque:
        deque.__init__(value, (), setting)
    elif base is defaultdict:
        value.default_factory = _FACTORIES.get(setting)
    return value


def _new_tuple(name: str, items: list[Any]) -> object:
    kind: Any = find_imported(name)
    if not (isinstance(kind, type) and issubclass(kind, tuple) and is_simple(kind)):
        raise UnsupportedError(name)
    return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)


def _assigned(current: Any, new: Any) -> Any:
    """Returns the new sequence, in the current one if that can take it."""
    if type(current) is not type(new):
        return new
    if isinstance(new, np.ndarray):
        is_alike = (current.shape, current.dtype) == (new.shape, new.dtype)
        if not (is_alike and current.flags.writeable):
            return new
        current[...] = new
    elif isinstance(new, list | bytearray | array.array):
        current[:] = new
    else:
        return new
    return current
