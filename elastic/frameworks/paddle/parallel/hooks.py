"""The script's gradient hooks on a parameter of whose gradient a rank has only a part."""

import weakref
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from paddle import Tensor

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.runtime.parallel import gradient_hooks
from elastic.runtime.parallel.framework import Hook, package_of
from elastic.runtime.parallel.gradient_hooks import HookRegistry, Registration
from elastic.runtime.parallel.param_sharding import ParamSharding
from elastic.runtime.parallel.placement import ParamPlacement

_PROBES = "_elastic_hook_probes"


def check_has_none_yet(placements: Sequence[ParamPlacement], sp: int) -> None:
    """Paddle keeps hooks where nothing can wrap them, so an earlier one would get only a part."""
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
    for parameter, sharding in shardings.items():
        if gradient_hooks.needs_wrapping(sharding):
            vars(parameter)["register_hook"] = _RegisterHook(parameter, sharding, registry)


def _has_had_a_hook(parameter: Any) -> bool:
    # A frozen one takes no hook.
    is_frozen = parameter.stop_gradient
    parameter.stop_gradient = False
    count = _compat.count_gradient_hooks(parameter)
    parameter.stop_gradient = is_frozen
    earlier_probes = getattr(parameter, _PROBES, 0)
    setattr(parameter, _PROBES, earlier_probes + 1)
    return count > earlier_probes


class _RegisterHook:
    """In place of one parameter's method."""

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


def _on_gradient(registration: Registration, gradient: Tensor) -> Any:
    # A sparse gradient has other rows on each rank.
    if not gradient.is_dense():
        changed = registration.hook(gradient)
        if changed is not None and changed is not gradient:
            registration.registry.refuse(
                f"the gradient hook {registration.name} replaces the sparse gradient of "
                f"{registration.sharding.name}, of which a rank has only a term on "
                f"{registration.registry.mesh}. Make the embedding with sparse=False."
            )
        return changed
    if not registration.gets_whole():
        return registration.call(gradient)
    return gradient_hooks.call_on_whole(registration.sharding, registration.call, gradient)
