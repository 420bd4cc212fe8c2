"""Finds torch's batch norms and spectral norms, and keeps DDP away from their buffers."""

import functools
import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.review.operations import has_plain_memory
from elastic.runtime.review.batch_norms import BatchNorm
from elastic.runtime.review.spectral_norms import SpectralNorm

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)

# By module, the names of the buffers that we merge.
_merged: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


def batch_norms_in(model: nn.Module, device: torch.device) -> Iterator[tuple[str, BatchNorm]]:
    """Yields the model's norms that keep statistics on that device, each after its path."""
    for path, module in model.named_modules():
        buffers = _compat.own_buffers(module)
        mean = buffers.get("running_mean")
        # SyncBatchNorm's are the same on all ranks already.
        if mean is None or isinstance(module, nn.SyncBatchNorm):
            continue
        is_norm = hasattr(module, "momentum") and buffers.keys() >= set(STATISTICS)
        if is_norm and has_plain_memory(mean) and mean.device.type == device.type:
            _keep_from_ddp(module, STATISTICS)
            # An instance norm has the count too, but never raises it.
            attributes = STATISTICS[:2] if isinstance(module, _INSTANCE_NORMS) else STATISTICS
            yield path, BatchNorm(module, attributes, mean.numel(), partial(_decay_of, module))


def spectral_norms_in(model: nn.Module) -> Iterator[SpectralNorm]:
    """Yields torch's two kinds: a parametrization, and a hook."""
    for name, module in model.named_modules():
        before_forward = _compat.hook_tables(module)[0].values()
        settings: Any
        for settings in (module, *before_forward):
            is_torchs = type(settings).__module__.startswith("torch.nn.utils.")
            if not (is_torchs and hasattr(settings, "n_power_iterations")):
                continue
            buffers = list(_compat.own_buffers(module))
            if settings is not module:
                buffers = [f"{settings.name}_{vector}" for vector in "uv"]
            _keep_from_ddp(module, buffers)
            yield SpectralNorm(
                name=name or "the model",
                module=weakref.ref(module),
                settings=weakref.ref(settings),
                vector_names=buffers,
                never_compiled=_compat.never_compiled,
            )


def _decay_of(module: Any) -> float | None:
    if module.momentum is None:
        return 1.0 if isinstance(module, _INSTANCE_NORMS) else None
    return 1 - float(module.momentum)


def _keep_from_ddp(module: nn.Module, buffers: Iterable[str]) -> None:
    _merged.setdefault(module, set()).update(buffers)
    _patch_ddp()


@functools.cache
def _patch_ddp() -> None:
    """Leaves merged buffers out of DDP's broadcast, which would overwrite a rank's terms."""
    original = DistributedDataParallel.will_sync_module_buffers

    @functools.wraps(original)
    def will_sync_module_buffers(wrapper: DistributedDataParallel) -> bool:
        if not original(wrapper):  # type: ignore[no-untyped-call]
            return False
        ignored = wrapper.parameters_to_ignore
        for path, module in wrapper.module.named_modules():
            ignored.update(f"{path}.{name}".removeprefix(".") for name in _merged.get(module, ()))
        # DDP cannot broadcast an empty list.
        return any(name not in ignored for name, _ in wrapper.module.named_buffers())

    patched = _compat.never_compiled(will_sync_module_buffers)
    DistributedDataParallel.will_sync_module_buffers = patched  # type: ignore[method-assign]
