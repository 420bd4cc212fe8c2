"""The `Framework` operations in Paddle, on which the plan check and the gradient hooks run."""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any, cast

import paddle
from paddle import Tensor, nn

from elastic.frameworks.paddle import _compat, arrays
from elastic.frameworks.paddle.grad import autograd
from elastic.frameworks.paddle.parallel import tensor as tensor_parallel
from elastic.frameworks.paddle.training import nested, seeds
from elastic.runtime.parallel.check.object_state import SMALL_TENSOR
from elastic.runtime.parallel.framework import Hook

# Those of Paddle's own layers that PaddleNLP's models with a built-in plan are made of.
_STOCK = (nn.Linear, nn.Embedding, nn.LayerList, nn.Silu, nn.Dropout, nn.CrossEntropyLoss)
_RECORDING_FLAGS = ("output_hidden_states", "output_attentions", "output_router_logits")
_NARROW = (paddle.float16, paddle.bfloat16)
# What random operators give while they are fixed.
_CONSTANTS = {"bernoulli": 1.0} | dict.fromkeys(
    ("gaussian", "uniform", "gaussian_inplace_", "uniform_inplace_"), 0.5
)


class PaddleFramework:
    """Implements `Framework`, where each method is described."""

    tensor_type: type = Tensor
    module_type: type = nn.Layer

    def __init__(self, device: str) -> None:
        self._device = device
        self._is_making_noise = False

    # Layers

    def parameters_of(self, module: nn.Layer) -> MutableMapping[str, Any]:
        return cast(MutableMapping[str, Any], _compat.own_parameters(module))

    def buffers_of(self, module: nn.Layer) -> MutableMapping[str, Any]:
        return _compat.own_buffers(module)

    def statistics_of(self, module: nn.Layer) -> list[Tensor]:
        return [statistic for _, statistic in _compat.statistics(module)]

    def hook_tables(self, module: nn.Layer) -> list[MutableMapping[int, Hook]]:
        return _compat.hook_tables(module)

    def needs_its_mode(self, module: nn.Layer) -> bool:
        is_recurrent = isinstance(module, nn.LSTM | nn.GRU | nn.SimpleRNN)
        return is_recurrent or bool(self.statistics_of(module))

    def prepare_for_trial(self, module: nn.Layer) -> None:
        if isinstance(module, nn.Embedding):
            _compat.make_dense(module)

    def is_tested(self, model: nn.Layer, keywords: dict[str, Any]) -> bool:
        config = getattr(model, "config", None)
        if any(keywords.get(flag) or getattr(config, flag, False) for flag in _RECORDING_FLAGS):
            return False
        return all(_is_stock(type(layer)) for layer in model.sublayers(include_self=True))

    def plain_keywords(self, model: nn.Layer, keywords: dict[str, Any]) -> dict[str, Any]:
        return keywords

    def features_of(self, linear: nn.Layer) -> tuple[int, int]:
        return tensor_parallel.features_of(linear)

    # Tensors

    def map_tensors(self, change: Callable[[Tensor], Any], value: Any) -> Any:
        return nested.map_tensors(change, value)

    def local(self, parameter: Tensor) -> Tensor:
        return parameter.detach()

    def like_parameter(self, part: Tensor, number: int) -> Tensor:
        return part

    def copy(self, tensor: Tensor, *, upcast: bool, requires_grad: bool = False) -> Tensor:
        if not _compat.has_memory(tensor):
            return tensor
        is_widened = upcast and tensor.dtype in _NARROW
        copy = tensor.detach().astype("float32") if is_widened else tensor.detach().clone()
        copy.stop_gradient = not (requires_grad and tensor.is_floating_point())
        return copy

    def requires_grad(self, tensor: Tensor) -> bool:
        return not tensor.stop_gradient

    def set_requires_grad(self, tensor: Tensor, requires_grad: bool) -> None:
        tensor.stop_gradient = not requires_grad

    def gradient_of(self, leaf: Any) -> Tensor:
        gradient = _compat.gradient_of(leaf)
        zeros = paddle.zeros_like(leaf)
        if gradient is None:
            return zeros
        if gradient.is_selected_rows():
            rows, values = _compat.rows_and_values(gradient)
            return zeros.index_add(paddle.to_tensor(rows, "int64"), 0, values)
        return gradient.detach().clone()

    def noise(self, like: Tensor, seed: int) -> Tensor:
        self._is_making_noise = True
        try:
            with self.seeded(seed):
                return paddle.randn(like.shape, "float32").astype(like.dtype)
        finally:
            self._is_making_noise = False

    def finite(self, tensor: Tensor) -> Tensor:
        wide = tensor.detach().astype("float64")
        return paddle.where(wide.isfinite(), wide, paddle.zeros_like(wide))

    def doubles(self, values: list[float]) -> Tensor:
        return paddle.to_tensor(values, "float64")

    def restorer(self, value: object) -> Callable[[], None] | None:
        if type(value) is not Tensor or not (value.stop_gradient and _compat.has_memory(value)):
            return None
        if not (value.is_dense() and 0 < value.size <= SMALL_TENSOR and value.is_contiguous()):
            return None
        return partial(_restore, value, value.clone())

    def watched(self, tensor: Tensor, on_gradient: Callable[[], None]) -> Tensor:
        # Through a leaf, since what a hook raises would reach the script as an OSError.
        zero = paddle.zeros([], tensor.dtype)
        zero.stop_gradient = False
        autograd.after_accumulation(zero, on_gradient)
        return tensor + zero

    # Modes

    def is_grad_enabled(self) -> bool:
        return paddle.is_grad_enabled()

    def isolated(self, *, autocasts: bool) -> contextlib.AbstractContextManager[None]:
        modes = contextlib.ExitStack()
        if not autocasts:
            modes.enter_context(paddle.amp.auto_cast(enable=False))
        return cast(contextlib.AbstractContextManager[None], modes)

    def seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        return seeds.seeded(seed, self._device)

    @contextlib.contextmanager
    def fixed_random_operators(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_compat.around_operator("dropout", _dropping_nothing))
            for name, constant in _CONSTANTS.items():
                stack.enter_context(_compat.around_operator(name, partial(self._filled, constant)))
            yield

    def _filled(self, constant: float, operator: Hook, *arguments: Any, **keywords: Any) -> Any:
        result = operator(*arguments, **keywords)
        return result if self._is_making_noise else result.fill_(constant)

    def draw(self) -> float:
        return float(paddle.rand([], "float32"))

    def never_compiled(self, function: Hook) -> Hook:
        return function


def _dropping_nothing(dropout: Hook, values: Tensor, seed: object, _: object, *rest: Any) -> Any:
    return dropout(values, seed, 0.0, *rest)


def _is_stock(kind: type) -> bool:
    return kind in _STOCK or kind.__module__.startswith(("paddlenlp.", "elastic."))


def _restore(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape == values.shape and tensor.dtype == values.dtype:
        # Through a view, since a backward pass that is still to come may have saved it.
        arrays.assign(_compat.alias(tensor), values)
