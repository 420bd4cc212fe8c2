"""Handing Paddle's calls on a gradient to an object of ours, as `__torch_function__` does in torch.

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
    # Of several in one call, that with the highest serves it.
    priority = 0
    # The ordinary tensor that it stands for, if there is one.
    plain: Any

    def serve(self, call: "Call") -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Call:
    # One for the method, the function and the operator.
    name: str
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def subject(self) -> Any:
        return self.argument(0, "x", "input", "inputs")

    @property
    def is_in_place(self) -> bool:
        return self.name.endswith("_") or self.name in ("setitem", "set_value")

    def argument(self, position: int, *keywords: str, default: Any = None) -> Any:
        if position < len(self.arguments):
            return self.arguments[position]
        return next((self.keywords[key] for key in keywords if key in self.keywords), default)

    def intercepted(self) -> list[Any]:
        return _intercepted_in([*self.arguments, *self.keywords.values()])

    def is_over_all(self, axis_position: int = 1) -> bool:
        """For a reduction, whether it is of all the elements, to a scalar."""
        axis = self.argument(axis_position, "axis", "dim")
        later = self.arguments[axis_position + 1 :]
        return axis is None and not any(later) and not self.keywords.get("keepdim")

    def norm_order(self) -> float | None:
        """None unless it is a vector norm of all the elements."""
        order = self.argument(1, "p", "ord")
        if self.name != "norm" or not self.is_over_all(axis_position=2) or order == "nuc":
            return None
        return 2.0 if order in (None, "fro") else float(order)

    def factor(self) -> float | None:
        """What it multiplies by, or None unless it is a product or quotient with one number."""
        kind = self.name.removesuffix("_")
        if kind == "neg":
            return -1.0
        if kind == "scale" and not self.argument(2, "bias") and not self.argument(4, "act"):
            return number_in(self.argument(1, "scale", default=1.0))
        if kind not in ("multiply", "divide") or self.keywords.get("rounding_mode"):
            return None
        number = number_in(self.argument(1, "y", "other"))
        if number is None or kind == "multiply":
            return number
        return 1 / number if number else math.inf

    def run(self) -> Any:
        """As for plain tensors."""
        keywords = {key: plain_of(value) for key, value in self.keywords.items()}
        result = self.function(*plain_of(self.arguments), **keywords)
        return self.subject if result is not None and self.is_in_place else result


def plain_of(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(plain_of, value))
    return value.plain if isinstance(value, Intercepted) else value


def number_in(value: object) -> float | None:
    """Of a Python number, or a real tensor with one element."""
    if isinstance(value, Tensor):
        tensor = plain_of(value)
        return float(tensor.item()) if tensor.size == 1 and not tensor.is_complex() else None
    return float(value) if isinstance(value, Real) else None


@functools.cache
def intercept_calls() -> None:
    methods = [name for name in dir(Tensor) if not name.startswith("_")]
    for name in methods + [f"__{operator}__" for operator in _OPERATORS]:
        if callable(method := getattr(Tensor, name, None)):
            setattr(Intercepted, name, _intercepting(name, method))
    for module in (paddle, paddle.linalg):
        for name in sorted({*methods, *_FUNCTIONS} - _NOT_OPERATIONS):
            function = vars(module).get(name)
            if inspect.isfunction(function):
                wrap_in_place(function, functools.partial(_intercept, _usual_name(name)))
            elif inspect.isbuiltin(function):
                setattr(module, name, _intercepting(name, function))


def intercept_methods(kind: type, names: Iterable[str]) -> None:
    """For those of an ordinary tensor, which may be given an `Intercepted`."""
    for name in names:
        setattr(kind, name, _intercepting(name, getattr(kind, name)))


def _usual_name(name: str) -> str:
    name = name.strip("_") if name.startswith("__") else name
    stem = name.removesuffix("_")
    return _SYNONYMS.get(stem, stem) + name.removeprefix(stem)


def _intercepting(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    name = _usual_name(name)

    @functools.wraps(function)
    def intercept(*arguments: Any, **keywords: Any) -> Any:
        return _intercept(name, function, *arguments, **keywords)

    return intercept


def _intercept(name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    found = _intercepted_in([*arguments, *keywords.values()])
    if not found:
        return function(*arguments, **keywords)
    server = max(found, key=lambda candidate: candidate.priority)
    return server.serve(Call(name, function, arguments, keywords))


def _intercepted_in(values: Any) -> list[Any]:
    found = []
    for value in values:
        if isinstance(value, Intercepted):
            found.append(value)
        elif type(value) in (list, tuple):
            found += _intercepted_in(value)
    return found
