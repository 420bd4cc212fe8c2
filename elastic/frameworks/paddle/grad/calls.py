"""Hands Paddle's calls on a gradient to an object of ours, as `__torch_function__` does in torch.

Paddle has no such protocol. So `Intercepted` has every method of a tensor, and Paddle's functions
of the same names are wrapped.
"""

import functools
import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Real
from typing import Any

import paddle
from paddle import Tensor

from elastic.runtime.wrapping import wrap_in_place

_OPERATORS = (
    *("add", "radd", "sub", "rsub", "mul", "rmul", "truediv", "rtruediv", "pow", "matmul"),
    *("neg", "abs", "invert", "gt", "ge", "lt", "le", "bool", "float", "getitem", "setitem"),
    *("array", "deepcopy", "reduce_ex", "repr", "str", "format", "int"),
)
# Beside those that have the name of a method.
_FUNCTIONS = ("vector_norm", "matrix_norm", "stack", "concat", "add_n", "zeros_like")
_NOT_OPERATIONS = {"create_parameter", "get_device", "is_tensor"}
# Other names of the same operation.
_SYNONYMS = {
    **dict.fromkeys(("mul", "rmul"), "multiply"),
    **dict.fromkeys(("div", "truediv"), "divide"),
    "radd": "add",
    "clamp": "clip",
    "cast": "astype",
    "amax": "max",
    "amin": "min",
    "vector_norm": "norm",
}


class Intercepted:
    """Receives each Paddle call of which it is an argument, after `intercept_calls`."""

    # Of several in one call, that with the highest receives it.
    priority = 0
    # The ordinary tensor that it stands for, if there is one.
    plain: Any

    def dispatch(self, call: "Call") -> Any:
        """Returns the call's result."""
        raise NotImplementedError


@dataclass(frozen=True)
class Call:
    """One call of a Paddle function, method or operator."""

    # One name for all three. It ends in an underscore for an operation in place.
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def subject(self) -> Any:
        """Its first argument."""
        return self.argument(0, "x", "input", "inputs")

    @property
    def is_in_place(self) -> bool:
        """Whether it writes to its subject."""
        return self.name.endswith("_") or self.name in ("setitem", "set_value")

    def argument(self, position: int, *keywords: str, default: Any = None) -> Any:
        """Returns an argument, whether it was passed by position or by any of those keywords."""
        if position < len(self.arguments):
            return self.arguments[position]
        return next((self.keywords[key] for key in keywords if key in self.keywords), default)

    def intercepted(self) -> list[Any]:
        """Returns its arguments that are `Intercepted`, also those inside lists."""
        return _intercepted_in([*self.arguments, *self.keywords.values()])

    def is_over_all(self, axis_position: int = 1) -> bool:
        """Returns whether a reduction is of all the elements, to a scalar."""
        axis = self.argument(axis_position, "axis", "dim")
        later = self.arguments[axis_position + 1 :]
        return axis is None and not any(later) and not self.keywords.get("keepdim")

    def norm_order(self) -> float | None:
        """Returns the order, or None unless it is a vector norm of all the elements."""
        order = self.argument(1, "p", "ord")
        if self.name != "norm" or not self.is_over_all(axis_position=2) or order == "nuc":
            return None
        return 2.0 if order in (None, "fro") else float(order)

    def factor(self) -> float | None:
        """Returns what it multiplies by, or None unless it scales by one number."""
        operation = self.name.removesuffix("_")
        if operation == "neg":
            return -1.0
        if operation == "scale" and not self.argument(2, "bias") and not self.argument(4, "act"):
            return as_number(self.argument(1, "scale", default=1.0))
        if operation not in ("multiply", "divide") or self.keywords.get("rounding_mode"):
            return None
        number = as_number(self.argument(1, "y", "other"))
        if number is None or operation == "multiply":
            return number
        return 1 / number if number else math.inf

    def run(self) -> Any:
        """Runs it on the plain tensors."""
        keywords = {key: plain_of(value) for key, value in self.keywords.items()}
        result = self.function(*plain_of(self.arguments), **keywords)
        return self.subject if result is not None and self.is_in_place else result

    def run_on(self, subject: Tensor) -> Any:
        """Runs it with another first argument."""
        return self.function(subject, *self.arguments[1:], **self.keywords)


def plain_of(value: Any) -> Any:
    """Replaces each `Intercepted` in a value, or in its lists, by its plain tensor."""
    if type(value) in (list, tuple):
        return type(value)(map(plain_of, value))
    return value.plain if isinstance(value, Intercepted) else value


def as_number(value: object) -> float | None:
    """Returns the value of a Python number or a real tensor with one element, or else None."""
    if isinstance(value, Tensor):
        tensor = plain_of(value)
        return float(tensor.item()) if tensor.size == 1 and not tensor.is_complex() else None
    return float(value) if isinstance(value, Real) else None


@functools.cache
def intercept_calls() -> None:
    """Gives `Intercepted` a tensor's methods, and wraps Paddle's functions."""
    methods = [name for name in dir(Tensor) if not name.startswith("_")]
    operators = [f"__{operator}__" for operator in _OPERATORS]
    for name in methods + operators:
        method = getattr(Tensor, name, None)
        if callable(method):
            setattr(Intercepted, name, _intercepting(name, method))
    for module in (paddle, paddle.linalg):
        for name in sorted({*methods, *_FUNCTIONS} - _NOT_OPERATIONS):
            function = vars(module).get(name)
            if inspect.isfunction(function):
                wrap_in_place(function, functools.partial(_intercept, _canonical_name(name)))
            elif inspect.isbuiltin(function):
                setattr(module, name, _intercepting(name, function))


def intercept_methods(tensor_class: type, names: Iterable[str]) -> None:
    """Wraps methods of an ordinary tensor's class, which may be given an `Intercepted`."""
    for name in names:
        setattr(tensor_class, name, _intercepting(name, getattr(tensor_class, name)))


def _canonical_name(name: str) -> str:
    if name.startswith("__"):
        name = name.strip("_")
    stem = name.removesuffix("_")
    return _SYNONYMS.get(stem, stem) + name.removeprefix(stem)


def _intercepting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    name = _canonical_name(name)

    @functools.wraps(function)
    def intercept(*arguments: Any, **keywords: Any) -> Any:
        return _intercept(name, function, *arguments, **keywords)

    return intercept


def _intercept(name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    candidates = _intercepted_in([*arguments, *keywords.values()])
    if not candidates:
        return function(*arguments, **keywords)
    receiver = max(candidates, key=lambda candidate: candidate.priority)
    return receiver.dispatch(Call(name, function, arguments=arguments, keywords=keywords))


def _intercepted_in(values: Iterable[Any]) -> list[Intercepted]:
    found = []
    for value in values:
        if isinstance(value, Intercepted):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _intercepted_in(value)
    return found
