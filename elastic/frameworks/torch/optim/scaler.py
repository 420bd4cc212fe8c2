"""torch's `GradScaler` on a mesh, where a rank sees only some of the gradients, or none."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad import tracked
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.optim.sharded import ShardedOptimizerBase


def scale_of(scaler: Any, mesh: JobMesh) -> float:
    """From now on the scaler looks for an overflow on the whole mesh."""
    if scaler is None:
        return 1.0
    if not isinstance(scaler, torch.amp.GradScaler):
        raise TrainingError(f"scaler= takes a torch.amp.GradScaler, not a {type(scaler).__name__}.")
    if problem := _compat.problem("scaler="):
        raise TrainingError(problem)
    _compat.replace_unscale_method(scaler, _Unscale(scaler, mesh))
    # On every rank, since a scaler that has scaled nothing refuses to step.
    return float(scaler.scale(torch.ones((), dtype=torch.float32, device=mesh.backend.device)))


class _Unscale:
    def __init__(self, scaler: Any, mesh: JobMesh) -> None:
        self._scaler = scaler
        self._mesh = mesh

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the scaler is on no mesh."""
        return partial, (_compat.unscale_method(self._scaler), self._scaler)

    def __call__(
        self, optimizer: Any, inverse: Tensor, found: Tensor, allows_half: bool
    ) -> dict[torch.device, Tensor]:
        scaler = self._scaler
        if isinstance(optimizer, ShardedOptimizerBase):
            return {found.device: found.fill_(not optimizer._unscale(scaler.get_scale()))}
        given = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        gradients = [parameter.grad for parameter in given if parameter.grad is not None]
        versions = list(map(tracked.version_of, gradients))
        tracked.suspend()
        parameters = list(map(_with_local_gradient, given))
        own = SimpleNamespace(param_groups=[{"params": parameters}])
        flags = _compat.unscale_method(scaler)(scaler, own, inverse, found, allows_half)
        factor = float(inverse)
        for gradient, version in zip(gradients, versions, strict=True):
            tracked.note_scaled(gradient, factor, version)
        tracked.resume()
        found = sum((flag.to(found.device) for flag in flags.values()), found).reshape(1)
        if self._mesh.sizes.world_size > 1:
            self._mesh.group().all_reduce(found, "max")
        return {found.device: found.reshape(())}


def _with_local_gradient(parameter: Tensor) -> Tensor:
    """torch cannot unscale a mix of DTensors and tensors."""
    if parameter.grad is None or (local := local_of(parameter.grad)) is parameter.grad:
        return parameter
    proxy = local.detach()
    proxy.grad = local.detach()
    return proxy
