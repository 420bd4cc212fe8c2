"""A model's place on the mesh, and the hooks that tell of its backward passes."""

import inspect
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import paddle
from paddle import DataParallel, Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.grad import autograd, slots
from elastic.frameworks.paddle.optim import step_hooks
from elastic.frameworks.paddle.review.backward_end import BACKWARD_END, watch_backward
from elastic.frameworks.paddle.review.model import review_of
from elastic.frameworks.paddle.review.repeated_calls import ScriptsCall
from elastic.frameworks.paddle.state import export, layers
from elastic.frameworks.paddle.training import nested
from elastic.runtime.export.part_shapes import Weight
from elastic.runtime.grad.buckets import BucketEntry
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.grad.sharded import ShardedGradients
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.job_mesh import JobMesh

_ATTRIBUTE = "_elastic_on_mesh"


class PaddleGradSync(GradSync):
    def __init__(
        self,
        model: nn.Layer,
        mesh: JobMesh,
        specs: dict[Tensor, ParamSpec],
        parameters: int,
        *,
        absent: Sequence[Weight] = (),
    ) -> None:
        """`absent` are the parameters that only other ranks hold."""
        super().__init__(autograd, mesh, specs, parameters)
        names = {parameter: name for name, parameter in model.named_parameters()}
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
        _make_cut_tables_dense(model, specs)
        watch_backward()
        self.review = review_of(model, self)
        # A copy of a model has both the attribute and the hook.
        if _ATTRIBUTE not in vars(model):
            model.register_forward_post_hook(_watch_backward)
            if self.review:
                model.register_forward_pre_hook(_watch_call, prepend=True, with_kwargs=True)
        vars(model)[_ATTRIBUTE] = self
        export.guard_saving(model, mesh, specs, absent=absent)
        self._model = weakref.ref(model)
        self._watches_parameters = False
        if mesh.sizes.world_size > 1:
            self._watch_parameters()

    @staticmethod
    def find(model: nn.Layer) -> "PaddleGradSync | None":
        """Through whatever has been wrapped around it."""
        found: PaddleGradSync | None = vars(layers.unwrapped(model)).get(_ATTRIBUTE)
        return found

    def take_over(self, wrapper: nn.Layer) -> None:
        """Gradients are reduced once: here, where unused parameters and recomputation work."""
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

    def claim(
        self, entries: dict[Tensor, BucketEntry], names: Mapping[Tensor, str], stage: int
    ) -> ShardedGradients:
        # Each pass replaces the placeholders, so now one rank too must hear of them all.
        self._watch_parameters()
        return super().claim(entries, names, stage)

    def end_backward(self) -> None:
        super().end_backward()
        if self.review:
            self.review.finish_backward()

    def interrupt(self) -> None:
        super().interrupt()
        step_hooks.watch_steps()

    def on_backward(self, _: Tensor) -> None:
        if BACKWARD_END.is_running:
            BACKWARD_END.run_in_hook(self._join_backward)

    def _join_backward(self) -> None:
        if self.begin_backward():
            BACKWARD_END.queue(self.end_backward)
            BACKWARD_END.on_failure(self._interrupt_unless_ended)

    def _interrupt_unless_ended(self) -> None:
        if self.in_passes:
            self.interrupt()

    def _end_passes(self, reduces: bool) -> None:
        super()._end_passes(reduces)
        if self.mesh.pp * self.mesh.tp * self.mesh.ep > 1:
            step_hooks.watch_steps()

    def _watch_parameters(self) -> None:
        if not self._watches_parameters:
            self._watches_parameters = True
            for parameter in self.specs:
                _watch_parameter(parameter, self._model)


def _sparse_tables(model: nn.Layer) -> set[Tensor]:
    """Not those that another layer shares, since its dense gradient is added to theirs."""
    dense = {
        parameter
        for layer in model.sublayers(include_self=True)
        if not (isinstance(layer, nn.Embedding) and _compat.is_sparse(layer))
        for parameter in _compat.own_parameters(layer).values()
    }
    return set(model.parameters()) - dense


def _make_cut_tables_dense(model: nn.Layer, specs: dict[Tensor, ParamSpec]) -> None:
    """The plan's check runs them on a reshaped whole, where a sparse gradient crashes Paddle."""
    cut = {parameter for parameter, spec in specs.items() if spec.is_sharded}
    for layer in model.sublayers(include_self=True):
        if isinstance(layer, nn.Embedding) and cut & set(_compat.own_parameters(layer).values()):
            _compat.make_dense(layer)


def _watch_call(model: nn.Layer, arguments: Any, keywords: dict[str, Any]) -> Any:
    grad_sync: PaddleGradSync | None = vars(model).get(_ATTRIBUTE)
    if grad_sync and not grad_sync.in_passes and paddle.is_grad_enabled():
        grad_sync.review.begin_call(ScriptsCall(model, grad_sync, (arguments, keywords)))


def _watch_backward(model: nn.Layer, _: Tensor, output: Tensor) -> Any:
    grad_sync: PaddleGradSync | None = vars(model).get(_ATTRIBUTE)
    if grad_sync and not grad_sync.in_passes:
        for wrapper in _wrappers_running():
            grad_sync.take_over(wrapper)
        for result in nested.results_in(output):
            result.register_hook(grad_sync.on_backward)


def _wrappers_running() -> Iterator[nn.Layer]:
    """`DataParallel` leaves no trace on its layer, so one that we were not shown is found so."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code is DataParallel.forward.__code__:
            yield frame.f_locals["self"]


def _watch_parameter(parameter: Tensor, model: "weakref.ref[nn.Layer]") -> None:
    """A script may call another method than `forward`, or a part of the model."""
    if parameter.is_floating_point() or parameter.is_complex():
        # A frozen one takes no hook, and may be thawed later.
        is_frozen = parameter.stop_gradient
        parameter.stop_gradient = False
        parameter.register_hook(partial(_on_gradient, model))
        parameter.stop_gradient = is_frozen


def _on_gradient(model: "weakref.ref[nn.Layer]", gradient: Tensor) -> None:
    if (alive := model()) is not None:
        vars(alive)[_ATTRIBUTE].on_backward(gradient)
