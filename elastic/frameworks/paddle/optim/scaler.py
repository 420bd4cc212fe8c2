"""Makes Paddle's `GradScaler` work where a rank sees only some of the gradients, or none."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle.amp import GradScaler

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.sharded import ShardedOptimizerBase


def scale_of(scaler: GradScaler | None, mesh: JobMesh) -> float | paddle.Tensor:
    """Returns the loss scale, and makes the scaler look for an overflow on the whole mesh."""
    if scaler is None:
        return 1.0
    if problem := _compat.problem("scaler="):
        raise TrainingError(problem)
    if not _compat.is_scaler(scaler):
        raise TrainingError(
            f"scaler= takes a paddle.amp.GradScaler, not a {type(scaler).__name__}."
        )
    _compat.replace_unscale(scaler, partial(_unscale, scaler, mesh))
    for name in ("step", "minimize"):
        setattr(scaler, name, partial(_step, scaler, getattr(type(scaler), name)))
    scale = scaler.scale(paddle.ones([1], "float32")).sum()
    # Reading it from a device would be a wait.
    return float(scale) if scale.place.is_cpu_place() else scale.astype("float64")


def _step(
    scaler: GradScaler, method: Callable[..., Any], optimizer: object, *args: Any, **kwargs: Any
) -> Any:
    result = method(scaler, optimizer, *args, **kwargs)
    # After an overflow the scaler has not called the optimizer's step, which does this.
    if isinstance(optimizer, ShardedOptimizerBase):
        optimizer.consume_gradients()
    return result


def _unscale(scaler: GradScaler, mesh: JobMesh, optimizer: object) -> None:
    if not scaler.is_enable():
        return
    if isinstance(optimizer, ShardedOptimizerBase):
        if not _compat.mark_as_unscaled(scaler, optimizer):
            raise TrainingError("these gradients are unscaled already. Call scaler.update() first.")
        is_finite = optimizer.unscale_gradients(_compat.loss_scale(scaler))
        _compat.set_overflow(scaler, paddle.to_tensor([not is_finite]))
        return
    found_inf = _compat.unscale_as_paddle_does(scaler, optimizer)
    if mesh.sizes.world_size > 1:
        on_any_rank = found_inf.astype("int32")
        mesh.group().all_reduce(on_any_rank, "max")
        _compat.set_overflow(scaler, on_any_rank.astype("bool"))
