"""Lets a plain optimizer step a sharded model, or refuses if its result would be wrong."""

import weakref
from collections.abc import Iterator

from torch import optim

from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad import tracked
from elastic.frameworks.torch.optim import step_hooks
from elastic.frameworks.torch.optim.probe import update_dependence
from elastic.runtime.grad.model_norms import LocalGradient
from elastic.runtime.optim.probe import UpdateDependence, check_may_step_subset
from elastic.runtime.optim.sharded import ShardedOptimizerBase

# Of each optimizer that has stepped a sharded model.
_dependences: weakref.WeakKeyDictionary[optim.Optimizer, UpdateDependence] = (
    weakref.WeakKeyDictionary()
)


def watch_steps() -> None:
    """Checks and adapts the step of every optimizer that has tracked gradients, from now on."""
    step_hooks.before_step(_before_step)
    step_hooks.after_step(_after_step)


@_compat.never_compiled
def _before_step(optimizer: optim.Optimizer, *_: object) -> None:
    # It has a tracked gradient only for a parameter that was unfrozen, and refuses that itself.
    if isinstance(optimizer, ShardedOptimizerBase):
        return
    first = next(_local_gradients(optimizer), None)
    if first:
        first.model_norms.check_step()
    if optimizer not in _dependences:
        if not first:
            return
        _dependences[optimizer] = _check(optimizer, list(_local_gradients(optimizer)))
    # One that takes norms across parameters needs them tracked, to get plain scalars.
    if _dependences[optimizer] is not UpdateDependence.ALL_PARAMETERS:
        tracked.suspend()


@_compat.never_compiled
def _after_step(optimizer: optim.Optimizer, *_: object) -> None:
    if optimizer in _dependences:
        tracked.release_copies()
        tracked.resume()


def _local_gradients(optimizer: optim.Optimizer) -> Iterator[LocalGradient]:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            gradient = tracked.local_gradient_of(parameter.grad)
            if gradient:
                yield gradient


def _check(optimizer: optim.Optimizer, gradients: list[LocalGradient]) -> UpdateDependence:
    """Returns what the optimizer's update depends on, or raises if it cannot train on the mesh."""
    name = type(optimizer).__name__
    model_norms = gradients[0].model_norms
    mesh = model_norms.mesh
    has_sharded = any(gradient.spec.is_sharded for gradient in gradients)
    if has_sharded and isinstance(optimizer, optim.SparseAdam | optim.LBFGS):
        raise TrainingError(
            f"{name} cannot step a parameter that {mesh} shards. Leave the parameter out of "
            "the plan, or use another optimizer."
        )
    if has_sharded and isinstance(optimizer, optim.Adafactor):
        raise TrainingError(
            f"{name} must see whole parameters, and {mesh} has sharded some. Wrap it in "
            "elastic.ShardedOptimizer, which gathers each for its step."
        )
    if has_sharded:
        # For the script's own FSDP2. Late, since other scripts need not import DTensor.
        from elastic.frameworks.torch.optim import foreach

        foreach.run_on_local_shards()
    dependence = update_dependence(optimizer)
    if model_norms.lacks_parameters:
        check_may_step_subset(optimizer, dependence, mesh)
    return dependence
