"""Applies an optimizer's `grad_clip` by norms over the whole mesh, and not one rank's shards."""

import math
from collections.abc import Sequence
from typing import TypeAlias

import paddle
from paddle import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle.grad import autograd, calls, slots
from elastic.frameworks.paddle.grad.tracked import TrackedGradient
from elastic.runtime.grad.model_norms import ModelNorms
from elastic.runtime.grad.views import scale

NormClip: TypeAlias = nn.ClipGradByGlobalNorm | nn.ClipGradByNorm


def needs_whole_mesh(clip: object) -> bool:
    """Returns whether a `grad_clip` goes by norms. Raises for one of the script's own class."""
    if clip is None or type(clip) is nn.ClipGradByValue:
        return False
    if type(clip) not in (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm):
        raise TrainingError(
            f"{type(clip).__name__} would see only this rank's shard of the gradients. Use "
            "ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue or max_grad_norm."
        )
    return True


def clip_sharded(
    clip: NormClip, parameters: Sequence[Tensor], model_norms: ModelNorms, *, num_groups: int
) -> None:
    """Clips one parameter group of a `ShardedOptimizer`. Every rank calls it."""
    views = {
        parameter: autograd.placeholder_view(parameter)
        for parameter in parameters
        if _is_clipped(parameter) and autograd.has_gradient(parameter)
    }
    local = _local_norms([parameter for parameter, view in views.items() if not view])
    norms = {
        parameter: view.norm(2.0) if view else local[parameter] for parameter, view in views.items()
    }
    factors = _factors(clip, norms, model_norms, num_groups=num_groups)
    for parameter, view in views.items():
        if view:
            view.change(scale(factors[parameter]))
        else:
            autograd.scale_in_place(autograd.local_gradient(parameter), factors[parameter])


def clip_plain(
    clip: NormClip, pairs: list[tuple[Tensor, Tensor]], model_norms: ModelNorms, *, num_groups: int
) -> list[tuple[Tensor, Tensor]]:
    """Does the work of `clip(pairs)`, for one parameter group of a plain optimizer."""
    gradients = {parameter: gradient for parameter, gradient in pairs if gradient is not None}
    sharded = {parameter: _sharded_norm(parameter) for parameter in filter(_is_clipped, gradients)}
    local = _local_norms([parameter for parameter, norm in sharded.items() if norm is None])
    norms = {
        parameter: local[parameter] if norm is None else norm for parameter, norm in sharded.items()
    }
    for parameter, factor in _factors(clip, norms, model_norms, num_groups=num_groups).items():
        if factor == 1:
            continue
        gradient = gradients[parameter]
        # As in Paddle, which changes `grad` itself only in this case.
        if type(clip) is nn.ClipGradByGlobalNorm and gradient.is_dense() and gradient.ndim:
            autograd.scale_in_place(gradient, factor)
            slot = slots.find(parameter)
            if slot:
                slot.note_change(factor)
        else:
            gradients[parameter] = paddle.scale(gradient, factor)
    return list(gradients.items())


def _is_clipped(parameter: Tensor) -> bool:
    return getattr(parameter, "need_clip", True) and not parameter.stop_gradient


def _local_norms(parameters: Sequence[Tensor]) -> dict[Tensor, float]:
    """Returns the norms of their gradients, with one wait for the device."""
    squares = autograd.power_sums(list(map(autograd.local_gradient, parameters)), 2.0)
    return dict(zip(parameters, map(math.sqrt, squares), strict=True))


def _sharded_norm(parameter: Tensor) -> float | None:
    """Returns the whole gradient's norm, or None if this rank has all of it."""
    slot = slots.find(parameter)
    if not (slot and slot.local and slot.spec.is_sharded):
        return None
    if slot.local.norm is not None:
        return slot.local.norm
    wide = autograd.widened(autograd.local_gradient(parameter))
    return float(calls.plain_of(TrackedGradient(wide, (slot.local,)).norm()))


def _factors(
    clip: NormClip, norms: dict[Tensor, float], model_norms: ModelNorms, *, num_groups: int
) -> dict[Tensor, float]:
    """Takes the norm of each of this rank's gradients in a group, and returns its factor."""
    max_norm = clip.clip_norm
    if type(clip) is nn.ClipGradByNorm:
        return {parameter: max_norm / max(norm, max_norm) for parameter, norm in norms.items()}

    by_number = {}
    outside_model = []
    for parameter, norm in norms.items():
        slot = slots.find(parameter)
        if slot:
            by_number[slot.spec.number] = norm
        else:
            outside_model.append(norm)
    of_model = list(by_number.values())
    if model_norms.lacks_parameters:
        of_model = model_norms.gather_selection(
            by_number,
            # The ranks can pair their groups only by their order, so the counts must agree.
            purpose=f"clipping one of {num_groups} groups to {max_norm}",
            problem=(
                f"on {model_norms.mesh} ClipGradByGlobalNorm needs every rank, and the others have "
                "not joined in. Give all ranks the same optimizers and groups, even empty ones."
            ),
        )
    total = math.hypot(*of_model, *outside_model)
    return dict.fromkeys(norms, max_norm / max(total, max_norm))
