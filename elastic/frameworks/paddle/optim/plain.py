"""Lets a plain optimizer step a sharded model, or refuses if its result would be wrong."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from paddle import Tensor
from paddle.nn.clip import ClipGradBase
from paddle.optimizer import Optimizer

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.grad import slots
from elastic.frameworks.paddle.grad.slots import GradSlot
from elastic.frameworks.paddle.optim import clipping, probe, step_hooks
from elastic.runtime.optim.probe import UpdateDependence, check_may_step_subset

# Those that have passed the trials.
_probed: weakref.WeakSet[Optimizer] = weakref.WeakSet()
# Those whose step is running, the outermost first.
_stepping: list[Optimizer] = []


def watch_steps() -> None:
    """Checks and adapts the step of every optimizer whose model is on the mesh, from now on."""
    _patch_clipping()
    step_hooks.around_step(_checked_step)


def check_takes_dense(optimizer: Optimizer, slot: GradSlot, cause: str) -> None:
    """Raises if `cause` has made a sparse gradient dense, and that matters to the optimizer."""
    if slot.loses_sparse_form and not probe.is_indifferent_to_sparse(optimizer):
        raise TrainingError(
            f"{cause} makes the sparse gradient of {slot.name} dense, and "
            f"{type(optimizer).__name__} steps those differently. Make the embedding with "
            "sparse=False, or leave it unsharded and give it a plain optimizer."
        )


@contextlib.contextmanager
def _checked_step(optimizer: Optimizer) -> Iterator[None]:
    grad_slots = _slots_of(_compat.parameters_of(optimizer))
    # A subclass's step may call its base's.
    if not grad_slots or optimizer in _stepping:
        yield
        return
    _check(optimizer, grad_slots)
    _stepping.append(optimizer)
    try:
        # Its state, which it computes from the gradients, must be plain tensors.
        with slots.suspended():
            yield
    finally:
        _stepping.pop()


def _slots_of(parameters: Iterable[Tensor]) -> list[GradSlot]:
    return [slot for slot in map(slots.find, parameters) if slot]


def _check(optimizer: Optimizer, grad_slots: list[GradSlot]) -> None:
    name = type(optimizer).__name__
    trained = [slot for slot in grad_slots if not slot.parameter.stop_gradient]
    for slot in trained:
        if slot.view:
            # An incomplete gradient raises its own error here.
            slot.view.norms(2.0)
            slot.view.refuse(f"the step of a plain {name}")

    model_norms = grad_slots[0].model_norms
    mesh = model_norms.mesh
    model_norms.check_step()
    sharded = [slot for slot in trained if slot.spec.is_sharded]
    for slot in sharded:
        check_takes_dense(optimizer, slot, cause=str(mesh))

    if optimizer in _probed or not (sharded or model_norms.lacks_parameters):
        return
    probed = probe.update_dependence(optimizer, mesh.backend.device)
    dependence = check_may_step_subset(optimizer, probed, mesh)
    if sharded and dependence is not UpdateDependence.ELEMENT:
        raise TrainingError(
            f"{name} must see whole parameters, and {mesh} has sharded some. "
            "Wrap it in elastic.ShardedOptimizer, which gathers each for its step."
        )
    _probed.add(optimizer)


@functools.cache
def _patch_clipping() -> None:
    """Makes an optimizer's `grad_clip` go by the whole model's norms."""
    original = ClipGradBase.__call__

    def clip_on_mesh(clip: Any, pairs: list[tuple[Tensor, Tensor]]) -> Any:
        if _stepping:
            # A stage that has no gradient in this group must still join the others.
            parameters = _compat.parameters_of(_stepping[-1])
            num_groups = len(_compat.groups_of(_stepping[-1]))
        else:
            parameters = [parameter for parameter, _ in pairs]
            num_groups = 1
        grad_slots = _slots_of(parameters)
        is_partial = any(
            slot.spec.is_sharded or slot.model_norms.lacks_parameters for slot in grad_slots
        )
        if not (is_partial and clipping.needs_whole_mesh(clip)):
            return original(clip, pairs)
        return clipping.clip_plain(clip, pairs, grad_slots[0].model_norms, num_groups=num_groups)

    ClipGradBase.__call__ = clip_on_mesh  # type: ignore[method-assign, assignment]
