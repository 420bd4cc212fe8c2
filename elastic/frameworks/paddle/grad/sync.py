"""Attaches a `GradSync` to a Paddle model, with the hooks that tell it of each backward pass."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import DataParallel, Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.grad import autograd, slots
from elastic.frameworks.paddle.grad.backward_end import BACKWARD_END, watch_backward
from elastic.frameworks.paddle.optim import plain
from elastic.frameworks.paddle.review.live_objects import LEAVES
from elastic.frameworks.paddle.review.model import PaddleModel
from elastic.frameworks.paddle.review.repeated_calls import ModelCall
from elastic.frameworks.paddle.state import export, layers
from elastic.frameworks.paddle.training import nested
from elastic.runtime.export.shard_sizes import Weight
from elastic.runtime.grad.model_norms import LateSquares
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sync import MODEL_ATTRIBUTE, GradSync
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop import step_batches
from elastic.runtime.review.review import Review


class PaddleGradSync(GradSync):
    """Learns of a script's own backward pass from hooks on the model's outputs and parameters."""

    def __init__(
        self,
        model: nn.Layer,
        mesh: JobMesh,
        specs: dict[Tensor, ParamSpec],
        num_params: int,
        *,
        absent: Sequence[Weight] = (),
    ) -> None:
        """Attaches itself to the model. `absent` are the parameters that only other ranks hold."""
        super().__init__(autograd, model, specs=specs, mesh=mesh, num_params=num_params)
        names = {parameter: name for name, parameter in model.named_parameters()}
        # This keeps them alive.
        self.slots = {
            parameter: slots.add(
                parameter,
                name=names.get(parameter, parameter.name),
                spec=spec,
                model_norms=self.model_norms,
            )
            for parameter, spec in specs.items()
        }
        for table in _sparse_tables(model) & self.slots.keys():
            self.slots[table].is_sparse_table = specs[table].stages == 1
        _make_sharded_tables_dense(model, specs)
        watch_backward()
        if mesh.sizes.world_size > 1:
            self.review = Review(self, PaddleModel(model, self), LEAVES)
        # A copy of a model has both the attribute and the hooks.
        if MODEL_ATTRIBUTE not in vars(model):
            model.register_forward_post_hook(_after_forward)
            if self.review:
                model.register_forward_pre_hook(_before_forward, prepend=True, with_kwargs=True)
        vars(model)[MODEL_ATTRIBUTE] = self
        export.guard_saving(model, mesh, specs, absent=absent)
        if mesh.sizes.world_size > 1:
            self._hook_parameters()

    @staticmethod
    def find(model: nn.Layer) -> "PaddleGradSync | None":
        """Returns the model's, through whatever has been wrapped around it."""
        return PaddleGradSync.attached_to(layers.unwrapped(model))

    def take_over(self, wrapper: nn.Layer) -> None:
        """Turns a `DataParallel`'s own reduction off, and refuses any other wrapper.

        Gradients are reduced once: here, where unused parameters and recomputation work.
        """
        if self.parallel_context or not isinstance(wrapper, DataParallel):
            raise TrainingError(
                f"elastic.parallelize does the work of {type(wrapper).__name__} too. Use it, and "
                "leave that out."
            )
        if wrapper.grad_need_sync and not self.specs.keys() >= set(wrapper.parameters()):
            raise TrainingError(
                "this model is only a part of what DataParallel holds, and both would reduce its "
                "gradients. Give ShardedOptimizer or forward_backward the whole."
            )
        wrapper.grad_need_sync = False

    def on_backward(self, _: Tensor) -> None:
        if BACKWARD_END.is_running:
            BACKWARD_END.run_in_hook(self._join_backward)

    def interrupt(self) -> None:
        super().interrupt()
        # So that a plain optimizer refuses the incomplete gradients.
        plain.watch_steps()

    def _join_backward(self) -> None:
        is_on_device = self.mesh.backend.device != "cpu"
        if not self.begin_backward(is_last=is_on_device and step_batches.is_in_last_micro_batch()):
            return
        late_squares = None
        if is_on_device and step_batches.has_more_micro_batches():
            late_squares = partial(
                autograd.late_squares, mesh=self.mesh, num_params=self.num_params
            )
        BACKWARD_END.queue(partial(self.end_backward, late_squares))
        BACKWARD_END.on_failure(self._interrupt_unless_ended)

    def _interrupt_unless_ended(self) -> None:
        if self.in_passes:
            self.interrupt()

    def _end_passes(self, reduce_now: bool, late_squares: LateSquares | None = None) -> None:
        super()._end_passes(reduce_now, late_squares)
        if self.mesh.pp * self.mesh.tp * self.mesh.ep > 1:
            plain.watch_steps()

    def _register_hook(self, parameter: Tensor, hook: Callable[[Tensor], None]) -> None:
        is_frozen = parameter.stop_gradient
        parameter.stop_gradient = False
        parameter.register_hook(hook)
        parameter.stop_gradient = is_frozen


def _sparse_tables(model: nn.Layer) -> set[Tensor]:
    """Returns the parameters that only embeddings with `sparse=True` hold."""
    # Another layer that shares a table adds its dense gradient to the embedding's.
    dense = {
        parameter
        for layer in model.sublayers(include_self=True)
        if not (isinstance(layer, nn.Embedding) and _compat.is_sparse(layer))
        for parameter in _compat.own_parameters(layer).values()
    }
    return set(model.parameters()) - dense


def _make_sharded_tables_dense(model: nn.Layer, specs: dict[Tensor, ParamSpec]) -> None:
    # The plan's check runs them on a reshaped whole, where a sparse gradient crashes Paddle.
    sharded = {parameter for parameter, spec in specs.items() if spec.is_sharded}
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, nn.Embedding) and sharded & {*_compat.own_parameters(layer).values()}:
            _compat.make_dense(layer)


def _before_forward(model: nn.Layer, arguments: Any, keywords: dict[str, Any]) -> Any:
    grad_sync = PaddleGradSync.attached_to(model)
    if grad_sync and not grad_sync.in_passes and paddle.is_grad_enabled():
        grad_sync.review.begin_call(ModelCall(model, grad_sync, (arguments, keywords)))


def _after_forward(model: nn.Layer, _: Tensor, output: Tensor) -> Any:
    grad_sync = PaddleGradSync.attached_to(model)
    if grad_sync and not grad_sync.in_passes:
        for wrapper in _wrappers_on_stack():
            grad_sync.take_over(wrapper)
        for result in nested.results_in(output):
            result.register_hook(grad_sync.on_backward)


def _wrappers_on_stack() -> Iterator[nn.Layer]:
    """Yields each `DataParallel` whose `forward` is running. It leaves no trace on its layer."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_code is DataParallel.forward.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back
