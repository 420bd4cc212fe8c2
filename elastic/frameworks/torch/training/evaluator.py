"""Forward passes for `job.evaluate`, after which the model is as it was."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.compile import sharing
from elastic.frameworks.torch.grad import autograd
from elastic.frameworks.torch.grad.data_parallel import check_is_module
from elastic.frameworks.torch.grad.sync import TorchGradSync
from elastic.frameworks.torch.state import tensors
from elastic.frameworks.torch.training import batches, seeds
from elastic.frameworks.torch.training.loss import objective_of
from elastic.runtime.backend import LoadedMicroBatch, LossFunction
from elastic.runtime.job_mesh import JobMesh, seed_on


class TorchEvaluator:
    def __init__(self, mesh: JobMesh, model: nn.Module, loss_fn: LossFunction | None) -> None:
        check_is_module(model, mesh)
        # One that is on no mesh, such as an average of the weights, runs as it is.
        found = TorchGradSync.find(model)
        cuts = found.parallel_context if found else None
        self._review = found.review if found else None
        self._mesh = mesh
        self._model = model
        self._device = mesh.backend.device
        self._objective = objective_of(model, cuts, loss_fn)
        self._pipeline = cuts and cuts.pipeline
        self.weight = self._objective.weight

    def doubles(self, values: Sequence[float]) -> Tensor:
        return autograd.float64_tensor(values, self._device)

    @contextlib.contextmanager
    def in_force(self, seed: int) -> Iterator[None]:
        with (
            sharing.shared(self._mesh, self._model),
            torch.no_grad(),
            seeds.seeded(seed, self._device),
            _in_eval_mode(self._model),
            wrappers_kept(self._model),
            _first_ranks_buffers(self._model, self._mesh),
            self._objective.in_force(),
        ):
            try:
                yield
            finally:
                # These casts lead to no gradient.
                torch.clear_autocast_cache()
        if self._review:
            self._review.merge_tables()

    def measure(self, loaded: LoadedMicroBatch, counts: bool) -> tuple[Any] | None:
        batch = batches.on_device(loaded.batch, self._device)
        torch.clear_autocast_cache()

        def run() -> Any:
            return self._objective.run(self._model, batch)

        with seeds.seeded(seed_on(self._mesh, loaded.spec.seed), self._device):
            output = self._pipeline.pass_on(run, counts) if self._pipeline else run()
            if self._pipeline and self._mesh.next_stage is not None:
                return None
            return (self._objective.measure(output, batch),)


@contextlib.contextmanager
def _in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    model.eval()
    try:
        yield
    finally:
        # A module's own `train` may do more than set the flag, such as unmerge an adapter.
        for module, mode in modes:
            if module.training != mode:
                module.train(mode)


@contextlib.contextmanager
def wrappers_kept(model: nn.Module) -> Iterator[None]:
    """DDP would forget to share its buffers, and FSDP2 would keep whole weights that go stale."""
    wrappers = [it for it in model.modules() if isinstance(it, DistributedDataParallel)]
    before = [wrapper.require_forward_param_sync for wrapper in wrappers]
    try:
        yield
    finally:
        for wrapper, syncs in zip(wrappers, before, strict=True):
            wrapper.require_forward_param_sync = syncs
        for module in model.modules():
            if _compat.is_fully_sharded(module):
                type(module).reshard(module)  # type: ignore[attr-defined]


@contextlib.contextmanager
def _first_ranks_buffers(model: nn.Module, mesh: JobMesh) -> Iterator[None]:
    """Those that a checkpoint would hold. The others are caches, which the model may rebuild."""
    kept = [
        (owner, name, buffer, buffer.clone())
        for owner in model.modules()
        for name, buffer in owner.named_buffers(recurse=False)
        if name not in _compat.non_persistent_buffers(owner)
    ]
    try:
        for _, _, buffer, _ in kept if mesh.data_size > 1 else ():
            if tensors.local_of(buffer) is buffer and buffer.device == mesh.backend.device:
                mesh.group("dp", "sharding").broadcast(buffer.data, 0)
        yield
    finally:
        for owner, name, buffer, values in kept:
            # Through `data`, since a backward pass that is still to come may have saved it.
            buffer.data.copy_(values)
            _compat.own_buffers(owner)[name] = buffer
