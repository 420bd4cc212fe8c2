"""Forward passes for `job.evaluate`, after which the model is as it was."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle import Tensor, nn

from elastic.frameworks.paddle import _compat, arrays, devices
from elastic.frameworks.paddle.grad import autograd
from elastic.frameworks.paddle.grad.data_parallel import check_is_layer
from elastic.frameworks.paddle.grad.sync import PaddleGradSync
from elastic.frameworks.paddle.state import layers
from elastic.frameworks.paddle.training import batches, seeds
from elastic.frameworks.paddle.training.loss import objective_of
from elastic.runtime.backend import LoadedMicroBatch, LossFunction
from elastic.runtime.job_mesh import JobMesh, seed_on


class PaddleEvaluator:
    def __init__(self, mesh: JobMesh, model: nn.Layer, loss_fn: LossFunction | None) -> None:
        check_is_layer(model, mesh)
        # One that is on no mesh, such as an average of the weights, runs as it is.
        found = PaddleGradSync.find(model)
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
            paddle.no_grad(),
            seeds.seeded(seed, self._device),
            _in_eval_mode(self._model),
            _first_ranks_buffers(self._model, self._mesh),
            self._objective.in_force(),
        ):
            yield
        if self._review:
            self._review.merge_tables()

    def measure(self, loaded: LoadedMicroBatch, counts: bool) -> tuple[Any] | None:
        batch = batches.on_device(loaded.batch, self._device)

        def run() -> Any:
            return self._objective.run(self._model, batch)

        with seeds.seeded(seed_on(self._mesh, loaded.spec.seed), self._device):
            output = self._pipeline.pass_on(run, counts) if self._pipeline else run()
            if self._pipeline and self._mesh.next_stage is not None:
                return None
            return (self._objective.measure(output, batch),)


@contextlib.contextmanager
def _in_eval_mode(model: nn.Layer) -> Iterator[None]:
    modes = [(layer, layer.training) for layer in model.sublayers(include_self=True)]
    with _compat.keeping_train_mode():
        model.eval()
        try:
            yield
        finally:
            # A layer's own `train` may do more than set the flag, such as unmerge an adapter.
            for layer, mode in modes:
                if layer.training != mode:
                    layer.train() if mode else layer.eval()


@contextlib.contextmanager
def _first_ranks_buffers(model: nn.Layer, mesh: JobMesh) -> Iterator[None]:
    """Those that a checkpoint would hold. The others are caches, which the model may rebuild."""
    kept = [
        (owner, name, buffer, buffer.detach().clone())
        for owner, name, buffer in layers.buffers(model)
        if _compat.is_persistable(owner, name) and buffer.size and buffer.is_contiguous()
    ]
    try:
        for _, _, buffer, _ in kept if mesh.data_size > 1 else ():
            if devices.device_of(buffer) == mesh.backend.device:
                mesh.group("dp", "sharding").broadcast(_compat.alias(buffer), 0)
        yield
    finally:
        for owner, name, buffer, values in kept:
            # Through a view, since a backward pass that is still to come may have saved it.
            arrays.assign(_compat.alias(buffer), values)
            layers.put_back(owner, name, buffer)
