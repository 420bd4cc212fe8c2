"""Records the Python state that running a module may change, to compare it or to put it back.

That is the attributes of modules, and whatever the script's own code can reach from them:
containers, its objects and classes, and the variables that its hooks and methods name.
"""

import dis
import functools
import inspect
import random
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from elastic.collectives.group import Tensor
from elastic.runtime.parallel.framework import Framework, tensors_in
from elastic.runtime.script_code import is_script_module

# How many references away from a module a counter may be.
_MAX_DEPTH = 8
# A longer container is data. Its length is kept, but its items are not looked into.
_MAX_ITEMS = 1000
# One of this length is a dataset, which would take too long even to list.
_DATASET_ITEMS = 100_000
SMALL_TENSOR = 1 << 16
_ATOMS = (str, bytes, int, float, type(None), types.ModuleType)
# Plain records, and the caches that transformers' layers add to.
_ENTERED_LIBRARIES = ("types", "argparse", "transformers.cache_utils")
# Other classes may raise when they are read, as lazy parameters and our stubs do.
_READABLE_TENSORS = ("Tensor", "DTensor", "Parameter", "EagerParamBase")
_BUILDERS = ("__init__", "__setstate__", "reset_parameters")

Entries = dict[Any, Any]


class Location(NamedTuple):
    """Where a tensor has been stored."""

    path: str
    # Its index in a list, or its integer key in a dict. Such items share a path, since there may
    # be more of them the next time.
    number: int | None = None


@dataclass(frozen=True)
class _Namespace:
    """A container, or the variables of an object, a class or a function."""

    path: str
    read: Callable[[], Entries]
    write: Callable[[Entries], None]
    before: Entries


class ObjectState:
    """A shallow copy of every namespace that the roots reach."""

    def __init__(
        self, framework: Framework, roots: Mapping[str, object], *, keeps_values: bool = True
    ) -> None:
        """`keeps_values` is whether `restore` is to refill generators and small tensors too."""
        self._framework = framework
        self._keeps_values = keeps_values
        self._namespaces: list[_Namespace] = []
        self._restorers: list[Callable[[], None]] = []
        self._generator_restorers: list[Callable[[], None]] = []
        # The objects are kept too, so that their ids stay theirs.
        seen: dict[int, object] = {}
        queue = deque((path, root, 0) for path, root in roots.items())
        while queue:
            path, value, depth = queue.popleft()
            if isinstance(value, framework.module_type):
                depth = 0
            if isinstance(value, _ATOMS) or id(value) in seen or depth > _MAX_DEPTH:
                continue
            seen[id(value)] = value
            queue.extend((*child, depth + 1) for child in self._visit(path, value))

    def restore(self) -> None:
        """Puts everything back as it was recorded."""
        for namespace in self._namespaces:
            if not _is_same(namespace.read(), namespace.before):
                namespace.write(namespace.before)
        for restore in self._restorers:
            restore()
        self.rewind_generators()

    def rewind_generators(self) -> None:
        """Puts back only the random generators."""
        for restore in self._generator_restorers:
            restore()

    def numbers_and_tensors(self) -> Iterator[tuple[tuple[int, str], Any]]:
        """Yields the variables that now hold one, or None, each under a key that has its path."""
        for number, namespace in enumerate(self._namespaces):
            entries = namespace.read() if len(namespace.before) <= _MAX_ITEMS else {}
            for key, value in entries.items():
                is_tensor = isinstance(value, self._framework.tensor_type)
                is_readable = is_tensor and type(value).__name__ in _READABLE_TENSORS
                if is_readable or value is None or isinstance(value, int | float):
                    yield (number, f"{namespace.path}.{key}"), value

    def assign(self, key: tuple[int, str], value: object) -> None:
        """Sets a variable that `numbers_and_tensors` has yielded under that key."""
        number, path = key
        namespace = self._namespaces[number]
        entries = namespace.read()
        names = [name for name in entries if f"{namespace.path}.{name}" == path]
        namespace.write(entries | dict.fromkeys(names, value))

    def grown(self) -> list[str]:
        """Returns the paths of the containers and objects that have more entries than they had."""
        return [
            namespace.path
            for namespace in self._namespaces
            if len(namespace.read()) > len(namespace.before)
        ]

    def replace_new_tensors(self, change: Callable[[Location, Tensor], Tensor]) -> None:
        """Replaces each tensor stored since the recording with `change(location, tensor)`."""
        for namespace in self._namespaces:
            entries = namespace.read()
            replaced = {}
            for key, value in entries.items():
                if value is namespace.before.get(key) or isinstance(value, _ATOMS):
                    continue
                if isinstance(key, int):
                    location = Location(namespace.path, key)
                else:
                    location = Location(f"{namespace.path}.{key}")
                tensors = tensors_in(self._framework, value)
                changed = {id(tensor): change(location, tensor) for tensor in tensors}
                if any(changed[id(tensor)] is not tensor for tensor in tensors):
                    replaced[key] = self._framework.map_tensors(partial(_by_id, changed), value)
            if replaced:
                namespace.write(entries | replaced)

    def _visit(self, path: str, value: Any) -> Iterator[tuple[str, object]]:
        """Remembers its state, and yields what it refers to."""
        if isinstance(value, dict | list | set | deque) and len(value) > _DATASET_ITEMS:
            return
        if isinstance(value, dict):
            yield from self._record(path, partial(dict, value), partial(_fill_dict, value))
        elif isinstance(value, list | set | deque):
            yield from self._record(path, lambda: dict(enumerate(value)), partial(_fill, value))
        elif isinstance(value, tuple):
            yield from ((f"{path}.{index}", item) for index, item in enumerate(value[:_MAX_ITEMS]))
        elif isinstance(value, partial):
            yield from ((path, inner) for inner in (value.func, value.args, value.keywords))
        elif isinstance(value, types.MethodType):
            yield from ((path, inner) for inner in (value.__func__, value.__self__))
        elif isinstance(value, types.FunctionType):
            yield from self._visit_function(path, value)
        elif isinstance(value, type):
            if is_script_module(value.__module__):
                read = partial(_class_attributes, value)
                yield from self._record(value.__name__, read, partial(_set_attributes, value))
                yield from ((path, base) for base in value.__bases__)
        elif restore := self._restorer_of(value):
            is_array = isinstance(value, np.ndarray | self._framework.tensor_type)
            restorers = self._restorers if is_array else self._generator_restorers
            restorers.append(restore)
        elif self._may_enter(value):
            yield from ((path, inner) for inner in (vars(value), type(value)))

    def _restorer_of(self, value: object) -> Callable[[], None] | None:
        if not self._keeps_values:
            return None
        return self._framework.restorer(value) or _restorer(value)

    def _visit_function(
        self, path: str, function: types.FunctionType
    ) -> Iterator[tuple[str, object]]:
        if not is_script_module(function.__module__):
            # Such as a decorator's.
            yield path, getattr(function, "__wrapped__", None)
            return
        name = function.__name__
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        yield from self._record(name, partial(_read_cells, cells), partial(_write_cells, cells))
        scope = function.__globals__
        names = sorted(_names_in(function.__code__) & scope.keys())
        yield from self._record(name, lambda: {key: scope.get(key) for key in names}, scope.update)
        yield from ((name, inner) for inner in (function.__defaults__, vars(function)))

    def _record(
        self, path: str, read: Callable[[], Entries], write: Callable[[Entries], None]
    ) -> Iterator[tuple[str, object]]:
        """Records a namespace, and yields its values."""
        before = read()
        self._namespaces.append(_Namespace(path, read, write, before))
        if len(before) <= _MAX_ITEMS:
            for key, value in before.items():
                if not isinstance(value, _ATOMS):
                    # So that a module's path is its name, whichever table holds it.
                    is_table = isinstance(key, str) and key[:1] == "_" and isinstance(value, dict)
                    yield path if is_table else f"{path}.{key}", value

    def _may_enter(self, value: object) -> bool:
        """Whether to look inside. A library's objects may belong to threads and files."""
        if isinstance(value, self._framework.tensor_type) or not hasattr(type(value), "__dict__"):
            return False
        module = type(value).__module__
        is_wanted = isinstance(value, self._framework.module_type) or module in _ENTERED_LIBRARIES
        return (is_wanted or is_script_module(module)) and hasattr(value, "__dict__")


@functools.cache
def may_store(kind: type) -> bool:
    """Whether the script has given the class a method that sets attributes or fills lists."""
    methods = [
        inspect.unwrap(method)
        for base in kind.__mro__
        if is_script_module(base.__module__)
        for name, method in vars(base).items()
        if isinstance(method, types.FunctionType) and name not in _BUILDERS
    ]
    return any(
        instruction.opname in ("STORE_ATTR", "STORE_GLOBAL") or instruction.argval == "append"
        for method in methods
        for instruction in dis.get_instructions(method)
    )


def _restorer(value: Any) -> Callable[[], None] | None:
    if isinstance(value, np.ndarray) and value.size <= SMALL_TENSOR and value.flags.writeable:
        return partial(np.copyto, value, value.copy())
    if isinstance(value, np.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return partial(value.set_state, value.get_state())
    if type(value) is random.Random:
        return partial(value.setstate, value.getstate())
    return None


def _is_same(one: Entries, other: Entries) -> bool:
    if len(one) != len(other):
        return False
    return all(key in other and other[key] is value for key, value in one.items())


def _by_id(changed: dict[int, Tensor], tensor: Tensor) -> Tensor:
    return changed[id(tensor)]


def _fill_dict(target: Entries, entries: Entries) -> None:
    target.clear()
    for key, value in entries.items():
        target[key] = value


def _fill(target: list[Any] | set[Any] | deque[Any], entries: Entries) -> None:
    target.clear()
    if isinstance(target, set):
        target.update(entries.values())
    else:
        target.extend(entries.values())


def _class_attributes(kind: type) -> Entries:
    return {key: value for key, value in vars(kind).items() if key[:2] != "__" or key == "__call__"}


def _set_attributes(kind: type, entries: Entries) -> None:
    for key, value in entries.items():
        if vars(kind).get(key) is not value:
            setattr(kind, key, value)


def _read_cells(cells: dict[str, types.CellType]) -> Entries:
    # An empty cell equals only another empty one.
    empty = types.CellType()
    return {name: cell.cell_contents for name, cell in cells.items() if cell != empty}


def _write_cells(cells: dict[str, types.CellType], entries: Entries) -> None:
    for name, value in entries.items():
        cells[name].cell_contents = value


def _names_in(code: types.CodeType) -> set[str]:
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return set(code.co_names).union(*map(_names_in, inner))
