"""Reading a call that torch hands to a tensor subclass's `__torch_function__`."""

from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from elastic.frameworks.torch import _compat

Kind = TypeVar("Kind")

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
# With the tests such as `is_cuda`, these say nothing of the values. torch.compile asks for many.
_DESCRIPTIONS = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "len", "hash", "dtype"),
    *("element_size", "itemsize", "nbytes", "layout", "names", "device", "get_device"),
    *("stride", "storage_offset", "untyped_storage", "grad", "grad_fn", "grad_dtype"),
    *("requires_grad", "requires_grad_", "requires_grad=", "retains_grad", "detach_"),
    *_compat.PRIVATE_DESCRIPTIONS,
}
_ORDER_KEYWORDS = {"norm": "p", "linalg_norm": "ord", "linalg_vector_norm": "ord"}


@dataclass(frozen=True)
class Call:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def name(self) -> str:
        """One for the method, the function and the operator. `mul_` is in place, `data=` sets."""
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
        return self.function.__name__.startswith(_compat.FOREACH_PREFIX)

    @property
    def is_description(self) -> bool:
        name = self.name
        return name in _DESCRIPTIONS or name.startswith("is_")

    @property
    def needs_plain_tensor(self) -> bool:
        """Whether it would print, pickle or copy the subclass along with the values."""
        return self.name in ("repr", "format", "reduce_ex", "deepcopy")

    @property
    def subject(self) -> Any:
        return self.argument(0, "input")

    def argument(self, position: int, keyword: str, default: Any = None) -> Any:
        if position < len(self.arguments):
            return self.arguments[position]
        return self.keywords.get(keyword, default)

    def operands(self, kind: type[Kind]) -> list[Kind]:
        """Its arguments of that class, also those inside lists."""
        leaves: list[object] = []
        _compat.tree_map(leaves.append, (self.arguments, self.keywords))
        return [leaf for leaf in leaves if isinstance(leaf, kind)]

    def run_on_plain_subject(self) -> Any:
        """For what `needs_plain_tensor`."""
        with _compat.without_subclass_functions():
            # A gradient is a view of a bucket, and torch cannot deep-copy a DTensor of such a view.
            plain = self.subject.detach().clone()
            return self.function(plain, *self.arguments[1:], **self.keywords)

    def one_for_each(self) -> list["Call"]:
        """Splits a foreach operation into a call for each of its tensors."""
        is_norm = self.name == "norm"
        function = torch.linalg.vector_norm if is_norm else getattr(Tensor, self.name, None)
        if function is None:
            return []
        calls = []
        for index in range(len(self.arguments[0])):
            own = [
                given[index] if isinstance(given, list | tuple) else given
                for given in self.arguments
            ]
            calls.append(Call(function, tuple(own), self.keywords))
        return calls

    def norm_order(self) -> float | None:
        """None unless it is a vector norm of all the elements."""
        if self.name not in _ORDER_KEYWORDS or self.argument(2, "dim") is not None:
            return None
        order = self.argument(1, _ORDER_KEYWORDS[self.name])
        if self.argument(3, "keepdim") or self.keywords.get("out") is not None or order == "nuc":
            return None
        if order is None or order == "fro":
            return 2.0
        is_of_matrix = self.name == "linalg_norm" and self.subject.ndim != 1
        return None if is_of_matrix else float(order)

    def factor(self) -> float | None:
        """What it multiplies by, or None unless it is a product or quotient with one number."""
        kind = self.name.removesuffix("_")
        if kind == "neg":
            return -1.0
        if kind not in ("mul", "div") or self.keywords.get("rounding_mode"):
            return None
        number = number_in(self.argument(1, "other"))
        if number is None or kind == "mul":
            return number
        return 1 / number if number else float("inf")

    def run(self) -> Any:
        """As for plain tensors."""
        with _compat.without_subclass_functions():
            return self.function(*self.arguments, **self.keywords)


def number_in(value: object) -> float | None:
    """Of a Python number, or a real tensor with one element."""
    if isinstance(value, Tensor):
        with _compat.without_subclass_functions():
            is_number = value.numel() == 1 and not value.is_complex()
            return float(value.detach()) if is_number else None
    return float(value) if isinstance(value, Real) else None
