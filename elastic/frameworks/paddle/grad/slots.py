"""Makes a parameter's `grad` return a placeholder or a tracked gradient.

Paddle lets `grad` hold only a full tensor. So its parameters' class gets a `grad`, a `grad_` and a
`clear_gradient` that look in the parameter's slot first, and are Paddle's own if that is empty.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from paddle import Tensor
from paddle.optimizer import Optimizer

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.grad import calls, tracked
from elastic.frameworks.paddle.grad.placeholder import ShardedGradientPlaceholder
from elastic.frameworks.paddle.grad.tracked import TrackedGradient
from elastic.runtime.grad.model_norms import LocalGradient, ModelNorms
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.views import ZERO, GradientView

# By the parameter's id. Its model keeps a slot alive: Python's collector could not see a cycle that
# went through the parameter's own attributes.
_slots: "weakref.WeakValueDictionary[int, GradSlot]" = weakref.WeakValueDictionary()
_suspensions = 0


@dataclass(eq=False)
class GradSlot:
    """What we know of one parameter's gradient."""

    parameter: Tensor
    name: str
    spec: ParamSpec
    model_norms: ModelNorms
    # Whether only an Embedding with sparse=True holds it.
    is_sparse_table: bool = False
    # Whether backward has ever given this rank a sparse gradient for it.
    was_sparse: bool = False
    # If set, `grad` returns a `ShardedGradientPlaceholder`.
    view: GradientView | None = None
    # If set, `grad` returns a `TrackedGradient`.
    local: LocalGradient | None = None

    @property
    def loses_sparse_form(self) -> bool:
        """Whether one process would have a sparse gradient, where sharding makes a dense one."""
        if self.spec.is_sharded:
            return self.is_sparse_table
        return self.was_sparse and self.spec.stages == 1

    def note_change(self, factor: float | None) -> None:
        """Notes that a tracked gradient has been scaled, or for None changed in another way."""
        if self.local:
            tracked.note_change(self.local, factor)


def add(parameter: Tensor, *, name: str, spec: ParamSpec, model_norms: ModelNorms) -> GradSlot:
    """Returns the parameter's slot, which the caller must keep. An existing one is updated."""
    new = GradSlot(parameter, name=name, spec=spec, model_norms=model_norms)
    slot = _slots.setdefault(id(parameter), new)
    slot.spec = spec
    slot.model_norms = model_norms
    return slot


def find(parameter: Tensor) -> GradSlot | None:
    """Returns the slot of a parameter whose model is on the mesh."""
    return _slots.get(id(parameter))


def activate(parameter: Tensor) -> GradSlot:
    """Returns the slot to be filled. Only the first call patches Paddle."""
    _patch_paddle()
    return _slots[id(parameter)]


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Makes `grad` Paddle's own for a while."""
    global _suspensions
    _suspensions += 1
    try:
        yield
    finally:
        _suspensions -= 1


@functools.cache
def _patch_paddle() -> None:
    calls.intercept_calls()
    parameter_class = _compat.parameter_class()
    for name in ("grad", "grad_"):
        original = getattr(Tensor, name)
        getter = functools.partial(_get_gradient, original)
        setter = functools.partial(_set_gradient, original)
        setattr(parameter_class, name, property(getter, setter))
    parameter_class.clear_gradient = _clear_gradient
    # To see a script's own update of the weights.
    calls.intercept_methods(parameter_class, ("add_", "subtract_", "__add__", "__sub__"))
    _compat.around_moving_layers(suspended)
    _compat.after_unscaling(_note_unscaled)


def _get_gradient(original: property, parameter: Tensor) -> object:
    slot = None if _suspensions else find(parameter)
    if slot and slot.view:
        return ShardedGradientPlaceholder(slot.view, parameter.shape, parameter.dtype)
    gradient = original.__get__(parameter)
    if slot and slot.local and gradient is not None and gradient.is_dense():
        return TrackedGradient(gradient, (slot.local,), is_gradient=True)
    return gradient


def _set_gradient(original: property, parameter: Tensor, value: object) -> None:
    slot = find(parameter)
    if isinstance(value, ShardedGradientPlaceholder):
        if value.test or not (slot and slot.view):
            value.gradient_view.refuse("assignment to another tensor's grad")
        slot.view = value.gradient_view
        return
    if slot:
        slot.view = None
        slot.note_change(None)
    original.__set__(parameter, calls.plain_of(value))


def _clear_gradient(parameter: Tensor, *arguments: bool, **keywords: bool) -> None:
    slot = find(parameter)
    if slot:
        # Paddle ignores `set_to_zero` as a keyword, and leaves no zeros of a sparse gradient.
        leaves_zeros = all(arguments) and not slot.is_sparse_table
        if slot.view and leaves_zeros:
            slot.view.change(ZERO)
        else:
            slot.view = None
        slot.note_change(0.0)
        if slot.is_sparse_table and slot.spec.is_sharded:
            arguments = (False,)
    clear: Callable[..., None] = Tensor.clear_gradient
    clear(parameter, *arguments, **keywords)


def _note_unscaled(optimizer: Optimizer, loss_scale: float) -> None:
    for parameter in _compat.parameters_of(optimizer):
        slot = find(parameter)
        if slot:
            slot.note_change(1 / loss_scale)
