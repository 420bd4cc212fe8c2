"""What a parameter's `grad` gives where no rank has the whole gradient.

Paddle lets `grad` hold only a full tensor. So its parameters' class gets a `grad`, a `grad_` and a
`clear_gradient` that look in the parameter's slot first, and are Paddle's own if that is empty.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from paddle import Tensor

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.grad import calls, tracked
from elastic.frameworks.paddle.grad.placeholder import ShardedGradientPlaceholder
from elastic.frameworks.paddle.grad.tracked import TrackedGradient
from elastic.runtime.grad.model_norms import LocalGradient, ModelNorms
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.views import ZERO, GradientView

# By the parameter's id. Its model keeps a slot alive: the collector could not see a cycle that
# went through the parameter's own attributes.
_slots: "weakref.WeakValueDictionary[int, Slot]" = weakref.WeakValueDictionary()
_suspensions = 0


@dataclass(eq=False)
class Slot:
    parameter: Tensor
    name: str
    spec: ParamSpec
    model_norms: ModelNorms
    # Whether only an Embedding with sparse=True holds it.
    is_sparse_table: bool = False
    # Whether backward has ever given this rank a sparse gradient for it.
    was_sparse: bool = False
    view: GradientView | None = None
    local: LocalGradient | None = None

    @property
    def loses_sparse_form(self) -> bool:
        """Whether one process would have a sparse gradient, if here it is cut or sharded."""
        if self.spec.is_sharded:
            return self.is_sparse_table
        return self.was_sparse and self.spec.stages == 1


def add(parameter: Tensor, *, name: str, spec: ParamSpec, model_norms: ModelNorms) -> Slot:
    """The caller keeps it. A parameter that is adopted again keeps its slot."""
    slot = _slots.setdefault(id(parameter), Slot(parameter, name, spec, model_norms))
    slot.spec = spec
    slot.model_norms = model_norms
    return slot


def find(parameter: Tensor) -> Slot | None:
    return _slots.get(id(parameter))


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Inside it, `grad` is Paddle's own."""
    global _suspensions
    _suspensions += 1
    try:
        yield
    finally:
        _suspensions -= 1


@functools.cache
def install() -> None:
    calls.intercept_calls()
    parameter_class = _compat.parameter_class()
    for name in ("grad", "grad_"):
        own = getattr(Tensor, name)
        getter = functools.partial(_get_gradient, own)
        setattr(parameter_class, name, property(getter, functools.partial(_set_gradient, own)))
    parameter_class.clear_gradient = _clear_gradient
    calls.intercept_methods(parameter_class, ("add_", "subtract_", "__add__", "__sub__"))
    _compat.around_moving_layers(suspended)
    _compat.after_unscaling(_note_unscaled)


def _get_gradient(own: Any, parameter: Tensor) -> Any:
    slot = None if _suspensions else find(parameter)
    if slot and slot.view:
        return ShardedGradientPlaceholder(slot.view, parameter.shape, parameter.dtype)
    gradient = own.__get__(parameter)
    if slot and slot.local and gradient is not None and gradient.is_dense():
        return TrackedGradient(gradient, (slot.local,), is_gradient=True)
    return gradient


def _set_gradient(own: Any, parameter: Tensor, value: Any) -> None:
    slot = find(parameter)
    if isinstance(value, ShardedGradientPlaceholder):
        if value.test or not (slot and slot.view):
            value.gradient_view.refuse("assignment to another tensor's grad")
        slot.view = value.gradient_view
        return
    if slot:
        slot.view = None
    if slot and slot.local:
        tracked.note_change(slot.local, None)
    own.__set__(parameter, calls.plain_of(value))


def _clear_gradient(parameter: Any, *arguments: Any, **keywords: Any) -> None:
    slot = find(parameter)
    # Paddle ignores `set_to_zero` as a keyword, and leaves no zeros of a sparse gradient.
    leaves_zeros = all(arguments) and not (slot and slot.is_sparse_table)
    if slot and slot.view and leaves_zeros:
        slot.view.change(ZERO)
    elif slot:
        slot.view = None
    if slot and slot.local:
        tracked.note_change(slot.local, 0.0)
    if slot and slot.is_sparse_table and slot.spec.is_sharded:
        arguments = (False,)
    clear: Callable[..., None] = Tensor.clear_gradient
    clear(parameter, *arguments, **keywords)


def _note_unscaled(optimizer: Any, loss_scale: float) -> None:
    for group in _compat.groups_of(optimizer):
        for slot in map(find, group["params"]):
            if slot and slot.local:
                tracked.note_change(slot.local, 1 / loss_scale)
