"""Finds the torch modules whose running statistics are merged, and keeps DDP away from those."""

import functools
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.review.operations import has_plain_memory
from elastic.runtime.review.batch_norms import BatchNorm

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_INSTANCE_NORMS = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)

_merged: weakref.WeakSet[nn.Module] = weakref.WeakSet()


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
            _merged.add(module)
            _patch_ddp()
            # An instance norm has the count too, but never raises it.
            attributes = STATISTICS[:2] if isinstance(module, _INSTANCE_NORMS) else STATISTICS
            yield path, BatchNorm(module, attributes, mean.numel(), partial(_decay_of, module))


def _decay_of(module: Any) -> float | None:
    if module.momentum is None:
        return 1.0 if isinstance(module, _INSTANCE_NORMS) else None
    return 1 - float(module.momentum)


@functools.cache
def _patch_ddp() -> None:
    """Leaves merged statistics out of DDP's broadcast, which would overwrite a rank's terms."""
    original = DistributedDataParallel.will_sync_module_buffers

    @functools.wraps(original)
    def will_sync_module_buffers(wrapper: DistributedDataParallel) -> bool:
        if not original(wrapper):  # type: ignore[no-untyped-call]
            return False
        ignored = wrapper.parameters_to_ignore
        for path, module in wrapper.module.named_modules():
            if module in _merged:
                ignored.update(f"{path}.{name}".removeprefix(".") for name in STATISTICS)
        # DDP cannot broadcast an empty list.
        return any(name not in ignored for name, _ in wrapper.module.named_buffers())

    patched = _compat.never_compiled(will_sync_module_buffers)
    DistributedDataParallel.will_sync_module_buffers = patched  # type: ignore[method-assign]
