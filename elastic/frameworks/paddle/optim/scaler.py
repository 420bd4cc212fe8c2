"""Paddle's `GradScaler` on a mesh, where a rank sees only some of the gradients, or none."""

from functools import partial
from typing import Any

import paddle

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.sharded import ShardedOptimizerBase


def scale_of(scaler: Any, mesh: JobMesh) -> float:
    """From now on the scaler looks for an overflow on the whole mesh."""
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
    return float(scaler.scale(paddle.ones([1], "float32")).sum())


def _step(scaler: Any, method: Any, optimizer: Any, *arguments: Any, **keywords: Any) -> Any:
    result = method(scaler, optimizer, *arguments, **keywords)
    # After an overflow the scaler has not called the optimizer's step, which does this.
    if isinstance(optimizer, ShardedOptimizerBase):
        optimizer._use_up()
    return result


def _unscale(scaler: Any, mesh: JobMesh, optimizer: Any) -> None:
    if not scaler.is_enable():
        return
    if isinstance(optimizer, ShardedOptimizerBase):
        if not _compat.mark_as_unscaled(scaler, optimizer):
            raise TrainingError("these gradients are unscaled already. Call scaler.update() first.")
        overflowed = not optimizer._unscale(_compat.loss_scale(scaler))
        _compat.set_overflow(scaler, paddle.to_tensor([overflowed]))
        return
    found = _compat.unscale_as_paddle_does(scaler, optimizer)
    if mesh.sizes.world_size > 1:
        mesh.group().all_reduce(anywhere := found.astype("int32"), "max")
        _compat.set_overflow(scaler, anywhere.astype("bool"))
