"""Traces how a micro-batch computes new values from the trainer's attributes.

A rank starts a micro-batch without the results of the other ranks' earlier ones. So the numbers and
small tensors that it reads are traced, and `0.9 * self.mean + 0.1 * loss` leaves a formula, which
every rank evaluates later with the value that one process would have had. Any other use of a traced
value is recorded as a read, which is right only if no other rank has changed that value.
"""

import builtins
import functools
import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

# An attribute's name, and the keys that lead from it to a value.
Path = tuple[Hashable, ...]

# Starts a path that leads to one of the script's variables, and not to an attribute.
VARIABLES = "<variables>"

# What is larger is taken for data or a cache, which stays each rank's own.
_MAX_ELEMENTS = 1 << 16
_NUMBER_TYPES = (int, float, np.int64, np.float32, np.float64)
_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_READING_OPERATORS = ("lt", "le", "gt", "ge", "eq", "ne", "bool", "int", "float", "round", "format")
_TENSOR_ARITHMETIC = frozenset(
    (
        *(*_BINARY_OPERATORS, "div", "neg", "abs", "lerp", "max", "min", "maximum", "minimum"),
        *("radd", "rsub", "rmul", "rdiv", "rtruediv", "iadd", "isub", "imul", "idiv", "itruediv"),
        *("getitem", "setitem", "index_add", "scatter_add", "copy", "fill", "zero"),
        *("clone", "detach", "to", "cpu", "float", "double", "item", "sum", "mean"),
    )
)
# `__get__` is any property, such as `shape` or `device`.
_TENSOR_METADATA = ("__get__", "__len__", "size", "dim", "numel")
_NAMESPACES = {"operator": operator, "builtins": builtins, "torch": torch, "Tensor": torch.Tensor}


@dataclass(eq=False)
class Start:
    """An attribute's value when the micro-batch began."""

    path: Path


@dataclass(frozen=True, eq=False)
class Operation:
    """One call in a formula."""

    # A key of `_NAMESPACES` and a name in it, since not every function can be pickled.
    namespace: str
    name: str
    # Formulas and plain values.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def is_in_place(self) -> bool:
        is_method = self.name.endswith("_") and not self.name.endswith("__")
        return is_method or self.name == "__setitem__" or self.name.startswith("__i")

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Returns its result for these arguments. One that works in place gets a copy."""
        function = getattr(_NAMESPACES[self.namespace], self.name)
        if not self.is_in_place:
            return function(*args, **kwargs)
        result = args[0].clone()
        function(result, *args[1:], **kwargs)
        return result


Formula = Start | Operation


class Tape:
    """The traced values of one micro-batch."""

    def __init__(self) -> None:
        self.is_open = True
        # Attributes whose value has been used for something other than a formula.
        self.reads: set[Path] = set()
        self._read: list[Any] = []
        # Results that nothing has used yet, by their formulas.
        self._unused: set[Formula] = set()

    def trace(self, value: Any, formula: Formula) -> Any:
        """Returns a traced stand-in, or the value itself if it can have none."""
        kind: type = type(value)
        traced: Any
        if kind in _NUMBER_TYPES:
            traced = _traced_type(kind)(value)
        elif isinstance(value, torch.Tensor) and is_array(value):
            traced = value.as_subclass(_TracedTensor)
        else:
            return value
        traced.plain = value
        traced.formula = formula
        traced.tape = self
        return traced

    def fetch(self, traced: "Traced") -> Any:
        """Returns a copy of a number, which counts as read unless it ends up in a formula."""
        if isinstance(traced, torch.Tensor):
            return traced
        return self.result_of(traced.plain, Operation("operator", "pos", (self.use(traced),), {}))

    def use(self, value: Any) -> Any:
        """Returns the value with a formula for each traced part, and a copy of each array."""

        def use_leaf(leaf: Any) -> Any:
            if isinstance(leaf, Traced) and leaf.tape is self:
                self._unused.discard(leaf.formula)
                return leaf.formula
            return copy_of(untraced(leaf))

        return map_leaves(value, use_leaf)

    def read(self, value: object) -> None:
        """Records that the traced parts of the value were used outside any formula."""
        self._read += [self.use(leaf) for leaf in leaves_of(value) if isinstance(leaf, Traced)]

    def expect_use(self, formula: Formula) -> None:
        """Counts the formula as read, unless something uses it before `close`."""
        self._unused.add(formula)

    def result_of(self, value: Any, formula: Formula) -> Any:
        """Traces a value that has just been computed by that formula."""
        self.expect_use(formula)
        return self.trace(value, formula)

    def close(self) -> None:
        """Counts each unused result as read: it went where no trace follows, as into `exp`."""
        self.reads |= paths_in([*self._read, *self._unused])
        self._read.clear()
        self._unused.clear()
        self.is_open = False


class Traced:
    """Marks a number or a tensor that stands in for `plain`, and records its uses on `tape`."""

    plain: Any
    formula: Formula
    tape: Tape


class _TracedTensor(torch.Tensor, Traced):
    """A tensor that sends each torch function through `_call_torch`."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        return _call_torch(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain.__reduce_ex__(protocol)


def _call_torch(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Calls a torch function on traced values, and records a formula or else a read."""
    name = getattr(function, "__name__", "")
    if name in _TENSOR_METADATA:
        result = function(*untraced(args), **untraced(kwargs))
        # Such as `data`, through which the tensor may be changed in any way.
        if isinstance(result, torch.Tensor):
            _read(args)
        return result
    # A formula cannot hold a device, which is each rank's own.
    is_move = name == "to" and not kwargs and [*map(type, args[1:])] == [torch.device]
    if is_move and args[0].device == args[1]:
        return args[0]
    if name.strip("_") in _TENSOR_ARITHMETIC and "out" not in kwargs:
        for namespace in ("Tensor", "torch"):
            if getattr(_NAMESPACES[namespace], name, None) is function:
                return _calculate(namespace, name, *args, **kwargs)
    _read((args, kwargs))
    return function(*untraced(args), **untraced(kwargs))


def _calculate(namespace: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the function on the plain values, and traces its result."""
    function = getattr(_NAMESPACES[namespace], name)
    plain_args = untraced(args)
    plain_kwargs = untraced(kwargs)
    tape = _open_tape_of((args, kwargs))
    if tape is None or not all(map(_is_operand, leaves_of((plain_args, plain_kwargs)))):
        _read((args, kwargs))
        return function(*plain_args, **plain_kwargs)
    operation = Operation(namespace, name, tape.use(args), tape.use(kwargs))
    result = function(*plain_args, **plain_kwargs)
    if operation.is_in_place and isinstance(args[0], Traced):
        args[0].formula = operation
        tape.expect_use(operation)
        return None if result is None else args[0]
    # As from a `to` that has nothing to do. What is then done in place is done to the attribute.
    if isinstance(args[0], _TracedTensor) and result is args[0].plain:
        tape.expect_use(args[0].formula)
        return args[0]
    return tape.result_of(result, operation)


def _is_operand(value: object) -> bool:
    if isinstance(value, torch.Tensor) and not torch.is_grad_enabled():
        value = value.detach()
    return is_plain(value) or isinstance(value, torch.dtype)


def _read(value: object) -> None:
    tape = _open_tape_of(value)
    if tape:
        tape.read(value)


def _open_tape_of(value: object) -> Tape | None:
    tapes = (leaf.tape for leaf in leaves_of(value) if isinstance(leaf, Traced))
    return next((tape for tape in tapes if tape.is_open), None)


@functools.cache
def _traced_type(kind: type) -> type:
    """Returns a subclass of a number's type whose operators record formulas and reads."""

    def calculating(name: str) -> Callable[..., Any]:
        return lambda *operands: _calculate("operator", name, *operands)

    def reflected(name: str) -> Callable[..., Any]:
        return lambda self, other: _calculate("operator", name, other, self)

    def reading(name: str) -> Callable[..., Any]:
        def method(self: Traced, *args: Any) -> Any:
            _read((self, args))
            return getattr(self.plain, f"__{name}__")(*untraced(args))

        return method

    # NumPy crashes unless its type is the first base, so the methods are put in the class itself.
    methods: dict[str, Any] = {
        **{f"__{name}__": calculating(name) for name in (*_BINARY_OPERATORS, "neg", "abs")},
        **{f"__r{name}__": reflected(name) for name in _BINARY_OPERATORS},
        **{f"__{name}__": reading(name) for name in _READING_OPERATORS},
        "__hash__": kind.__hash__,
        "__reduce_ex__": lambda self, _: (kind, (self.plain,)),
        "__copy__": lambda self: self,
        "__deepcopy__": lambda self, _: self,
        "__torch_function__": classmethod(
            lambda _, func, types, args=(), kwargs=None: _call_torch(func, args, kwargs or {})
        ),
    }
    return type(f"Traced{kind.__name__}", (kind, Traced), methods)


def traced_builtin(name: str) -> Callable[..., Any]:
    """Returns a `max` or `min` that gives a formula. The real one would only be seen to compare."""

    def call(*args: Any, **kwargs: Any) -> Any:
        if len(args) > 1 and not kwargs:
            return _calculate("builtins", name, *args)
        return getattr(builtins, name)(*args, **kwargs)

    return call


def evaluate(value: Any, start_of: Callable[[Path], Any], convert: Callable[[Any], Any]) -> Any:
    """Returns the value with its formulas worked out. Plain parts pass through `convert`."""

    @functools.cache
    def evaluate_formula(formula: Formula) -> Any:
        if isinstance(formula, Start):
            return copy_of(start_of(formula.path))
        return formula.call(*map_leaves((formula.args, formula.kwargs), evaluate_leaf))

    def evaluate_leaf(leaf: Any) -> Any:
        return evaluate_formula(leaf) if isinstance(leaf, Formula) else convert(leaf)

    return map_leaves(value, evaluate_leaf)


def is_fetch(formula: Formula) -> bool:
    """Returns whether it is an attribute's value as it was read, with nothing done since."""
    return isinstance(formula, Operation) and formula.name == "pos"


def is_sum(value: object, path: Path) -> bool:
    """Returns whether it is that attribute plus a term that does not depend on it."""
    if not isinstance(value, Operation):
        return isinstance(value, Start)
    dependent = [term for term in value.args if path in paths_in(term)]
    is_addition = value.name.strip("_") in ("pos", "add", "radd", "iadd")
    return is_addition and len(dependent) == 1 and is_sum(dependent[0], path)


def paths_in(value: object) -> set[Path]:
    """Returns the attributes on which the value's formulas depend."""
    paths = set()
    visited = set()
    pending = leaves_of(value)
    while pending:
        leaf = pending.pop()
        if isinstance(leaf, Start):
            paths.add(leaf.path)
        elif isinstance(leaf, Operation) and leaf not in visited:
            visited.add(leaf)
            pending += leaves_of((leaf.args, leaf.kwargs))
    return paths


def untraced(value: Any) -> Any:
    """Returns the value with a plain one in place of each traced part."""
    return map_leaves(value, lambda leaf: leaf.plain if isinstance(leaf, Traced) else leaf)


def is_number(value: object) -> bool:
    """Returns whether it is a number of Python's or NumPy's, and no flag."""
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


def is_array(value: object) -> bool:
    """Returns whether it is a small tensor or array, and needs no gradient."""
    if isinstance(value, _TracedTensor):
        return is_array(value.plain)
    if type(value) is torch.Tensor:
        is_dense = value.layout == torch.strided and not value.is_meta
        return is_dense and not value.requires_grad and value.numel() <= _MAX_ELEMENTS
    return isinstance(value, np.ndarray) and value.dtype != object and value.size <= _MAX_ELEMENTS


def is_plain(value: object) -> bool:
    """Returns whether it holds only numbers, text and small arrays."""
    return all(
        isinstance(leaf, int | float | str | np.generic | None) or is_array(leaf)
        for leaf in leaves_of(value)
    )


def copy_of(value: Any) -> Any:
    """Copies a tensor or an array, which may be changed in place, and returns all else as it is."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    return value.copy() if isinstance(value, np.ndarray) else value


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    """Returns the lists, tuples and dicts with `function` applied to their leaves."""
    if type(value) in (list, tuple):
        return type(value)(map_leaves(item, function) for item in value)
    if isinstance(value, slice):
        return slice(*map_leaves((value.start, value.stop, value.step), function))
    if isinstance(value, dict):
        return {key: map_leaves(item, function) for key, item in value.items()}
    return function(value)


def leaves_of(value: object) -> list[Any]:
    """Returns what is inside the lists, tuples and dicts."""
    leaves: list[Any] = []
    map_leaves(value, leaves.append)
    return leaves
