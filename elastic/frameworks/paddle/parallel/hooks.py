"""Wraps the script's gradient hooks on parameters whose gradient is sharded or a partial sum."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from paddle import Tensor

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.runtime.parallel import gradient_hooks
from elastic.runtime.parallel.framework import Hook, package_of
from elastic.runtime.parallel.gradient_hooks import HookRegistry, RegisteredHook
from elastic.runtime.parallel.param_sharding import ParamSharding
from elastic.runtime.parallel.placement import ParamPlacement

_PROBES = "_elastic_hook_probes"


def check_has_none_yet(placements: Sequence[ParamPlacement], sp: int) -> None:
    """Refuses hooks from before `parallelize`, which Paddle keeps where nothing can wrap them."""
    for placement in placements:
        is_sharded = placement.tp_split or placement.is_expert
        # With sp, a rank's gradient is from only some of the tokens.
        if (is_sharded or sp > 1 or len(placement.stages) > 1) and _has_had_a_hook(
            placement.original
        ):
            raise TrainingError(
                f"{placement.names[0]} has a gradient hook, which would get only this rank's part "
                "of the gradient. Register it after elastic.parallelize."
            )


def show_whole_gradients(shardings: Mapping[Tensor, ParamSharding], registry: HookRegistry) -> None:
    """Makes the hooks that are registered from now on get whole gradients."""
    for parameter, sharding in shardings.items():
        if gradient_hooks.needs_wrapping(sharding):
            vars(parameter)["register_hook"] = _RegisterHook(parameter, sharding, registry)


def _has_had_a_hook(parameter: Any) -> bool:
    """Whether the script has ever hooked it. Counting the hooks counts as one too."""
    # A frozen one takes no hook.
    is_frozen = parameter.stop_gradient
    parameter.stop_gradient = False
    count = _compat.count_gradient_hooks(parameter)
    parameter.stop_gradient = is_frozen
    earlier_probes = getattr(parameter, _PROBES, 0)
    setattr(parameter, _PROBES, earlier_probes + 1)
    return count > earlier_probes


class _RegisterHook:
    """Replaces one parameter's `register_hook`."""

    def __init__(self, parameter: Tensor, sharding: ParamSharding, registry: HookRegistry) -> None:
        # The collector cannot see what a parameter holds.
        self._parameter = weakref.ref(parameter)
        self._sharding = sharding
        self._registry = registry

    def __deepcopy__(self, _: object) -> None:
        """Paddle's copy of a parameter goes through its attributes, and then drops them."""

    def __call__(self, hook: Hook) -> Any:
        parameter: Any = self._parameter()
        if package_of(hook) != "elastic":
            hook = partial(_on_gradient, self._registry.announce(self._sharding, hook))
        return type(parameter).register_hook(parameter, hook)


def _on_gradient(registered: RegisteredHook, gradient: Tensor) -> Any:
    # A sparse gradient has other rows on each rank.
    if not gradient.is_dense():
        changed = registered.hook(gradient)
        if changed is not None and changed is not gradient:
            registered.registry.refuse(
                f"the gradient hook {registered.name} replaces the sparse gradient of "
                f"{registered.sharding.name}, of which a rank has only a term on "
                f"{registered.registry.mesh}. Make the embedding with sparse=False."
            )
        return changed
    if not registered.gets_whole():
        return registered.call(gradient)
    return gradient_hooks.call_on_whole(registered.sharding, registered.call, gradient)
