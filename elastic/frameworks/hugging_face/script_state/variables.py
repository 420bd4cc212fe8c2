"""Finds the script's variables outside the trainer's attributes, which may change in training.

They are globals, variables of closures, and plain attributes of classes and of torch's modules.
They are found by following the names in the bytecode of the trainer and of what it holds.
"""

import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator, MutableMapping
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import torch

from elastic.checkpoint.state.values import SCALARS
from elastic.frameworks.hugging_face.script_state import meters, tracing
from elastic.frameworks.hugging_face.script_state.positions import movable_parts
from elastic.runtime.loop.analysis.variable_flow import is_random_generator
from elastic.runtime.script_code import is_script_module

# The attribute of a cell that holds its variable.
_CELL = "cell_contents"
# A longer list holds samples.
_MAX_ITEMS = 16
_MAX_KEYS = 1024
# A value that leads to more dicts and objects is data, such as an index or a cache.
_MAX_CONTAINERS = 256


class ScriptVariables(MutableMapping[str, Any]):
    """Reads and assigns the live variables, by names that are the same in every process."""

    def __init__(
        self, trainer: object, callbacks: Iterable[object] = (), *, with_constants: bool = False
    ) -> None:
        # Whether to include those that the code only reads.
        self._with_constants = with_constants
        # The object and the attribute that hold each variable.
        self._locations: dict[str, tuple[object, str]] = {}
        self._located: set[tuple[int, str]] = set()
        self._visited: set[int] = set()
        # Objects whose attributes count only if the code assigns one of that name.
        self._owners: list[tuple[str, object]] = []
        # The ids of the dataset and the collator, and of those that they wrap.
        self.data_sources: set[int] = set()
        # Where the search for meters begins, and the variables that it has found.
        self._trainer = trainer
        self._callbacks = list(callbacks)
        self._named: dict[str, tuple[object, str]] = {}
        self.meters: dict[str, object] = {}
        # The names of attributes that the visited code assigns, and that it reads or calls.
        self._assigned: set[str] = set()
        self._loaded: set[str] = set()
        self._loaded_by_callbacks: set[str] = set()
        # Of the script's modules, dataset and collator.
        self._methods: list[FunctionType] = []
        self._is_in_callback = False
        self._calls_setattr = False

        self._visit("model", vars(trainer).get("model"))
        self._visit("trainer", type(trainer))
        for name, value in vars(trainer).items():
            if name != "model_wrapped":
                self._visit(f"self.{name}", value)
        for name in ("train_dataset", "data_collator"):
            self._visit_data_source(f"self.{name}", vars(trainer).get(name))
        if vars(trainer).get("compute_loss_func") is not None:
            self._add("compute_loss_func", trainer, "compute_loss_func")
        self._is_in_callback = True
        for callback in self._callbacks:
            self._visit(type(callback).__name__, callback)
        self._is_in_callback = False
        self._add_attributes()

    def find_meters(self) -> None:
        """Makes a variable of each meter that is now in a module or a list, where no walk looks."""
        roots = {"model": vars(self._trainer).get("model")}
        roots |= {f"self.{name}": value for name, value in vars(self._trainer).items()}
        roots |= {f"callback {number}": found for number, found in enumerate(self._callbacks)}
        for name, location in self._named.items():
            with contextlib.suppress(AttributeError, ValueError):
                roots[name] = getattr(*location)
        seen: set[int] = set()
        self.meters = {}
        for name, root in roots.items():
            self.meters.update(_meters_under(name, root, seen))

    def __getitem__(self, name: str) -> Any:
        if name in self.meters:
            return self.meters[name]
        owner, attribute = self._locations[name]
        # Its class's default is no variable until the instance is given a value.
        if id(owner) in self.data_sources and attribute not in vars(owner):
            raise KeyError(name)
        try:
            return getattr(owner, attribute)
        except (AttributeError, ValueError):
            raise KeyError(name) from None

    def __setitem__(self, name: str, value: Any) -> None:
        # A checkpoint may have a variable that the script has lost since.
        if name in self._locations:
            setattr(*self._locations[name], value)

    def __delitem__(self, name: str) -> None:
        delattr(*self._locations[name])

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._locations | self.meters if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _add(self, name: str, owner: object, attribute: str) -> None:
        if (id(owner), attribute) in self._located:
            return
        self._located.add((id(owner), attribute))
        while name in self._locations:
            name += "+"
        self._locations[name] = owner, attribute

    def _visit(self, name: str, value: object) -> None:
        """Follows a value to the script's code that it runs."""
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
                self._owners.append((kind.__qualname__, kind))
                for member in vars(kind).values():
                    self._visit(kind.__qualname__, member)
        elif is_scripts_object(value):
            self._visit(name, type(value))

    def _visit_model(self, name: str, model: torch.nn.Module) -> None:
        self._owners += (
            (path, module)
            for path, module in model.named_modules(prefix=name)
            if not meters.is_torchmetric(module)
        )
        for kind in dict.fromkeys(map(type, model.modules())):
            self._add_methods(kind)

    def _visit_data_source(self, name: str, source: object) -> None:
        """Notes a dataset or a collator and those that it wraps, which a callback may change."""
        is_other = isinstance(source, torch.nn.Module | type) or not hasattr(source, "__dict__")
        if is_other or id(source) in self.data_sources:
            return
        self._owners.append((name, source))
        self.data_sources.add(id(source))
        self._add_methods(type(source))
        for attribute, value in vars(source).items():
            parts = _items_of(value) if isinstance(value, list | tuple) else [("", value)]
            for step, part in parts:
                if callable(part) or hasattr(type(part), "__getitem__"):
                    self._visit_data_source(f"{name}.{attribute}{step}", part)

    def _add_methods(self, kind: type) -> None:
        for base in _scripts_classes(kind):
            for member in vars(base).values():
                method = member.fset if isinstance(member, property) else member
                if type(method) is FunctionType:
                    self._methods.append(method)

    def _visit_function(self, function: FunctionType) -> None:
        """Adds the globals and closure variables that a function of the script's names."""
        # Behind a decorator, such as `torch.no_grad`.
        self._visit(function.__name__, vars(function).get("__wrapped__"))
        module = sys.modules.get(function.__globals__.get("__name__", ""))
        if module is None or not is_script_module(module.__name__):
            return
        instructions = list(_instructions_of(function.__code__))
        attributes = _names_in(instructions, "LOAD_ATTR", "LOAD_METHOD")
        self._loaded.update(attributes)
        if self._is_in_callback:
            self._loaded_by_callbacks.update(attributes)
        if function.__name__ != "__init__":
            self._assigned.update(_names_in(instructions, "STORE_ATTR"))
            self._calls_setattr |= "setattr" in _names_in(instructions, "LOAD_GLOBAL")
        self._owners.append((function.__qualname__, function))
        assigned = _names_in(instructions, "STORE_GLOBAL", "STORE_DEREF")
        for name in _names_in(instructions, "LOAD_GLOBAL", "STORE_GLOBAL"):
            self._visit_global(module, name, is_assigned=name in assigned)
            # As in `settings.weight`, where `settings` is another file of the script.
            imported = vars(module).get(name)
            if isinstance(imported, ModuleType) and is_script_module(imported.__name__):
                for inner in [*attributes, *self._assigned]:
                    if inner in vars(imported):
                        self._visit_global(imported, inner, is_assigned=inner in self._assigned)
        cells: tuple[CellType, ...] = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            full_name = f"{function.__qualname__}.{name}"
            self._visit_variable(full_name, cell, _CELL, is_assigned=name in assigned)

    def _visit_global(self, module: ModuleType, name: str, *, is_assigned: bool) -> None:
        self._visit_variable(_global_name(module, name), module, name, is_assigned=is_assigned)

    def _visit_variable(
        self, name: str, owner: object, attribute: str, *, is_assigned: bool
    ) -> None:
        value = None
        # It may have no value yet.
        with contextlib.suppress(AttributeError, ValueError):
            value = getattr(owner, attribute)
        is_mutable = _may_hold_state(value) or bool(movable_parts(value))
        # A callback may keep an average of the weights in it. A teacher would only cost memory.
        is_kept_model = self._is_in_callback and isinstance(value, torch.nn.Module)
        may_change = is_assigned or is_mutable or is_kept_model or is_followed(value)
        may_change = may_change or is_stateful(value) or is_library_state(value)
        if may_change or self._with_constants:
            self._add(name, owner, attribute)
        self._visit(name, value)
        self._named.setdefault(name, (owner, attribute))

    def _add_attributes(self) -> None:
        """Adds the attributes that may change, once all the code has been seen."""
        for method in self._methods:
            instructions = list(_instructions_of(method.__code__))
            # A property's setter is called by an assignment.
            if method.__name__ in (self._loaded | self._assigned) - {"__init__", "forward"}:
                self._assigned.update(_names_in(instructions, "STORE_ATTR"))
            # What else a forward pass assigns is a cache or a result, and stays each rank's own.
            self._assigned.update(_updated_attributes(instructions))
            module = sys.modules.get(method.__module__)
            for name in _names_in(instructions, "STORE_GLOBAL"):
                self._add(_global_name(module, name), module, name)
        for name, owner in self._owners:
            # A callback may give a dataset or a collator an attribute later.
            later = self._assigned if id(owner) in self.data_sources else set()
            for attribute in sorted(vars(owner).keys() | later):
                if self._may_change(owner, attribute):
                    self._add(f"{name}.{attribute}", owner, attribute)

    def _may_change(self, owner: object, attribute: str) -> bool:
        value = vars(owner).get(attribute)
        if movable_parts(value):
            return True
        is_data = id(owner) in self.data_sources
        if is_random_generator(value) and not is_data:
            return True
        if is_data and attribute in self._loaded_by_callbacks and _may_hold_state(value):
            return True
        is_setting = is_data and isinstance(value, int | float | str)
        if attribute not in self._assigned and not (is_setting and self._calls_setattr):
            return False
        if is_data and (isinstance(value, str | bool) or _may_hold_state(value)):
            return True
        return value is None or tracing.is_number(value) or tracing.is_array(value)


def _meters_under(name: str, value: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.nn.Module):
        yield from meters.meters_in(name, value)
    elif isinstance(value, list | tuple | dict):
        for step, item in _items_of(value):
            if not isinstance(value, dict) and (is_followed(item) or is_library_state(item)):
                yield name + step, item
            yield from _meters_under(name + step, item, seen)
    elif is_followed(value):
        for attribute, inner in vars(value).items():
            yield from _meters_under(f"{name}.{attribute}", inner, seen)


def _items_of(container: Any) -> list[tuple[str, Any]]:
    """Returns a small dict's or list's items, each after a subscript such as `[0]`."""
    is_dict = isinstance(container, dict)
    if len(container) > (_MAX_KEYS if is_dict else _MAX_ITEMS):
        return []
    items = container.items() if is_dict else enumerate(container)
    return [(f"[{key!r}]", item) for key, item in items if isinstance(key, str | int)]


def _instructions_of(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions_of(constant)


def _names_in(instructions: list[dis.Instruction], *operations: str) -> list[str]:
    return list(
        dict.fromkeys(
            instruction.argval for instruction in instructions if instruction.opname in operations
        )
    )


def _updated_attributes(instructions: list[dis.Instruction]) -> Iterator[str]:
    """Yields the attributes that one statement reads and assigns, as `self.calls += 1` does."""
    loaded = set()
    for instruction in instructions:
        if instruction.opname == "STORE_ATTR" and instruction.argval in loaded:
            yield instruction.argval
        if instruction.opname == "LOAD_ATTR":
            loaded.add(instruction.argval)
        elif instruction.opname.startswith(("STORE_", "POP_")):
            loaded.clear()


def _global_name(module: Any, name: str) -> str:
    return name if module.__name__ == "__main__" else f"{module.__name__}.{name}"


def _scripts_classes(kind: type) -> list[type]:
    return [base for base in kind.__mro__ if is_script_module(base.__module__)]


def is_scripts_object(value: object) -> bool:
    """Returns whether it is the script's own kind of object, such as a meter, not a library's."""
    if isinstance(value, torch.nn.Module | type) or hasattr(type(value), "__getitem__"):
        return False
    if type(value) is SimpleNamespace:
        return True
    return is_script_module(type(value).__module__) and hasattr(value, "__dict__")


def is_followed(value: object) -> bool:
    """Returns whether its attributes are replayed and saved, as the trainer's are."""
    return is_scripts_object(value) or meters.is_meter(value)


def is_stateful(value: object) -> bool:
    """Returns whether it is a library's object that saves itself, as an optimizer does."""
    kind = type(value)
    has_methods = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict")
    # A loader or a stream is a matter of its position.
    is_other = isinstance(value, torch.nn.Module) or hasattr(kind, "__iter__")
    return has_methods and not is_other and not kind.__module__.startswith("elastic.")


def is_library_state(value: object) -> bool:
    """Returns whether it is a library's object that only its attributes can bring back."""
    return meters.is_plain_object(value) and not (is_followed(value) or is_stateful(value))


def _may_hold_state(value: object) -> bool:
    return not (isinstance(value, SCALARS) or meters.is_tool(value))


def is_data(value: object, seen: set[int]) -> bool:
    """Returns whether it holds too many dicts and objects to follow, apart from those seen."""
    found = [value]
    known = {id(value)}
    for container in found:
        for inner in itertools.islice(entries_of(container).values(), _MAX_KEYS):
            is_new = id(inner) not in known and id(inner) not in seen
            if is_new and (isinstance(inner, dict) or is_followed(inner)):
                known.add(id(inner))
                found.append(inner)
        if len(found) > _MAX_CONTAINERS:
            return True
    return False


def entries_of(container: object) -> MutableMapping[Any, Any]:
    """Returns a mapping itself, and the attributes of any other object."""
    return container if isinstance(container, dict | ScriptVariables) else vars(container)
