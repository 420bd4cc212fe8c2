"""Hooks around the step of every plain optimizer, for one whose model is cut."""

import functools
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor, optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad import tracked
from elastic.frameworks.torch.optim.probe import ELEMENTWISE, update_dependence
from elastic.runtime.grad.model_norms import LocalGradient
from elastic.runtime.optim.probe import UpdateDependence, check_may_step_some

# For each optimizer that has stepped a cut model, whether it looks across parameters.
_verdicts: weakref.WeakKeyDictionary[optim.Optimizer, bool] = weakref.WeakKeyDictionary()

# The script's own groups, of an optimizer whose step has split them.
_unsplit: weakref.WeakKeyDictionary[optim.Optimizer, list[dict[str, Any]]] = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@_compat.never_compiled
def _before_step(optimizer: optim.Optimizer, *_: Any) -> None:
    if first := next(_local_gradients(optimizer), None):
        first.model_norms.check_step()
    if optimizer not in _verdicts:
        gradients = list(_local_gradients(optimizer))
        if not gradients:
            return
        _verdicts[optimizer] = _check(optimizer, gradients)
    # One that takes norms across parameters needs them as plain scalars.
    if not _verdicts[optimizer]:
        tracked.suspend()
    if type(optimizer) in ELEMENTWISE:
        groups = _unsplit.setdefault(optimizer, optimizer.param_groups)
        optimizer.param_groups = [part for group in groups for part in _split(group, optimizer)]


@_compat.never_compiled
def _after_step(optimizer: optim.Optimizer, *_: Any) -> None:
    if optimizer in _unsplit:
        optimizer.param_groups = _unsplit.pop(optimizer)
    if optimizer in _verdicts:
        tracked.release_copies()
        tracked.resume()


def _split(group: dict[str, Any], optimizer: optim.Optimizer) -> list[dict[str, Any]]:
    """torch's foreach and fused steps take plain tensors, or DTensors of one device mesh."""
    by_mesh: dict[object, list[Tensor]] = defaultdict(list)
    for parameter in group["params"]:
        by_mesh[getattr(parameter, "device_mesh", None)].append(parameter)
    parts = []
    for device_mesh, parameters in by_mesh.items():
        parts.append(group | {"params": parameters})
        # Only Adam's fused step knows DTensors.
        if device_mesh is not None and isinstance(optimizer, optim.SGD | optim.Adagrad):
            parts[-1]["fused"] = False
    return parts


def _local_gradients(optimizer: optim.Optimizer) -> Iterator[LocalGradient]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if gradient := tracked.local_gradient_of(parameter.grad):
                yield gradient


def _check(optimizer: optim.Optimizer, gradients: list[LocalGradient]) -> bool:
    """Returns whether it looks across parameters, or raises if it cannot train on the mesh."""
    kind = type(optimizer).__name__
    norms = gradients[0].model_norms
    is_sharded = any(gradient.spec.is_sharded for gradient in gradients)
    if is_sharded and isinstance(optimizer, optim.SparseAdam | optim.LBFGS):
        raise TrainingError(
            f"{kind} cannot step a parameter that {norms.mesh} has cut. Leave the parameter out of "
            "the plan, or use another optimizer."
        )
    if is_sharded and isinstance(optimizer, optim.Adafactor):
        raise TrainingError(
            f"{kind} must see whole parameters, and {norms.mesh} has cut some. Wrap it in "
            "elastic.ShardedOptimizer, which gathers each for its step."
        )
    dependence = update_dependence(optimizer)
    if norms.lacks_parameters:
        check_may_step_some(optimizer, dependence, norms.mesh)
    return dependence is UpdateDependence.ALL_PARAMETERS
