"""torch's part in the passes that a script runs over `step.batches`."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.optim import step_hooks
from elastic.frameworks.torch.review.live_objects import LEAVES
from elastic.frameworks.torch.training import batches, nested, seeds
from elastic.frameworks.torch.training.passes import leaves_of
from elastic.runtime.data.sampler import LoadedMicroBatch
from elastic.runtime.grad.sync import note_gradient
from elastic.runtime.job_mesh import JobMesh, seed_on
from elastic.runtime.loop import step_batches
from elastic.runtime.parallel.framework import Hook, package_of


@contextlib.contextmanager
def own_pass(mesh: JobMesh, loaded: LoadedMicroBatch) -> Iterator[Any]:
    """Implements `Backend.own_pass`."""
    _watch_passes()
    device = mesh.backend.device
    with seeds.seeded(seed_on(mesh, loaded.spec.seed), device), LEAVES.around_own_pass(mesh):
        yield batches.on_device(loaded.batch, device)


@functools.cache
def _watch_passes() -> None:
    """Patches the framework, once, so that the script's passes give one process's gradient."""
    step_hooks.before_step(step_batches.check_may_step)
    step_batches.synchronize_last_micro_batch(DistributedDataParallel)
    _scale_backward()
    _unscale_hooks_of_activations()
    if fsdp := sys.modules.get("torch.distributed.fsdp"):
        _synchronize_last_micro_batch_of(fsdp.FSDPModule)


def _scale_backward() -> None:
    """Makes each backward pass scale its loss by the micro-batch's share."""
    original = torch.autograd.backward

    @functools.wraps(original)
    def backward(tensors: Any, *arguments: Any, **keywords: Any) -> None:
        with step_batches.backward_scale() as scale:
            if scale != 1:
                _unscale_hooks(tensors)
                with torch.enable_grad():
                    tensors = nested.map_tensors(lambda loss: loss * scale, tensors)
            original(tensors, *arguments, **keywords)

    torch.autograd.backward = backward


def _unscale_hooks(losses: Any) -> None:
    """Hides that scale from the script's hooks on the leaves that the losses reach."""
    for loss in nested.tensors_in(losses):
        for leaf in leaves_of(loss, has_experts=False):
            table = _compat.gradient_hooks(leaf) or {}
            for key, hook in list(table.items()):
                # Every parameter on the mesh has ours, which does not look at the values.
                is_ours = getattr(hook, "func", None) is note_gradient
                if not (is_ours or isinstance(hook, step_batches.UnscaledHook)):
                    table[key] = step_batches.UnscaledHook(hook)


def _unscale_hooks_of_activations() -> None:
    """Hides it from hooks on activations too.

    The graph leads to no tensor but its leaves, so these are wrapped as they are registered.
    """
    original: Any = torch.Tensor.register_hook

    @functools.wraps(original)
    def register_hook(tensor: torch.Tensor, hook: Hook) -> Any:
        is_in_step = step_batches.StepBatches.current is not None
        if is_in_step and not tensor.is_leaf and package_of(hook) not in ("elastic", "torch"):
            hook = step_batches.UnscaledHook(hook)
        return original(tensor, hook)

    torch.Tensor.register_hook = register_hook  # type: ignore[method-assign]


def _synchronize_last_micro_batch_of(fully_sharded: Any) -> None:
    """Makes FSDP2 reduce in this rank's last micro-batch, whatever the script asks for."""
    original = fully_sharded.set_requires_gradient_sync

    @functools.wraps(original)
    def set_sync(module: Any, requires_gradient_sync: bool, **keywords: Any) -> None:
        original(
            module, requires_gradient_sync or step_batches.is_in_last_micro_batch(), **keywords
        )

    fully_sharded.set_requires_gradient_sync = set_sync
