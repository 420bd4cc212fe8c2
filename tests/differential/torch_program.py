"""A draw as a torch script."""

from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn, optim
from torch.distributed.tensor import DTensor
from torch.nn import functional

# By name and before `elastic.init`, as many scripts import them.
from torch.nn.utils import clip_grad_norm_, clip_grad_value_, parametrizations, parametrize

from tests.differential.draws import Draw
from tests.differential.program import FROZEN_PART, HOOKED, MARKED, Batch, Program
from tests.differential.torch_model import Model

_RATE = 0.03125
# The usual epsilons would magnify the rounding of a gradient that is zero.
_OPTIONS: dict[str, dict[str, Any]] = {
    "Momentum": {"momentum": 0.875},
    "Adafactor": {"eps": (1e-5, 1e-3)},
    "RMSprop": {"eps": 1e-3, "momentum": 0.5, "alpha": 0.75},
    **{name: {"eps": 1e-4} for name in ("Adam", "AdamW", "Adamax", "Adagrad", "NAdam", "RAdam")},
}
_VARIANTS = {"Momentum": "nesterov", "Adam": "amsgrad", "AdamW": "amsgrad", "RMSprop": "centered"}


class Normalised(optim.Optimizer):
    """Divides by a norm over all its parameters, as some variants of LAMB do."""

    def __init__(self, groups: list[dict[str, Any]], **defaults: Any) -> None:
        super().__init__(groups, defaults)

    @torch.no_grad()
    def step(self) -> None:
        used = [
            (parameter, group["lr"])
            for group in self.param_groups
            for parameter in group["params"]
            if parameter.grad is not None
        ]
        norm = sum(parameter.grad.square().sum() for parameter, _ in used) ** 0.5
        for parameter, rate in used:
            parameter -= rate * parameter.grad / (norm + 1e-3)


class TorchProgram(Program):
    BACKWARD_ERROR = MemoryError

    def __init__(self, draw: Draw, rank: int) -> None:
        super().__init__(draw)
        self.model = Model(draw, self.fault).double()
        if draw.has("weight_norm"):
            parametrizations.weight_norm(self.model.blocks["first"].up)
        if draw.has("parametrization"):
            parametrize.register_parametrization(
                self.model.blocks["first"].down, "weight", nn.Tanh()
            )
        if draw.has("channels_last"):
            self.model.to(memory_format=torch.channels_last)
        for name, parameter in self.model.named_parameters():
            self._prepare(name, parameter, rank)
        self.outside_model = {}
        if draw.has("temperature"):
            value = self.first_values("temperature", shape=(), rank=0)
            self.outside_model["temperature"] = nn.Parameter(self.tensor(value))

    def _prepare(self, name: str, parameter: Any, rank: int) -> None:
        draw = self.draw
        parameter.data.copy_(self.tensor(self.first_values(name, parameter.shape, rank)))
        if draw.has("scaling_hook") and name in HOOKED:
            parameter.register_hook(lambda gradient: gradient * 0.5)
        if draw.has("clamping_hook") and name in HOOKED:
            parameter.register_hook(partial(torch.clamp, min=-0.0078125, max=0.0078125))
        if draw.has("attributes") and name in MARKED:
            parameter.is_slow = True
        if draw.has("frozen_part") and name in FROZEN_PART:
            parameter.requires_grad_(False)
        if draw.has("frozen_embedding") and name == "words.weight":
            parameter.requires_grad_(False)

    def tensor(self, array: NDArray[Any]) -> Tensor:
        return torch.from_numpy(array)

    def local_values(self, parameter: Tensor) -> list[float]:
        local = parameter.to_local() if isinstance(parameter, DTensor) else parameter
        return local.detach().flatten().tolist()

    def loss(self, logits: Tensor, batch: Batch) -> Tensor:
        if self.draw.has("temperature"):
            logits = logits * self.outside_model["temperature"]
        loss = functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())
        if self.draw.has("penalty"):
            noise = batch["noise"].clone().requires_grad_()
            score = self.model(words=batch["words"], noise=noise).tanh().mean()
            (slope,) = torch.autograd.grad(score, noise, create_graph=True)
            loss = loss + 16 * slope.square().sum()
        return loss

    def build_optimizers(self) -> list[optim.Optimizer]:
        draw = self.draw
        dense = self.dense_parameters()
        if draw.optimizer == "Muon" or draw.has("two_optimizers"):
            matrices = [parameter for parameter in dense if parameter.ndim == 2]
            others = [parameter for parameter in dense if parameter.ndim != 2]
            optimizers = [
                self._optimizer(draw.optimizer, matrices),
                self._optimizer("Adam", others),
            ]
        else:
            optimizers = [self._optimizer(draw.optimizer, dense)]
        if draw.has("sparse"):
            # As a group, which may be empty on a later pipeline stage.
            table = [{"params": self.parameters("words.")}]
            if draw.has("sparse_adam"):
                optimizers.append(optim.SparseAdam(table, lr=_RATE, eps=1e-4))
            elif draw.optimizer == "Adagrad":
                optimizers.append(optim.Adagrad(table, lr=_RATE, eps=1e-4))
            else:
                optimizers.append(optim.SGD(table, lr=_RATE))
        return optimizers

    def _optimizer(self, name: str, parameters: list[Tensor]) -> optim.Optimizer:
        draw = self.draw
        if name == "Muon" and not hasattr(optim, "Muon"):
            # It came with torch 2.9.
            name = "Adafactor"
        options = {"lr": _RATE, **_OPTIONS.get(name, {})}
        options["weight_decay"] = 0.125 if draw.has("weight_decay") else 0.0
        if draw.has("variant") and name in _VARIANTS:
            options[_VARIANTS[name]] = True
        options |= {way: True for way in ("fused", "foreach") if draw.has(way)}
        kind = {"Normalised": Normalised, "Momentum": optim.SGD}.get(name) or getattr(optim, name)
        return kind(self._groups(parameters), **options)

    def _groups(self, parameters: list[Tensor]) -> list[dict[str, Any]]:
        if not self.draw.has("groups", "attributes"):
            return [{"params": parameters}]
        usual: dict[str, Any] = {"params": []}
        slow: dict[str, Any] = {"params": [], "lr": _RATE / 4, "weight_decay": 0.0}
        for parameter in parameters:
            is_vector = self.draw.has("groups") and parameter.ndim < 2
            group = slow if is_vector or getattr(parameter, "is_slow", False) else usual
            group["params"].append(parameter)
        return [usual, slow]

    def build_schedulers(self, optimizers: list[optim.Optimizer]) -> None:
        if self.draw.has("scheduler"):
            cosine = optim.lr_scheduler.CosineAnnealingLR
            self.schedulers = [cosine(optimizer, T_max=5) for optimizer in optimizers]

    def set_rate(self, optimizer: optim.Optimizer, rate: float) -> None:
        for group in optimizer.param_groups:
            group["lr"] = rate

    def set_trainable(self, parameter: Tensor, is_trainable: bool) -> None:
        parameter.requires_grad_(is_trainable)

    def zero_gradients(self, optimizers: list[optim.Optimizer]) -> None:
        who, _, left = self.draw.zeroing.partition("_to_")
        if who == "optimizer":
            for optimizer in optimizers:
                optimizer.zero_grad(set_to_none=left == "none")
            return
        if who == "model":
            self.model.zero_grad(set_to_none=left == "none")
        for parameter in self.parameters() if who == "each" else self.outside_model.values():
            if left == "none":
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()

    def drop_gradient(self, parameter: Tensor) -> None:
        parameter.grad = None

    def scale_gradient(self, parameter: Any, factor: float) -> None:
        if self.draw.seed % 2:
            parameter.grad.data.mul_(factor)
        else:
            parameter.grad *= factor

    def clip_norm(self, parameters: Iterable[Tensor], most: float, order: float) -> float:
        return clip_grad_norm_(parameters, most, order).item()

    def clip_like_max_grad_norm(self, most: float) -> float:
        return clip_grad_norm_(self.parameters(), most).item()

    def clip_value(self, parameters: Iterable[Tensor], most: float) -> None:
        clip_grad_value_(parameters, most)

    def clamp_weight(self, parameter: Tensor, most: float) -> None:
        parameter.data.clamp_(-most, most)


def build(draw: Draw, rank: int) -> Program:
    return TorchProgram(draw, rank)
