"""Makes torch's `GradScaler` work where a rank sees only some of the gradients, or none."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, optim

from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat, transfers
from elastic.frameworks.torch.grad import tracked
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.sharded import ShardedOptimizerBase


def scale_of(scaler: object, mesh: JobMesh) -> float | Tensor:
    """Returns the loss scale, and makes the scaler look for an overflow on the whole mesh."""
    if scaler is None:
        return 1.0
    if not isinstance(scaler, torch.amp.GradScaler):
        raise TrainingError(f"scaler= takes a torch.amp.GradScaler, not a {type(scaler).__name__}.")
    if problem := _compat.problem("scaler="):
        raise TrainingError(problem)
    # On every rank, since a scaler that has scaled nothing refuses to step.
    scale = scaler.scale(torch.ones((), dtype=torch.float32, device=mesh.backend.device))
    _compat.replace_unscale_method(scaler, _UnscaleOnMesh(scaler, mesh, scale))
    return scale.double() if transfers.is_asynchronous(scale.device) else float(scale)


class _UnscaleOnMesh:
    """Stands in for the scaler's method that divides gradients and reports an overflow."""

    def __init__(self, scaler: torch.amp.GradScaler, mesh: JobMesh, scale: Tensor) -> None:
        self._scaler = scaler
        self._mesh = mesh
        # It arrives with the step's wait for the device, where `get_scale` would wait again.
        self._read_scale = transfers.start_reading(scale)
        self._scale_version = _compat.scale_version(scaler)

    def _scale(self) -> float:
        if _compat.scale_version(self._scaler) != self._scale_version:
            return self._scaler.get_scale()
        return float(self._read_scale())

    def __reduce__(self) -> tuple[Any, ...]:
        """Copies as torch's own method: a copy of the scaler is on no mesh."""
        return partial, (_compat.unscale_method(self._scaler), self._scaler)

    def __call__(
        self, optimizer: optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        scaler = self._scaler
        if isinstance(optimizer, ShardedOptimizerBase):
            is_finite = optimizer.unscale_gradients(self._scale())
            return {found_inf.device: found_inf.fill_(not is_finite)}

        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        versions = [tracked.version_of(gradient) for gradient in gradients]
        tracked.suspend()
        # torch cannot unscale a mix of DTensors and tensors.
        local_group = {"params": [_with_local_gradient(parameter) for parameter in parameters]}
        local_optimizer = SimpleNamespace(param_groups=[local_group])
        unscale = _compat.unscale_method(scaler)
        by_device = unscale(scaler, local_optimizer, inv_scale, found_inf, allow_fp16)
        if any(map(tracked.local_gradient_of, gradients)):
            # It equals `inv_scale`, which is not on the host yet.
            scale = torch.tensor(self._scale(), dtype=torch.float64, device="cpu")
            factor = scale.reciprocal().float().item
            for gradient, version in zip(gradients, versions, strict=True):
                tracked.note_scaled(gradient, factor, version)
        tracked.resume()

        flags = [flag.to(found_inf.device) for flag in by_device.values()]
        found_inf = sum(flags, found_inf).reshape(1)
        if self._mesh.sizes.world_size > 1:
            self._mesh.group().all_reduce(found_inf, "max")
        return {found_inf.device: found_inf.reshape(())}


def _with_local_gradient(parameter: Tensor) -> Tensor:
    """Returns the parameter, or for a DTensor a plain tensor whose `grad` is this rank's shard."""
    if parameter.grad is None:
        return parameter
    local = local_of(parameter.grad)
    if local is parameter.grad:
        return parameter
    proxy = local.detach()
    proxy.grad = local.detach()
    return proxy
