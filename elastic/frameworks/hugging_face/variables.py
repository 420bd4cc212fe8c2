"""The script's variables outside the trainer's attributes, which its code may change in training.

They are globals, variables of closures, and plain attributes of classes and of torch's modules.
They are found by following the names in the code of the trainer and of what it holds.
"""

import contextlib
import dis
import functools
import itertools
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from elastic.frameworks.hugging_face import tracing

_STANDARD_LIBRARY = os.path.dirname(os.__file__)
# The attribute of a cell that holds its variable.
_CELL = "cell_contents"


class ScriptVariables(MutableMapping[str, Any]):
    """Reads and assigns the live variables, by names that are the same in every process."""

    def __init__(
        self, trainer: Any, callbacks: Iterable[object] = (), *, with_constants: bool = False
    ) -> None:
        # Whether to include those that the code only reads.
        self._with_constants = with_constants
        self._places: dict[str, tuple[object, str]] = {}
        self._placed: set[tuple[int, str]] = set()
        self._visited: set[int] = set()
        # Objects whose attributes count only if the code assigns one of that name.
        self._holders: list[tuple[str, object]] = []
        self._data_sources: set[int] = set()
        self._assigned: set[str] = set()
        self._named: set[str] = set()
        self._methods: list[FunctionType] = []
        self._is_in_callback = False

        self._visit("model", vars(trainer).get("model"))
        self._visit("trainer", type(trainer))
        for name, value in vars(trainer).items():
            if name != "model_wrapped":
                self._visit(f"self.{name}", value)
        # A callback may set their attributes, as for a curriculum.
        for name in ("train_dataset", "data_collator"):
            if hasattr(source := vars(trainer).get(name), "__dict__"):
                self._holders.append((f"self.{name}", source))
                self._data_sources.add(id(source))
                self._add_methods(type(source))
        if is_scripts_object(vars(trainer).get("compute_loss_func")):
            self._add("compute_loss_func", trainer, "compute_loss_func")
        self._is_in_callback = True
        for callback in callbacks:
            self._visit(type(callback).__name__, callback)
        self._is_in_callback = False
        self._add_attributes()

    def __getitem__(self, name: str) -> Any:
        try:
            return getattr(*self._places[name])
        except (AttributeError, ValueError):
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        # A checkpoint may have a variable that the script has lost since.
        if name in self._places:
            setattr(*self._places[name], value)

    def __delitem__(self, name: str) -> None:
        delattr(*self._places[name])

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._places if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _add(self, name: str, holder: object, attribute: str) -> None:
        if (id(holder), attribute) in self._placed:
            return
        self._placed.add((id(holder), attribute))
        while name in self._places:
            name += "+"
        self._places[name] = holder, attribute

    def _visit(self, name: str, value: object) -> None:
        if id(value) in self._visited:
            return
        self._visited.add(id(value))
        if isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, functools.partial):
            self._visit(name, value.func)
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._visit(name, value.__func__)
        elif isinstance(value, torch.nn.Module):
            self._visit_model(name, value)
        elif isinstance(value, type):
            for kind in _scripts_classes(value):
                self._holders.append((kind.__qualname__, kind))
                for member in vars(kind).values():
                    self._visit(kind.__qualname__, member)
        elif is_scripts_object(value):
            self._visit(name, type(value))

    def _visit_model(self, name: str, model: torch.nn.Module) -> None:
        self._holders += model.named_modules(prefix=name)
        for kind in dict.fromkeys(map(type, model.modules())):
            self._add_methods(kind)

    def _add_methods(self, kind: type) -> None:
        members = (member for base in _scripts_classes(kind) for member in vars(base).values())
        self._methods += [member for member in members if type(member) is FunctionType]

    def _visit_function(self, function: FunctionType) -> None:
        # Behind a decorator, such as `torch.no_grad`.
        self._visit(function.__name__, vars(function).get("__wrapped__"))
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        if not _is_scripts_module(module):
            return
        instructions = list(_instructions_of(function.__code__))
        attributes = _names_in(instructions, "LOAD_ATTR", "LOAD_METHOD")
        self._named.update(attributes)
        if function.__name__ != "__init__":
            self._assigned.update(_names_in(instructions, "STORE_ATTR"))
        self._holders.append((function.__qualname__, function))
        assigned = _names_in(instructions, "STORE_GLOBAL", "STORE_DEREF")
        for name in _names_in(instructions, "LOAD_GLOBAL", "STORE_GLOBAL"):
            self._visit_variable(_global_name(module, name), module, name, name in assigned)
            if _is_scripts_module(other := vars(module).get(name)):
                for inner in filter(vars(other).__contains__, [*attributes, *self._assigned]):
                    is_assigned = inner in self._assigned
                    self._visit_variable(_global_name(other, inner), other, inner, is_assigned)
        cells: tuple[CellType, ...] = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            self._visit_variable(f"{function.__qualname__}.{name}", cell, _CELL, name in assigned)

    def _visit_variable(self, name: str, holder: object, attribute: str, is_assigned: bool) -> None:
        value = None
        with contextlib.suppress(AttributeError, ValueError):
            value = getattr(holder, attribute)
        is_mutable = isinstance(value, dict | list | deque | itertools.count) or tracing.is_array(
            value
        )
        # A callback may keep an average of the weights in it. A teacher would only cost memory.
        is_kept_model = self._is_in_callback and isinstance(value, torch.nn.Module)
        may_change = is_assigned or is_mutable or is_kept_model or is_scripts_object(value)
        if may_change or self._with_constants:
            self._add(name, holder, attribute)
        self._visit(name, value)

    def _add_attributes(self) -> None:
        for method in self._methods:
            instructions = list(_instructions_of(method.__code__))
            if method.__name__ in self._named - {"__init__", "forward"}:
                self._assigned.update(_names_in(instructions, "STORE_ATTR"))
            # What else a forward pass assigns is a cache or a result, and stays each rank's own.
            self._assigned.update(_updated_attributes(instructions))
            module = sys.modules.get(method.__module__)
            for name in _names_in(instructions, "STORE_GLOBAL"):
                self._add(_global_name(module, name), module, name)
        for name, holder in self._holders:
            for attribute, value in vars(holder).items():
                if isinstance(value, itertools.count):
                    self._add(f"{name}.{attribute}", holder, attribute)
            for attribute in sorted(self._assigned.intersection(vars(holder))):
                value = vars(holder)[attribute]
                is_numeric = value is None or tracing.is_number(value) or tracing.is_array(value)
                is_setting = id(holder) in self._data_sources and isinstance(
                    value, str | bool | list
                )
                if is_numeric or is_setting:
                    self._add(f"{name}.{attribute}", holder, attribute)


def _instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions_of(constant)


def _names_in(instructions: list[dis.Instruction], *operations: str) -> list[str]:
    return list(dict.fromkeys(step.argval for step in instructions if step.opname in operations))


def _updated_attributes(instructions: list[dis.Instruction]) -> Iterator[str]:
    """Yields those that one statement both reads and assigns, as `self.calls += 1` does."""
    loaded = set()
    for step in instructions:
        if step.opname == "STORE_ATTR" and step.argval in loaded:
            yield step.argval
        if step.opname == "LOAD_ATTR":
            loaded.add(step.argval)
        elif step.opname.startswith(("STORE_", "POP_")):
            loaded.clear()


def _global_name(module: Any, name: str) -> str:
    return name if module.__name__ == "__main__" else f"{module.__name__}.{name}"


def _scripts_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if _is_scripts_module(sys.modules.get(base.__module__))]


def _is_scripts_module(module: object) -> bool:
    if not isinstance(module, ModuleType) or module.__name__.partition(".")[0] == "elastic":
        return False
    file = vars(module).get("__file__")
    return not (file is None or "-packages/" in file or file.startswith(_STANDARD_LIBRARY))


def is_scripts_object(value: object) -> bool:
    """Whether it is of a class of the script's own, such as a meter, and not of a library's."""
    if isinstance(value, torch.nn.Module | type) or hasattr(type(value), "__getitem__"):
        return False
    if type(value) is SimpleNamespace:
        return True
    is_scripts = _is_scripts_module(sys.modules.get(type(value).__module__))
    return is_scripts and hasattr(value, "__dict__")


def entries_of(container: object) -> MutableMapping[Any, Any]:
    """Returns a mapping itself, and the attributes of any other object."""
    return container if isinstance(container, dict | ScriptVariables) else vars(container)
