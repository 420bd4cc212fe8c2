"""Hooks around the step of every plain optimizer, for one whose model is cut."""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from paddle import Tensor
from paddle import optimizer as optim
from paddle.nn.clip import ClipGradBase

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.grad import slots
from elastic.frameworks.paddle.grad.slots import Slot
from elastic.frameworks.paddle.optim import clipping, probe
from elastic.runtime.loop.step_batches import check_may_step
from elastic.runtime.loop.updates import note_training
from elastic.runtime.optim.probe import UpdateDependence, check_may_step_some

_watched: weakref.WeakSet[type] = weakref.WeakSet()
_checked: weakref.WeakSet[optim.Optimizer] = weakref.WeakSet()
# Those whose step is running, the outermost first.
_stepping: list[optim.Optimizer] = []


def watch_steps(kind: type[Any] = optim.Optimizer) -> None:
    """Paddle has no hooks, and a subclass's `step` need not call its base's."""
    _watch_clips()
    if kind not in _watched:
        _watched.add(kind)
        for name in vars(kind).keys() & {"step", "minimize"}:
            setattr(kind, name, _with_checks(getattr(kind, name)))
    for subclass in kind.__subclasses__():
        watch_steps(subclass)


def check_takes_dense(optimizer: optim.Optimizer, slot: Slot, cause: str) -> None:
    if slot.loses_sparse_form and not probe.is_indifferent_to_sparse(optimizer):
        raise TrainingError(
            f"{cause} makes the sparse gradient of {slot.name} dense, and "
            f"{type(optimizer).__name__} steps those differently. Make the embedding with "
            "sparse=False, or leave it uncut and give it a plain optimizer."
        )


def _with_checks(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def checked_step(optimizer: optim.Optimizer, *arguments: Any, **keywords: Any) -> Any:
        note_training()
        check_may_step()
        own = _slots_of(_parameters_of(optimizer))
        if not own or optimizer in _stepping:
            return step(optimizer, *arguments, **keywords)
        _check(optimizer, own)
        _stepping.append(optimizer)
        try:
            # Its state, which it computes from the gradients, must be plain tensors.
            with slots.suspended():
                return step(optimizer, *arguments, **keywords)
        finally:
            _stepping.pop()

    return checked_step


def _parameters_of(optimizer: optim.Optimizer) -> list[Tensor]:
    return [parameter for group in _compat.groups_of(optimizer) for parameter in group["params"]]


def _slots_of(parameters: Iterable[Tensor]) -> list[Slot]:
    return [slot for slot in map(slots.find, parameters) if slot]


def _check(optimizer: optim.Optimizer, own: list[Slot]) -> None:
    trained = [slot for slot in own if not slot.parameter.stop_gradient]
    for slot in trained:
        if slot.view:
            # An incomplete gradient has its own error.
            slot.view.norms(2.0)
            slot.view.refuse(f"the step of a plain {type(optimizer).__name__}")
    cut = [slot for slot in trained if slot.spec.is_sharded]
    norms = own[0].model_norms
    norms.check_step()
    for slot in cut:
        check_takes_dense(optimizer, slot, cause=str(norms.mesh))
    if optimizer in _checked or not (cut or norms.lacks_parameters):
        return
    dependence = probe.update_dependence(optimizer, norms.mesh.backend.device)
    dependence = check_may_step_some(optimizer, dependence, norms.mesh)
    if cut and dependence is not UpdateDependence.ELEMENT:
        raise TrainingError(
            f"{type(optimizer).__name__} must see whole parameters, and {norms.mesh} has cut some. "
            "Wrap it in elastic.ShardedOptimizer, which gathers each for its step."
        )
    _checked.add(optimizer)


@functools.cache
def _watch_clips() -> None:
    as_paddle_does = ClipGradBase.__call__

    def clip(how: Any, pairs: list[tuple[Tensor, Tensor]]) -> Any:
        # A stage that has no gradient in this group must still join the others.
        stepped = _parameters_of(_stepping[-1]) if _stepping else [pair[0] for pair in pairs]
        own = _slots_of(stepped)
        is_partial = any(slot.spec.is_sharded or slot.model_norms.lacks_parameters for slot in own)
        if not (is_partial and clipping.needs_whole_mesh(how)):
            return as_paddle_does(how, pairs)
        groups = len(_compat.groups_of(_stepping[-1])) if _stepping else 1
        return clipping.clip_parts(how, pairs, own[0].model_norms, groups)

    ClipGradBase.__call__ = clip  # type: ignore[method-assign, assignment]
