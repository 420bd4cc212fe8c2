"""A draw as a Paddle script."""

import contextlib
import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import Tensor, nn
from paddle import optimizer as optim
from paddle.nn import functional

# By name and before `elastic.init`, as many scripts import them.
from paddle.nn.utils import clip_grad_norm_, clip_grad_value_, weight_norm

from tests.differential.draws import Draw
from tests.differential.paddle_model import Model
from tests.differential.program import (
    FROZEN_PART,
    HOOKED,
    IGNORED,
    MARKED,
    Batch,
    Program,
)

_RATE = 0.03125
# The usual epsilons would magnify the rounding of a gradient that is zero.
_OPTIONS: dict[str, dict[str, Any]] = {
    "Momentum": {"momentum": 0.875},
    "RMSprop": {"epsilon": 1e-4, "momentum": 0.5},
    **{
        name: {"epsilon": 1e-4}
        for name in ("Adam", "AdamW", "Adamax", "Adagrad", "NAdam", "RAdam", "Lamb")
    },
}
_VARIANTS = {
    "Momentum": "use_nesterov",
    "Adam": "amsgrad",
    "AdamW": "amsgrad",
    "RMSprop": "centered",
}
_GRAD_CLIPS = {
    "grad_clip_global_norm": partial(nn.ClipGradByGlobalNorm, 0.0625),
    "grad_clip_norm": partial(nn.ClipGradByNorm, 0.03125),
    "grad_clip_value": partial(nn.ClipGradByValue, 0.0078125),
}


class Normalised(optim.SGD):
    """Divides by a norm over all its parameters, as some variants of LAMB do."""

    @paddle.no_grad()
    def step(self) -> None:
        # Paddle has no public way for an optimizer to list its parameters.
        given = self._param_groups
        groups = given if given and isinstance(given[0], dict) else [{"params": given}]
        parameters = [parameter for group in groups for parameter in group["params"]]
        used = [parameter for parameter in parameters if parameter.grad is not None]
        norm = sum(parameter.grad.square().sum() for parameter in used) ** 0.5
        for parameter in used:
            parameter.subtract_(parameter.grad * self.get_lr() / (norm + 1e-3))


@contextlib.contextmanager
def _default_dtype(dtype: str) -> Iterator[None]:
    earlier = paddle.get_default_dtype()
    paddle.set_default_dtype(dtype)
    try:
        yield
    finally:
        paddle.set_default_dtype(earlier)


class PaddleProgram(Program):
    # Paddle turns whatever a hook raises into this.
    BACKWARD_ERROR = OSError

    def __init__(self, draw: Draw, rank: int) -> None:
        super().__init__(draw)
        with _default_dtype(draw.dtype):
            self.model = Model(draw, self.fault)
            if draw.has("weight_norm"):
                weight_norm(self.model.blocks["first"].up, dim=1)
        for name, parameter in self.model.named_parameters():
            # BatchNorm's running statistics are parameters that do not train.
            if not parameter.stop_gradient:
                self._prepare(name, parameter, rank)
        self.outside_model = {}
        if draw.has("temperature"):
            temperature = paddle.create_parameter([], draw.dtype)
            temperature.set_value(self.first_values("temperature", shape=(), rank=0))
            self.outside_model["temperature"] = temperature

    def _prepare(self, name: str, parameter: Any, rank: int) -> None:
        draw = self.draw
        parameter.set_value(self.first_values(name, parameter.shape, rank))
        if draw.has("scaling_hook") and name in HOOKED:
            parameter.register_hook(lambda gradient: gradient * 0.5)
        if draw.has("clamping_hook") and name in HOOKED:
            parameter.register_hook(lambda gradient: gradient.clip(-0.0078125, 0.0078125))
        if draw.has("attributes") and name in MARKED:
            parameter.need_clip = False
            parameter.optimize_attr["learning_rate"] = 0.25
        if draw.has("frozen_part") and name in FROZEN_PART:
            parameter.stop_gradient = True
        if draw.has("frozen_embedding") and name == "words.weight":
            parameter.stop_gradient = True

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """Without running statistics, which all start alike and so are compared by name."""
        named = super().named_parameters()
        return [pair for pair in named if not pair[0].endswith(("._mean", "._variance"))]

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return paddle.to_tensor(array)

    def local_values(self, parameter: Tensor) -> list[float]:
        return parameter.numpy().ravel().tolist()

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        if self.draw.has("temperature"):
            logits = logits * self.outside_model["temperature"]
        labels = batch["labels"].flatten()
        total = functional.cross_entropy(logits.flatten(0, 1), labels, reduction="sum")
        loss = total / (labels != IGNORED).astype(total.dtype).sum()
        if self.draw.has("penalty"):
            noise = batch["noise"].detach()
            noise.stop_gradient = False
            score = self.model(words=batch["words"], noise=noise).tanh().sum()
            (slope,) = paddle.grad(score, noise, create_graph=True)
            loss = loss + slope.square().mean() / 64
        return loss

    def build_optimizers(self) -> list[optim.Optimizer]:
        parameters = self.parameters()
        if not self.draw.has("two_optimizers"):
            return [self._optimizer(self.draw.optimizer, parameters)]
        matrices = [parameter for parameter in parameters if parameter.ndim >= 2]
        others = [parameter for parameter in parameters if parameter.ndim < 2]
        return [self._optimizer(self.draw.optimizer, matrices), self._optimizer("Adam", others)]

    def _optimizer(self, name: str, parameters: list[Tensor]) -> optim.Optimizer:
        draw = self.draw
        options = {"learning_rate": _RATE, **_OPTIONS.get(name, {})}
        if draw.has("scheduler"):
            self.schedulers.append(optim.lr.CosineAnnealingDecay(_RATE, T_max=5))
            options["learning_rate"] = self.schedulers[-1]
        if draw.has("weight_decay"):
            options["lamb_weight_decay" if name == "Lamb" else "weight_decay"] = 0.125
        if draw.has("variant") and name in _VARIANTS:
            options[_VARIANTS[name]] = True
        if draw.has("sparse_adam"):
            options["lazy_mode"] = True
        for feature, make_clip in _GRAD_CLIPS.items():
            if draw.has(feature):
                options["grad_clip"] = make_clip()
        kind = {"Normalised": Normalised, "RMSprop": optim.RMSProp}.get(name) or getattr(
            optim, name
        )
        return kind(parameters=self._groups(parameters), **options)

    def _groups(self, parameters: list[Tensor]) -> list[Any]:
        if not self.draw.has("groups"):
            return parameters
        matrices = [parameter for parameter in parameters if parameter.ndim >= 2]
        others = [parameter for parameter in parameters if parameter.ndim < 2]
        groups = [{"params": matrices}, {"params": others, "learning_rate": 0.25}]
        return [group for group in groups if group["params"]]

    def build_schedulers(self, optimizers: list[optim.Optimizer]) -> None:
        """Paddle's are made before their optimizers."""

    def set_rate(self, optimizer: optim.Optimizer, rate: float) -> None:
        optimizer.set_lr(rate)

    def set_trainable(self, parameter: Tensor, is_trainable: bool) -> None:
        parameter.stop_gradient = not is_trainable

    def zero_gradients(self, optimizers: list[optim.Optimizer]) -> None:
        who, _, left = self.draw.zeroing.partition("_to_")
        if who == "optimizer":
            for optimizer in optimizers:
                optimizer.clear_grad(set_to_zero=left == "zero")
            return
        if who == "model":
            self.model.clear_gradients(set_to_zero=left == "zero")
        for parameter in self.parameters() if who == "each" else self.outside_model.values():
            parameter.clear_gradient(left == "zero")

    def drop_gradient(self, parameter: Tensor) -> None:
        parameter.grad = None

    def scale_gradient(self, parameter: Any, factor: float) -> None:
        with paddle.no_grad():
            parameter.grad.scale_(factor)

    def clip_norm(self, parameters: Iterable[Tensor], most: float, order: float) -> float:
        return float(clip_grad_norm_(parameters, most, order))

    def clip_like_max_grad_norm(self, most: float) -> float:
        used = [parameter for parameter in self.parameters() if parameter.grad is not None]
        norm = math.hypot(*(float(parameter.grad.norm()) for parameter in used))
        for parameter in used:
            self.scale_gradient(parameter, most / max(norm, most))
        return norm

    def clip_value(self, parameters: Iterable[Tensor], most: float) -> None:
        clip_grad_value_(parameters, most)

    def clamp_weight(self, parameter: Tensor, most: float) -> None:
        parameter.set_value(parameter.detach().clip(-most, most))


def build(draw: Draw, rank: int) -> Program:
    return PaddleProgram(draw, rank)
