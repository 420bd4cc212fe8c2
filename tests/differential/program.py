"""What a drawn script has in both frameworks: its data, its layers' names and its plan."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from tests.differential.draws import Draw

# Either framework's.
Tensor = Any
Optimizer = Any
Batch = dict[str, Tensor]

STEPS = 4
SAMPLES = 37
TOKENS = 6
WIDTH = 6
# 2, 3 and 4 ranks can share these evenly, and not the vocabulary.
HIDDEN = 12
HEADS = 12
HEAD_WIDTH = 2
VOCABULARY = 23
EXPERTS = 4
PADDING = 1
IGNORED = -100

FROZEN_PART = ("blocks.first.down.bias", "blocks.last.down.weight")
HOOKED = ("blocks.first.up.bias", "blocks.last.up.weight", "blocks.last.down.bias", "head.bias")
MARKED = ("blocks.first.up.bias", "blocks.last.up.weight", "head.weight")
_STATISTICS = (".running_mean", ".running_var", ".num_batches_tracked", "._mean", "._variance")
_OPTIONAL_LAYERS = (
    *("conv1d", "lstm", "batch_norm", "attention", "branch", "conv2d"),
    *("group_norm", "experts", "gru", "slope", "wrong_across_tokens"),
)


class BackwardFault:
    """A hook for an activation, which raises once after it has been armed."""

    MESSAGE = "this backward pass was meant to fail"

    def __init__(self) -> None:
        self.is_armed = False

    def __call__(self, gradient: Tensor) -> None:
        if self.is_armed:
            self.is_armed = False
            raise MemoryError(self.MESSAGE)


class Program(ABC):
    """A draw's model, loss and optimizers, and each habit as its framework spells it."""

    # What a script catches when a hook raises MemoryError.
    BACKWARD_ERROR: ClassVar[type[Exception]]
    model: Any
    # The parameters that only the loss knows, by name.
    outside_model: dict[str, Tensor]

    def __init__(self, draw: Draw) -> None:
        self.draw = draw
        self.dataset = _dataset(draw)
        self.fault = BackwardFault()
        self.schedulers: list[Any] = []
        self._elements = 0

    def first_values(self, name: str, shape: Sequence[int], rank: int) -> NDArray[Any]:
        """No two elements of a model are equal, so that a rank's part is known by its values."""
        own_rank = rank if self.draw.has("seeded_by_rank") else 0
        generator = np.random.default_rng([self.draw.seed, own_rank, *name.encode()])
        is_gain = name.endswith(("norm.weight", "scale", "temperature"))
        values = generator.normal(1.0 if is_gain else 0.0, 0.3, tuple(shape))
        # The low bits count the elements. The sum is exact even in float32.
        numbers = self._elements + np.arange(values.size).reshape(values.shape)
        self._elements += values.size
        return np.array(np.round(values * 2**8) / 2**8 + numbers / 2**22, self.draw.dtype)

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        return [*self.model.named_parameters(), *self.outside_model.items()]

    def running_statistics(self) -> list[tuple[str, Tensor]]:
        named = [*self.model.named_buffers(), *self.model.named_parameters()]
        return [(name, tensor) for name, tensor in named if name.endswith(_STATISTICS)]

    def parameters(self, prefix: str | tuple[str, ...] = "") -> list[Tensor]:
        """By name, since a pipeline stage lacks the modules of the others."""
        return [tensor for name, tensor in self.named_parameters() if name.startswith(prefix)]

    def dense_parameters(self) -> list[Tensor]:
        """Neither framework can clip a sparse gradient, so a script leaves the table out."""
        table = "words.weight" if self.draw.has("sparse") else None
        return [tensor for name, tensor in self.named_parameters() if name != table]

    def weight(self, batch: Batch) -> int:
        """How many things the loss is the mean of."""
        if self.draw.has("token_weights"):
            return int((batch["labels"] != IGNORED).sum())
        return len(batch["labels"])

    def batch_of(self, indices: Sequence[int]) -> Batch:
        samples = [self.dataset[index] for index in indices]
        return {
            key: self.tensor(np.stack([sample[key] for sample in samples])) for key in samples[0]
        }

    def backward(self, batch: Batch, share: float) -> float:
        """Adds `share` times the micro-batch's gradients, and returns its loss."""
        loss = self.loss(self.model(words=batch["words"], noise=batch["noise"]), batch)
        # Paddle would round a Python number to float32.
        (loss * self.tensor(np.array(share, self.draw.dtype))).backward()
        return float(loss.item())

    @abstractmethod
    def tensor(self, array: NDArray[Any]) -> Tensor: ...

    @abstractmethod
    def local_values(self, parameter: Tensor) -> list[float]:
        """The elements that this rank has."""

    @abstractmethod
    def loss(self, logits: Tensor, batch: Batch) -> Tensor: ...

    @abstractmethod
    def build_optimizers(self) -> list[Optimizer]: ...

    @abstractmethod
    def build_schedulers(self, optimizers: list[Optimizer]) -> None:
        """For the optimizers that the loop steps."""

    @abstractmethod
    def set_rate(self, optimizer: Optimizer, rate: float) -> None: ...

    @abstractmethod
    def set_trainable(self, parameter: Tensor, is_trainable: bool) -> None: ...

    @abstractmethod
    def zero_gradients(self, optimizers: list[Optimizer]) -> None: ...

    @abstractmethod
    def drop_gradient(self, parameter: Tensor) -> None: ...

    @abstractmethod
    def scale_gradient(self, parameter: Tensor, factor: float) -> None: ...

    @abstractmethod
    def clip_norm(self, parameters: Iterable[Tensor], most: float, order: float) -> float: ...

    @abstractmethod
    def clip_like_max_grad_norm(self, most: float) -> float:
        """What a plain script does in place of the ShardedOptimizer's option."""

    @abstractmethod
    def clip_value(self, parameters: Iterable[Tensor], most: float) -> None: ...

    @abstractmethod
    def clamp_weight(self, parameter: Tensor, most: float) -> None: ...


def build_program(draw: Draw, rank: int) -> Program:
    """Imports only the draw's framework."""
    module = importlib.import_module(f"tests.differential.{draw.framework}_program")
    program: Program = module.build(draw, rank)
    return program


def layer_names(draw: Draw) -> list[str]:
    """In order. Those that are not named after a feature are MLPs."""
    optional = [name for name in _OPTIONAL_LAYERS if draw.has(name)]
    missing = draw.size("pp") - len(optional) - 2
    return ["first", *optional, *(f"extra{number}" for number in range(missing)), "last"]


def plan_of(draw: Draw) -> dict[str, str] | None:
    if draw.size("tp", "pp", "sp", "ep") == 1 and not draw.has("shard_parameters"):
        return None
    plan = {"blocks.*": "layer", "blocks.*.up": "column", "blocks.*.down": "row"}
    if draw.has("wrong_swapped"):
        plan |= {"blocks.*.up": "row", "blocks.*.down": "column"}
    if not draw.has("unplanned_ends"):
        plan |= {"words": "embedding", "head": "head"}
    if draw.has("layer_norm"):
        plan["norm"] = "last"
    if draw.has("attention"):
        plan["blocks.attention.qkv"] = "column" if draw.has("wrong_fused") else "column:3"
        plan["blocks.attention.out"] = "row"
        holder = "blocks.attention.attend" if draw.framework == "torch" else "blocks.attention"
        plan[holder] = "attention"
    if draw.has("experts") and draw.size("ep") > 1:
        plan["blocks.experts.experts"] = "experts"
    return plan


def takes_branch(words: Tensor) -> bool:
    """True of so few micro-batches that some steps have none."""
    return int(words[0, 0]) % 4 == 0


def _dataset(draw: Draw) -> list[dict[str, NDArray[Any]]]:
    generator = np.random.default_rng(draw.seed)
    samples = []
    for _ in range(SAMPLES):
        words = generator.integers(VOCABULARY, size=TOKENS)
        labels = generator.integers(VOCABULARY, size=TOKENS)
        noise = generator.normal(0.0, 0.3, (TOKENS, WIDTH)).astype(draw.dtype)
        length = generator.integers(1, TOKENS + 1)
        if draw.has("token_weights"):
            labels[length:] = IGNORED
        samples.append({"words": words, "noise": noise, "labels": labels})
    return samples
