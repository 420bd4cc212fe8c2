"""An optimizer's own `grad_clip`, by norms over the whole mesh and not over one rank's share."""

import math
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle.grad import autograd, calls, slots, tracked
from elastic.frameworks.paddle.grad.tracked import TrackedGradient
from elastic.runtime.grad.model_norms import ModelNorms
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.grad.views import scale


def needs_whole_mesh(clip: object) -> bool:
    if clip is None or type(clip) is nn.ClipGradByValue:
        return False
    if type(clip) not in (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm):
        raise TrainingError(
            f"{type(clip).__name__} would see only this rank's share of the gradients. Use "
            "ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue or max_grad_norm."
        )
    return True


def clip_shards(grad_sync: GradSync, how: Any, parameters: Sequence[Tensor], groups: int) -> None:
    """Clips one of that many groups of a `ShardedOptimizer`. Every rank calls it."""
    clipped = [
        parameter
        for parameter in parameters
        if _is_clipped(parameter) and autograd.has_gradient(parameter)
    ]
    views = [autograd.placeholder_view(parameter) for parameter in clipped]
    norms = {
        parameter: view.norms(2.0)[0] if view else _local_norm(parameter)
        for parameter, view in zip(clipped, views, strict=True)
    }
    factors = _factors(how, norms, grad_sync.model_norms, groups)
    for parameter, view in zip(clipped, views, strict=True):
        if view:
            view.change(scale(factors[parameter]))
        else:
            autograd.scaled(autograd.local_gradient(parameter), factors[parameter])


def clip_parts(
    how: Any, pairs: list[tuple[Tensor, Tensor]], model_norms: ModelNorms, groups: int
) -> list[tuple[Tensor, Tensor]]:
    """Does the work of `how(pairs)`, for one of that many groups of a plain optimizer."""
    used = {parameter: gradient for parameter, gradient in pairs if gradient is not None}
    norms = {parameter: _whole_norm(parameter) for parameter in used if _is_clipped(parameter)}
    for parameter, factor in _factors(how, norms, model_norms, groups).items():
        if factor == 1:
            continue
        gradient = used[parameter]
        slot = slots.find(parameter)
        # As in Paddle, which changes `grad` itself only in this case.
        if type(how) is nn.ClipGradByGlobalNorm and gradient.is_dense() and gradient.ndim:
            autograd.scaled(gradient, factor)
            if slot and slot.local:
                tracked.note_change(slot.local, factor)
        else:
            used[parameter] = paddle.scale(gradient, factor)
    return list(used.items())


def _is_clipped(parameter: Tensor) -> bool:
    return getattr(parameter, "need_clip", True) and not parameter.stop_gradient


def _local_norm(parameter: Tensor) -> float:
    return math.sqrt(autograd.power_sums([autograd.local_gradient(parameter)], 2.0)[0])


def _whole_norm(parameter: Tensor) -> float:
    slot = slots.find(parameter)
    if not (slot and slot.local and slot.spec.is_sharded):
        return _local_norm(parameter)
    if slot.local.norm is not None:
        return slot.local.norm
    wide = autograd.widened(autograd.local_gradient(parameter))
    return float(calls.plain_of(TrackedGradient(wide, (slot.local,)).norm()))


def _factors(
    how: Any, norms: dict[Tensor, float], model_norms: ModelNorms, groups: int
) -> dict[Tensor, float]:
    """From the norm of each of this rank's gradients in a group, returns what to scale it by."""
    most = how.clip_norm
    if type(how) is nn.ClipGradByNorm:
        return {parameter: most / max(norm, most) for parameter, norm in norms.items()}
    own = {}
    outside = []
    for parameter, norm in norms.items():
        if slot := slots.find(parameter):
            own[slot.spec.number] = norm
        else:
            outside.append(norm)
    of_model = list(own.values())
    if model_norms.lacks_parameters:
        of_model = model_norms.gather_selection(
            own,
            # The ranks can pair their groups only by their order, so the counts must agree.
            purpose=f"clipping one of {groups} groups to {most}",
            problem=(
                f"on {model_norms.mesh} ClipGradByGlobalNorm needs every rank, and the others have "
                "not joined in. Give all ranks the same optimizers and groups, even empty ones."
            ),
        )
    return dict.fromkeys(norms, most / max(math.hypot(*of_model, *outside), most))
