"""Hooks around the step of every plain optimizer, for one whose model is cut."""

import functools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.training import tracked_gradients
from elastic.frameworks.torch.training.optimizer_probe import looks_across_parameters
from elastic.runtime.errors import TrainingError
from elastic.runtime.model_norms import LocalGradient

# For each optimizer that has stepped a cut model, whether it looks across parameters.
_verdicts: weakref.WeakKeyDictionary[optim.Optimizer, bool] = weakref.WeakKeyDictionary()


@functools.cache
def watch_steps() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


@_compat.never_compiled
def _before_step(optimizer: optim.Optimizer, *_: Any) -> None:
    if optimizer not in _verdicts:
        gradients = list(_local_gradients(optimizer))
        if not gradients:
            return
        _verdicts[optimizer] = _check(optimizer, gradients)
    # One that takes norms across parameters needs them as plain scalars.
    if not _verdicts[optimizer]:
        tracked_gradients.suspend()


@_compat.never_compiled
def _after_step(optimizer: optim.Optimizer, *_: Any) -> None:
    if optimizer in _verdicts:
        tracked_gradients.release_copies()
        tracked_gradients.resume()


def _local_gradients(optimizer: optim.Optimizer) -> Iterator[LocalGradient]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if gradient := tracked_gradients.local_gradient_of(parameter.grad):
                yield gradient


def _check(optimizer: optim.Optimizer, gradients: list[LocalGradient]) -> bool:
    """Returns whether it looks across parameters, or raises if it cannot train on the mesh."""
    kind = type(optimizer).__name__
    norms = gradients[0].model_norms
    is_cut = any(gradient.spread.is_cut for gradient in gradients)
    if is_cut and isinstance(optimizer, optim.SparseAdam | optim.LBFGS):
        raise TrainingError(
            f"{kind} cannot step a parameter that {norms.mesh} has cut. Leave the parameter out of "
            "the plan, or use another optimizer."
        )
    looks_across = looks_across_parameters(optimizer)
    if looks_across and norms.lacks_parameters:
        raise TrainingError(
            f"{kind}'s update of one parameter depends on the others, as through a norm over all "
            f"of them, and on {norms.mesh} a rank has only some. Turn that off in the optimizer "
            "and call clip_grad_norm_, or use a mesh with only dp."
        )
    return looks_across
