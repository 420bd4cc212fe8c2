"""The tensor in `p.grad` under a `ShardedOptimizer`. It has a shape, and no elements."""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad import values as gradient_values
from elastic.frameworks.torch.grad.calls import Call, number_in
from elastic.runtime.grad import views
from elastic.runtime.grad.views import ZERO, Change, GradientView
from elastic.runtime.optim.sharded import unknown_scaler

_ALIASES = {"data", "detach", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten", "ravel", "squeeze", "unsqueeze"}
_CONVERSIONS = {"to", "float", "double", "half", "bfloat16", "cpu", "cuda", "xpu"}
# Of the norm: whether any element passes the test, and whether all do, where it can tell.
_TESTS: dict[str, dict[str, Callable[[float], bool]]] = {
    "isnan": {"any": math.isnan},
    "isinf": {"any": math.isinf},
    "isfinite": {"all": math.isfinite},
    "is_not_finite": {"any": lambda norm: not math.isfinite(norm)},
}


class Placeholder(Tensor):
    gradient: GradientView
    # Set for the result of a test such as `isnan`.
    test: str | None

    @staticmethod
    def __new__(
        cls, gradient: GradientView, like: Tensor, test: str | None = None, **changed: Any
    ) -> "Placeholder":
        """It has the shape, dtype and device of `like`, except those that are `changed`."""
        form: dict[str, Any] = {"size": like.shape, "dtype": like.dtype, "device": like.device}
        made: Placeholder = _compat.new_without_storage(cls, **form | changed)
        made.gradient = gradient
        made.test = test
        return made

    def __init__(self, *_: object, **__: object) -> None:
        """`__new__` has done it all."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = Call(function, tuple(arguments), keywords or {})
        if call.is_description:
            return call.run()
        if call.is_foreach and (calls := call.one_for_each()):
            return [own.function(*own.arguments, **own.keywords) for own in calls]
        with _compat.without_subclass_functions():
            return _serve(call)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> NoReturn:
        _refuse(Call(function, tuple(arguments), keywords or {}))

    def __deepcopy__(self, _: object) -> None:
        """A copy of the parameter has no gradient."""

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<sharded gradient of {self.gradient.sources[0].name}, shape {list(self.shape)}>"

    def __format__(self, _: str) -> str:
        return repr(self)


def _serve(call: Call) -> Any:
    name = call.name
    subject = call.subject
    if call.keywords.get("out") is not None:
        _refuse(call)
    if name in ("cat", "concat", "concatenate"):
        return _concatenate(call)
    if name == "mul" and not isinstance(subject, Placeholder):
        return _serve(Call(call.function, call.arguments[::-1], call.keywords))
    if not isinstance(subject, Placeholder):
        _refuse(call)
    if subject.test:
        return _finish_test(call, subject)
    gradient = subject.gradient
    if name == "share_memory_":
        return subject
    if name in _ALIASES:
        return Placeholder(gradient, subject)
    if name in _RESHAPES:
        meta = torch.empty(subject.shape, dtype=subject.dtype, device="meta")
        shaped = call.function(meta, *call.arguments[1:], **call.keywords)
        if shaped.dtype == subject.dtype:
            return Placeholder(gradient, subject, size=shaped.shape)
    if name in _CONVERSIONS:
        return _convert(call, subject)
    if name in _TESTS:
        return Placeholder(gradient.copy(), subject, name, dtype=torch.bool)
    if name in ("data=", "copy_") and isinstance(call.arguments[1], Placeholder):
        return _assign(call, subject)
    if (change := _change_in(call)) is not None:
        target = subject if name.endswith("_") else Placeholder(gradient.copy(), subject)
        target.gradient.change(change)
        return target
    if (derived := _absolute_power(call, subject)) is not None:
        return Placeholder(derived, subject)
    return _reduce(call, subject)


def _change_in(call: Call) -> Change | None:
    kind = call.name.removesuffix("_")
    others = [*call.arguments[1:], *call.keywords.values()]
    if any(isinstance(other, Placeholder) for other in others):
        return None
    if (factor := call.factor()) is not None:
        return views.scale(factor)
    if kind in ("zero", "zeros_like") or (
        call.name == "fill_" and number_in(call.argument(1, "value")) == 0
    ):
        return ZERO
    if any(other is not None and number_in(other) is None for other in others):
        return None
    if kind == "nan_to_num":
        limits = torch.finfo(call.subject.dtype)
        defaults = {"nan": 0.0, "posinf": limits.max, "neginf": limits.min}
        given = [number_in(call.argument(at, key)) for at, key in enumerate(defaults, 1)]
        pairs = zip(given, defaults.values(), strict=True)
        return Change("nan_to_num", tuple(usual if own is None else own for own, usual in pairs))
    bounds = {
        "clamp": (call.argument(1, "min"), call.argument(2, "max")),
        "clamp_min": (call.argument(1, "min"), None),
        "clamp_max": (None, call.argument(1, "max")),
    }
    return Change("clamp", tuple(map(number_in, bounds[kind]))) if kind in bounds else None


def _absolute_power(call: Call, subject: Placeholder) -> GradientView | None:
    gradient = subject.gradient
    if call.name == "abs":
        return gradient.absolute()
    # The square of a complex number is not that of its absolute value.
    if subject.is_complex() and gradient.exponent is None:
        return None
    if call.name == "square" or (call.name == "mul" and _is_with_itself(call)):
        return gradient.power(2.0)
    if call.name == "pow" and not isinstance(call.argument(1, "exponent"), Placeholder):
        exponent = number_in(call.argument(1, "exponent"))
        return None if exponent is None else gradient.power(exponent)
    return None


def _is_with_itself(call: Call) -> bool:
    other = call.argument(1, "other")
    is_same = isinstance(other, Placeholder) and other.gradient is call.subject.gradient
    return is_same and other.shape == call.subject.shape


def _reduce(call: Call, subject: Placeholder) -> Tensor:
    gradient = subject.gradient
    is_over_all = len(call.arguments) == 1 and call.keywords.keys() <= {"dtype"}
    combine: Callable[[Tensor], Tensor] = torch.sum
    if (order := call.norm_order()) is not None:
        values = gradient.norms(order)
        combine = lambda norms: torch.linalg.vector_norm(norms, order)  # noqa: E731
    elif call.name in ("dot", "vdot") and _is_with_itself(call) and not subject.is_complex():
        values = gradient.power(2.0).sums()
    elif call.name == "sum" and is_over_all:
        values = gradient.sums()
    elif call.name == "mean" and is_over_all and len(gradient.sources) == 1:
        values = [gradient.sums()[0] / subject.numel()]
    elif call.name == "max" and is_over_all:
        values = gradient.maxima()
        combine = torch.max
    else:
        _refuse(call)
    dtype = call.keywords.get("dtype") or subject.dtype.to_real()
    sources: Any = gradient.sources
    norms = sources[0].model_norms
    if len(sources) == 1:
        value = torch.tensor(values[0], dtype=torch.float64).to(subject.device, dtype)
        return gradient_values.of_one_gradient(value, sources[0].number, norms)
    if norms.lacks_parameters:
        numbers = [source.number for source in sources]
        values = norms.gather(dict(zip(numbers, values, strict=True)))
    total = combine(torch.tensor(values, dtype=torch.float64)).to(dtype)
    norms.note_total(total.item())
    return total.to(subject.device)


def _finish_test(call: Call, subject: Placeholder) -> Tensor:
    if call.name in ("invert", "logical_not", "bitwise_not") and subject.test == "isfinite":
        return Placeholder(subject.gradient, subject, "is_not_finite")
    answer = _TESTS[subject.test or ""].get(call.name)
    if answer is None or len(call.arguments) > 1 or call.keywords:
        _refuse(call)
    return torch.tensor(answer(sum(subject.gradient.norms(2.0))), device=subject.device)


def _convert(call: Call, subject: Placeholder) -> Placeholder:
    sample = torch.empty(0, dtype=subject.dtype, device=subject.device)
    keywords = {key: value for key, value in call.keywords.items() if key != "memory_format"}
    converted = call.function(sample, *call.arguments[1:], **keywords)
    if converted is sample:
        return subject
    if not (converted.is_floating_point() or converted.is_complex()):
        _refuse(call)
    copy = subject.gradient.copy()
    return Placeholder(copy, subject, dtype=converted.dtype, device=converted.device)


def _assign(call: Call, subject: Placeholder) -> Placeholder:
    """As in `p.grad.data = p.grad.data / 2`."""
    gradient = subject.gradient
    for source in gradient.sources:
        source.collect()
    if gradient.versions is not None:
        _refuse(call)
    call.arguments[1].gradient.become_gradient(gradient.sources[0])
    return subject


def _concatenate(call: Call) -> Placeholder:
    parts = call.argument(0, "tensors")
    if not all(isinstance(part, Placeholder) and not part.test for part in parts):
        _refuse(call)
    metas = [torch.empty(part.shape, dtype=part.dtype, device="meta") for part in parts]
    whole = call.function(metas, *call.arguments[1:], **call.keywords)
    gradient = views.concatenate([part.gradient for part in parts])
    return Placeholder(gradient, parts[0], size=whole.shape, dtype=whole.dtype)


def _refuse(call: Call) -> NoReturn:
    if "unscale" in call.name:
        raise unknown_scaler()
    call.operands(Placeholder)[0].gradient.refuse(call.name)
