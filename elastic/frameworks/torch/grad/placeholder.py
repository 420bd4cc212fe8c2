"""The tensor in `p.grad` under a `ShardedOptimizer`. It has a shape, and no elements."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from elastic.frameworks.torch import _compat, transfers
from elastic.frameworks.torch.grad import values
from elastic.frameworks.torch.grad.calls import Call, as_number
from elastic.runtime.grad import views
from elastic.runtime.grad.model_norms import ELEMENT_TESTS
from elastic.runtime.grad.views import NORM_TESTS, ZERO, Change, GradientView
from elastic.runtime.optim.sharded import unknown_scaler_error

_ALIASES = {"data", "detach", "contiguous"}
_RESHAPES = {"view", "reshape", "flatten", "ravel", "squeeze", "unsqueeze"}
_CONVERSIONS = {"to", "float", "double", "half", "bfloat16", "cpu", "cuda", "xpu"}
_NEGATIONS = {"invert", "logical_not", "bitwise_not"}


class Placeholder(Tensor):
    """Turns each torch call on a sharded gradient into one of its `GradientView`, or refuses."""

    gradient_view: GradientView
    # For the result of a test such as `isnan`, its name.
    test: str | None

    @staticmethod
    def __new__(
        cls, view: GradientView, like: Tensor, test: str | None = None, **overrides: Any
    ) -> "Placeholder":
        """Takes the `size`, `dtype` and `device` of `like`, except those in `overrides`."""
        metadata: dict[str, Any] = {"size": like.shape, "dtype": like.dtype, "device": like.device}
        placeholder: Placeholder = _compat.new_without_storage(cls, **metadata | overrides)
        placeholder.gradient_view = view
        placeholder.test = test
        return placeholder

    def __init__(self, *_: object, **__: object) -> None:
        """Does nothing, since `__new__` has done it all."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        call = Call(function, tuple(arguments), keywords or {})
        if call.is_metadata:
            return call.run()
        results = call.run_per_tensor() if call.is_foreach else None
        if results:
            return results
        with _compat.without_subclass_functions():
            return _dispatch(call)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> NoReturn:
        _refuse(Call(function, tuple(arguments), keywords or {}))

    def __deepcopy__(self, _: object) -> None:
        """Copies as None: a copy of the parameter has no gradient."""

    def __repr__(self) -> str:  # type: ignore[override]
        name = self.gradient_view.sources[0].name
        return f"<sharded gradient of {name}, shape {list(self.shape)}>"

    def __format__(self, _: str) -> str:
        return repr(self)


def _dispatch(call: Call) -> Any:
    name = call.name
    subject = call.subject
    if call.keywords.get("out") is not None:
        _refuse(call)
    if name in ("cat", "concat", "concatenate"):
        return _concatenate(call)
    if name == "mul" and not isinstance(subject, Placeholder):
        return _dispatch(Call(call.function, call.arguments[::-1], call.keywords))
    if not isinstance(subject, Placeholder):
        _refuse(call)
    if subject.test:
        return _finish_test(call, subject)

    view = subject.gradient_view
    if name == "share_memory_":
        return subject
    if name in _ALIASES:
        return Placeholder(view, subject)
    if name in _RESHAPES:
        return _reshape(call, subject)
    if name in _CONVERSIONS:
        return _convert(call, subject)
    if name in ELEMENT_TESTS:
        return Placeholder(view.copy(), subject, test=name, dtype=torch.bool)
    if name in ("data=", "copy_") and isinstance(call.arguments[1], Placeholder):
        view.assign(call.arguments[1].gradient_view, operation=name)
        return subject

    change = _change_in(call)
    if change is not None:
        target = subject if name.endswith("_") else Placeholder(view.copy(), subject)
        target.gradient_view.change(change)
        return target
    power = _absolute_power(call, subject)
    if power is not None:
        return Placeholder(power, subject)
    return _reduce(call, subject)


def _change_in(call: Call) -> Change | None:
    """Returns the change that the call makes to each element, if it is one that shards allow."""
    operation = call.name.removesuffix("_")
    others = [*call.arguments[1:], *call.keywords.values()]
    if any(isinstance(other, Placeholder) for other in others):
        return None
    factor = call.factor()
    if factor is not None:
        return views.scale(factor)
    fills_with_zero = call.name == "fill_" and as_number(call.argument(1, "value")) == 0
    if operation in ("zero", "zeros_like") or fills_with_zero:
        return ZERO
    if any(other is not None and as_number(other) is None for other in others):
        return None

    def number(position: int, keyword: str, default: float | None = None) -> float | None:
        value = as_number(call.argument(position, keyword))
        return default if value is None else value

    if operation == "nan_to_num":
        # Of the parameter's dtype, which may be narrower than the bucket's.
        limits = torch.finfo(call.subject.dtype)
        nan = number(1, "nan", 0.0)
        posinf = number(2, "posinf", limits.max)
        neginf = number(3, "neginf", limits.min)
        return Change("nan_to_num", (nan, posinf, neginf))
    if operation == "clamp":
        return Change("clamp", (number(1, "min"), number(2, "max")))
    if operation == "clamp_min":
        return Change("clamp", (number(1, "min"), None))
    if operation == "clamp_max":
        return Change("clamp", (None, number(1, "max")))
    return None


def _absolute_power(call: Call, subject: Placeholder) -> GradientView | None:
    """Returns the result of `abs`, a square or a power, or None for any other call."""
    view = subject.gradient_view
    if call.name == "abs":
        return view.absolute()
    # The square of a complex number is not that of its absolute value.
    if subject.is_complex() and view.exponent is None:
        return None
    if call.name == "square" or (call.name == "mul" and _is_with_itself(call)):
        return view.power(2.0)
    if call.name == "pow" and not isinstance(call.argument(1, "exponent"), Placeholder):
        exponent = as_number(call.argument(1, "exponent"))
        return None if exponent is None else view.power(exponent)
    return None


def _is_with_itself(call: Call) -> bool:
    other = call.argument(1, "other")
    is_same = isinstance(other, Placeholder) and other.gradient_view is call.subject.gradient_view
    return is_same and other.shape == call.subject.shape


def _reduce(call: Call, subject: Placeholder) -> Tensor:
    """Returns a norm, sum, mean or maximum of all the elements. Refuses any other call."""
    view = subject.gradient_view
    order = call.norm_order()
    total = None
    if order is not None:
        total = view.norm(order)
    elif call.name in ("dot", "vdot") and _is_with_itself(call) and not subject.is_complex():
        total = view.power(2.0).reduce("sum", subject.numel())
    elif len(call.arguments) == 1 and call.keywords.keys() <= {"dtype"}:
        total = view.reduce(call.name, subject.numel())
    if total is None:
        _refuse(call)

    dtype = call.keywords.get("dtype") or subject.dtype.to_real()
    result = torch.tensor(total, dtype=torch.float64).to(dtype)
    source = view.sources[0]
    if len(view.sources) == 1:
        return values.of_one_gradient(
            transfers.to_device(result, subject.device), source.number, source.model_norms
        )
    source.model_norms.note_total(result.item())
    return transfers.to_device(result, subject.device)


def _finish_test(call: Call, subject: Placeholder) -> Tensor:
    """Serves the call after a test, such as the `any` of `grad.isnan().any()`."""
    if call.name in _NEGATIONS and subject.test == "isfinite":
        return Placeholder(subject.gradient_view, subject, test="is_not_finite")
    test = NORM_TESTS.get((subject.test or "", call.name))
    if test is None or len(call.arguments) > 1 or call.keywords:
        _refuse(call)
    return transfers.from_numbers(subject.gradient_view.passes(test), subject.device, torch.bool)


def _reshape(call: Call, subject: Placeholder) -> Placeholder:
    reshaped = call.run_on(_on_meta(subject))
    if reshaped.dtype != subject.dtype:
        # `view(dtype)` reinterprets the bits.
        _refuse(call)
    return Placeholder(subject.gradient_view, subject, size=reshaped.shape)


def _convert(call: Call, subject: Placeholder) -> Placeholder:
    sample = torch.empty(0, dtype=subject.dtype, device=subject.device)
    keywords = {key: value for key, value in call.keywords.items() if key != "memory_format"}
    converted = call.function(sample, *call.arguments[1:], **keywords)
    if converted is sample:
        return subject
    if not (converted.is_floating_point() or converted.is_complex()):
        _refuse(call)
    copy = subject.gradient_view.copy()
    return Placeholder(copy, subject, dtype=converted.dtype, device=converted.device)


def _concatenate(call: Call) -> Placeholder:
    parts = call.argument(0, "tensors")
    if not all(isinstance(part, Placeholder) and not part.test for part in parts):
        _refuse(call)
    whole = call.run_on([_on_meta(part) for part in parts])
    view = views.concatenate([part.gradient_view for part in parts])
    return Placeholder(view, parts[0], size=whole.shape, dtype=whole.dtype)


def _on_meta(placeholder: Placeholder) -> Tensor:
    return torch.empty(placeholder.shape, dtype=placeholder.dtype, device="meta")


def _refuse(call: Call) -> NoReturn:
    if "unscale" in call.name:
        raise unknown_scaler_error()
    call.operands(Placeholder)[0].gradient_view.refuse(call.name)
