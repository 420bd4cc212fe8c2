"""Paddle's `GradScaler` on a mesh, where a rank sees only some of the gradients, or none."""

from functools import partial
from typing import Any

import paddle
from paddle.amp.grad_scaler import AmpScaler, OptimizerState

from elastic.runtime.errors import TrainingError
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.sharded_step import ShardedStep


def scale_of(scaler: Any, mesh: JobMesh) -> float:
    """From now on the scaler looks for an overflow on the whole mesh."""
    if scaler is None:
        return 1.0
    if not isinstance(scaler, AmpScaler):
        raise TrainingError(
            f"scaler= takes a paddle.amp.GradScaler, not a {type(scaler).__name__}."
        )
    # The methods that `fleet.distributed_scaler` replaces. The second does not call the first.
    vars(scaler).update(dict.fromkeys(("_unscale", "unscale_"), partial(_unscale, scaler, mesh)))
    vars(scaler)["_update"] = partial(_update, scaler)
    return float(scaler.scale(paddle.ones([1], "float32")).sum())


def _update(scaler: Any) -> None:
    """After an overflow Paddle calls `float` on a scale of shape [1], which NumPy 2.4 refuses."""
    if not scaler.is_enable():
        return
    shape, scaler._scale = scaler._scale.shape, scaler._scale.reshape([])
    try:
        type(scaler)._update(scaler)
    finally:
        scaler._scale = scaler._scale.reshape(shape)


def _unscale(scaler: Any, mesh: JobMesh, optimizer: Any) -> None:
    if not scaler.is_enable():
        return
    if isinstance(optimizer, ShardedStep):
        state = scaler._optimizer_states[id(optimizer)]
        if state["state"] is not OptimizerState.INIT:
            raise TrainingError("these gradients are unscaled already. Call scaler.update() first.")
        state["state"] = OptimizerState.UNSCALED
        if overflowed := not optimizer._unscale(float(scaler._scale.item())):
            # The scaler will not call `step`, which uses them up.
            optimizer.clear_grad()  # type: ignore[attr-defined]
        scaler._found_inf = paddle.to_tensor([overflowed])
        return
    type(scaler)._unscale(scaler, optimizer)
    if mesh.sizes.world_size > 1:
        mesh.group().all_reduce(found := scaler._found_inf.astype("int32"), "max")
        scaler._found_inf = found.astype("bool")
