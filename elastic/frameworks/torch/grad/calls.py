"""Decodes a call that torch hands to a tensor subclass's `__torch_function__`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from elastic.frameworks.torch import _compat, transfers
from elastic.frameworks.torch.state.tensors import local_of

Operand = TypeVar("Operand")

# Other names of the same operation.
_SYNONYMS = {
    **dict.fromkeys(("multiply", "rmul"), "mul"),
    **dict.fromkeys(("divide", "true_divide", "truediv"), "div"),
    "imul": "mul_",
    "idiv": "div_",
    "itruediv": "div_",
    "iadd": "add_",
    "isub": "sub_",
    "radd": "add",
    "clip": "clamp",
    "absolute": "abs",
    "negative": "neg",
    "amax": "max",
}
# Like `is_cuda` and its kind, these say nothing of the values. torch.compile asks for many.
_METADATA = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "hash", "dtype"),
    *("element_size", "itemsize", "nbytes", "layout", "names", "device", "get_device"),
    *("stride", "storage_offset", "untyped_storage", "grad", "grad_fn", "grad_dtype"),
    *("requires_grad", "requires_grad_", "requires_grad=", "retains_grad", "detach_"),
    *_compat.PRIVATE_METADATA,
}
# For each function that takes a norm, what it calls the order.
_ORDER_KEYWORDS = {"norm": "p", "linalg_norm": "ord", "linalg_vector_norm": "ord"}

# For each number on a device that has been read: its version then, and what gives its value.
_readings: Any = WeakIdKeyDictionary()


@dataclass(frozen=True)
class Call:
    """One call of a torch function, method, operator or property."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def name(self) -> str:
        """One name for the method, function and operator. `mul_` is in place, `data=` assigns."""
        name: str = self.function.__name__
        if name in ("__get__", "__set__"):
            attribute: str = self.function.__self__.__name__  # type: ignore[attr-defined]
            return attribute if name == "__get__" else f"{attribute}="
        if name.startswith("__"):
            name = name.strip("_")
        name = name.removeprefix(_compat.FOREACH_PREFIX)
        stem = name.removesuffix("_")
        return _SYNONYMS.get(stem, stem) + name.removeprefix(stem)

    @property
    def is_foreach(self) -> bool:
        """Whether it works on a list of tensors."""
        return self.function.__name__.startswith(_compat.FOREACH_PREFIX)

    @property
    def is_metadata(self) -> bool:
        """Whether it only asks about the tensor, and not about its values."""
        name = self.name
        return name in _METADATA or name.startswith("is_")

    @property
    def needs_plain_tensor(self) -> bool:
        """Whether it would print, pickle or copy the subclass along with the values."""
        return self.name in ("repr", "format", "reduce_ex", "deepcopy")

    @property
    def subject(self) -> Any:
        """Its first argument."""
        return self.argument(0, "input")

    def argument(self, position: int, keyword: str) -> Any:
        """Returns an argument, however it was passed, or None."""
        if position < len(self.arguments):
            return self.arguments[position]
        return self.keywords.get(keyword)

    def operands(self, kind: type[Operand]) -> list[Operand]:
        """Returns its arguments of that class, also those inside lists."""
        leaves: list[object] = []
        _compat.tree_map(leaves.append, (self.arguments, self.keywords))
        return [leaf for leaf in leaves if isinstance(leaf, kind)]

    def norm_order(self) -> float | None:
        """Returns the order, or None unless it is a vector norm of all the elements."""
        if self.name not in _ORDER_KEYWORDS or self.argument(2, "dim") is not None:
            return None
        order = self.argument(1, _ORDER_KEYWORDS[self.name])
        if self.argument(3, "keepdim") or self.keywords.get("out") is not None or order == "nuc":
            return None
        if order is None or order == "fro":
            return 2.0
        is_matrix_norm = self.name == "linalg_norm" and self.subject.ndim != 1
        return None if is_matrix_norm else float(order)

    def factor(self) -> float | None:
        """Returns what it multiplies by, or None unless it scales by one number."""
        read = self.late_factor()
        return read() if read else None

    def late_factor(self) -> Callable[[], float] | None:
        """Returns a function that gives `factor`. Only that waits for a device."""
        operation = self.name.removesuffix("_")
        if operation == "neg":
            return lambda: -1.0
        if operation not in ("mul", "div") or self.keywords.get("rounding_mode"):
            return None
        read = _start_reading_number(self.argument(1, "other"))
        if read is None or operation == "mul":
            return read
        return lambda: 1 / read() if read() else math.inf

    def run(self) -> Any:
        """Runs it as for plain tensors."""
        with _compat.without_subclass_functions():
            return self.function(*self.arguments, **self.keywords)

    def run_on(self, subject: object) -> Any:
        """Runs it with another first argument."""
        return self.function(subject, *self.arguments[1:], **self.keywords)

    def run_on_plain_copy(self) -> Any:
        """Runs a call that `needs_plain_tensor`."""
        with _compat.without_subclass_functions():
            # A gradient is a view of a bucket, and torch cannot deep-copy a DTensor of such a view.
            return self.run_on(self.subject.detach().clone())

    def run_per_tensor(self) -> list[Any] | None:
        """Runs a foreach operation on one tensor at a time. Returns None if no method does that."""
        if self.name == "norm":
            function = torch.linalg.vector_norm
        else:
            function = getattr(Tensor, self.name, None)
        if function is None:
            return None
        results = []
        for index in range(len(self.arguments[0])):
            arguments = [
                argument[index] if isinstance(argument, list | tuple) else argument
                for argument in self.arguments
            ]
            results.append(function(*arguments, **self.keywords))
        return results


def as_number(value: object) -> float | None:
    """Returns the value of a Python number or a real tensor with one element, or else None."""
    read = _start_reading_number(value)
    return read() if read else None


def _start_reading_number(value: object) -> Callable[[], float] | None:
    if not isinstance(value, Tensor):
        return partial(float, value) if isinstance(value, Real) else None
    with _compat.without_subclass_functions():
        if value.numel() != 1 or value.is_complex():
            return None
        is_plain = local_of(value) is value and not value.is_inference()
        if not (is_plain and transfers.is_asynchronous(value.device)):
            return partial(float, float(value.detach()))
        # Clipping multiplies every gradient by the same tensor, which is read once.
        version = _compat.version_of(value)
        if value not in _readings or _readings[value][0] != version:
            _readings[value] = version, transfers.start_reading(value.detach().reshape(()).double())
        read: Callable[[], float] = _readings[value][1]
        return read
