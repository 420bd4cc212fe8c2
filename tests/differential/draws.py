"""What a seed stands for: a model, an optimizer, habits in the loop and a mesh."""

import dataclasses
import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

FRAMEWORKS = ("torch", "paddle")
# By how often each is drawn.
MESHES = {
    "dp=1": 3,
    "dp=2": 5,
    "sharding=2": 7,
    "tp=2": 5,
    "pp=2": 5,
    "sp=2": 1,
    "sharding=2,ep=2": 1,
    "dp=3": 1,
    "sharding=3": 3,
    "tp=3": 1,
    "pp=3": 1,
    "sharding=4": 1,
    "tp=4": 1,
    "pp=4": 1,
    "dp=2,sharding=2": 2,
    "dp=2,tp=2": 1,
    "dp=2,pp=2": 1,
    "sharding=2,tp=2": 2,
    "pp=2,sharding=2": 2,
    "pp=2,tp=2": 2,
    "sharding=2,sp=2": 1,
    "sharding=4,ep=2": 1,
}
# A name that is repeated is drawn more often. Rprop is left out: it takes the sign of a gradient
# that is zero but for rounding.
_IN_BOTH = (
    *("SGD", "SGD", "Momentum", "Momentum", "Adam", "Adam", "AdamW", "AdamW"),
    *("Adagrad", "RMSprop", "Adamax", "Adadelta", "NAdam", "RAdam", "Normalised"),
)
OPTIMIZERS = {
    "torch": (*_IN_BOTH, "ASGD", "Adafactor", "Muon"),
    "paddle": (*_IN_BOTH, "Adam", "Lamb", "Lamb"),
}
# Who discards the gradients, and what is left of them.
ZEROINGS = (
    *("optimizer_to_none", "optimizer_to_zero", "model_to_none", "model_to_zero"),
    *("each_to_none", "each_to_zero"),
)
# The samples of a step and of a micro-batch. Most leave a short micro-batch, or a rank with none.
BATCH_SIZES = ((4, 2), (8, 2), (5, 2), (7, 3), (3, 1), (3, 4), (9, 2), (6, 2))


@dataclass(frozen=True)
class Draw:
    framework: str
    seed: int
    mesh: str
    optimizer: str
    # Of the ShardedOptimizer, or 0 for none.
    stage: int
    zeroing: str
    global_batch: int
    micro_batch: int
    features: tuple[str, ...] = ()

    def __str__(self) -> str:
        sharded = f" in stage {self.stage}" if self.stage else ""
        return (
            f"{self.mesh}, {self.optimizer}{sharded}, {self.zeroing}, "
            f"batch {self.global_batch}/{self.micro_batch}: {' '.join(self.features)}"
        )

    def has(self, *features: str) -> bool:
        """Whether it has any of them."""
        assert FEATURES.keys() >= set(features), features
        return any(feature in self.features for feature in features)

    def size(self, *axes: str) -> int:
        """The product of the sizes of these axes of the mesh."""
        sizes = dict(term.split("=") for term in self.mesh.split(","))
        return math.prod(int(sizes.get(axis, 1)) for axis in axes)

    @property
    def world_size(self) -> int:
        return self.size("dp", "sharding", "tp", "pp", "sp")

    @property
    def is_cut(self) -> bool:
        """Whether a rank has only a part of the model."""
        return self.size("tp", "pp", "ep") > 1 or self.has("shard_parameters")

    @property
    def dtype(self) -> str:
        # Paddle has no kernel for it in float64.
        return "float32" if self.has("grad_clip_norm") else "float64"

    def replace(self, **changes: Any) -> "Draw":
        return dataclasses.replace(self, **changes)


@dataclass(frozen=True)
class Feature:
    chance: float
    meaning: str
    # Whether the plain framework runs it, and it means something, beside the features above it.
    fits: Callable[[Draw], bool] = lambda draw: True
    only: str | None = None


def _has_whole_sequences(draw: Draw) -> bool:
    return draw.size("sp") == 1


def _has_tp(draw: Draw) -> bool:
    return draw.size("tp") > 1


def _is_dense(draw: Draw) -> bool:
    return not draw.has("sparse")


def _takes_sparse_gradients(draw: Draw) -> bool:
    """With torch, the table can always have a SparseAdam to itself."""
    return draw.framework == "torch" or draw.optimizer in ("SGD", "Momentum", "Adam")


def _takes_latecomers(draw: Draw) -> bool:
    """torch's fused SGD fails unless all parameters get their momentum in the same step."""
    return not (draw.optimizer == "Momentum" and draw.has("fused"))


def _has_second_derivatives(draw: Draw) -> bool:
    if draw.framework == "torch":
        # A second call of the model would change a weight that the first one has saved.
        return not draw.has("max_norm")
    lacking = ("conv1d", "conv2d", "lstm", "gru", "attention", "experts", "slope", "weight_norm")
    norms = ("layer_norm", "group_norm", "batch_norm")
    return not draw.has(*lacking, *norms, "wrong_across_features", "wrong_across_tokens")


FEATURES = {
    # The model
    "sparse": Feature(0.15, "the embedding has sparse gradients", _takes_sparse_gradients),
    "padding_idx": Feature(0.2, "the embedding has a row for padding"),
    "max_norm": Feature(0.06, "the embedding shortens the rows that it looks up", only="torch"),
    "tied_head": Feature(0.2, "the head uses the embedding's weight", _is_dense),
    "tied_layers": Feature(0.12, "the first and last layers share a weight"),
    "conv1d": Feature(0.15, "a Conv1d layer", _has_whole_sequences),
    "conv2d": Feature(0.25, "a Conv2d layer", _has_whole_sequences),
    "channels_last": Feature(0.6, "in that memory format", lambda draw: draw.has("conv2d")),
    "lstm": Feature(0.12, "a bidirectional LSTM layer", _has_whole_sequences),
    "gru": Feature(0.1, "a GRU layer", _has_whole_sequences),
    "attention": Feature(0.2, "an attention layer with a fused projection"),
    "experts": Feature(0.05, "a layer of experts"),
    "layer_norm": Feature(0.4, "a LayerNorm in each MLP, and before the head"),
    "group_norm": Feature(0.1, "a GroupNorm layer", _has_whole_sequences),
    "batch_norm": Feature(0.12, "a BatchNorm layer", _has_whole_sequences),
    "branch": Feature(0.2, "a layer that only some micro-batches use"),
    "slope": Feature(0.08, "a layer that returns a derivative, by create_graph=True"),
    "unused": Feature(0.2, "a module that nothing calls"),
    "scalar": Feature(0.15, "a parameter with no dimensions"),
    "frozen_embedding": Feature(0.1, "the embedding is frozen"),
    "frozen_part": Feature(0.2, "a weight and a bias are frozen"),
    "weight_norm": Feature(0.08, "a column has a weight norm"),
    "parametrization": Feature(0.08, "a row's weight goes through tanh", only="torch"),
    "scaling_hook": Feature(0.15, "hooks halve some gradients"),
    "clamping_hook": Feature(0.05, "hooks clamp some gradients"),
    "checkpointing": Feature(0.1, "the MLPs run again in backward", only="torch"),
    "seeded_by_rank": Feature(0.3, "only rank 0 builds the right first weights"),
    # The plan
    "unplanned_ends": Feature(
        0.25, "the embedding and the head have no role", lambda draw: draw.size("tp", "pp") > 1
    ),
    "wrong_fused": Feature(
        0.2, "a fused weight is a column", lambda draw: _has_tp(draw) and draw.has("attention")
    ),
    "wrong_swapped": Feature(0.03, "a row comes before its column", _has_tp),
    "wrong_across_features": Feature(0.04, "a softmax between a column and a row", _has_tp),
    "wrong_across_tokens": Feature(
        0.1, "a convolution over tokens that sp has cut", lambda draw: draw.size("sp") > 1
    ),
    "wrong_skip": Feature(
        0.04, "the head also reads the embedding's output", lambda draw: draw.size("pp") > 1
    ),
    "shard_parameters": Feature(0.35, "FSDP2", lambda draw: draw.size("sharding") > 1, "torch"),
    # The loss
    "token_weights": Feature(0.3, "some labels are ignored, and the loss is a mean of the others"),
    "temperature": Feature(0.12, "a parameter that only loss_fn knows"),
    "penalty": Feature(0.1, "loss_fn adds a gradient penalty", _has_second_derivatives),
    # The optimizer
    "sparse_adam": Feature(
        0.7,
        "SparseAdam for the table, or lazy_mode",
        lambda draw: draw.has("sparse") and (draw.framework == "torch" or draw.optimizer == "Adam"),
    ),
    "weight_decay": Feature(
        0.4, "weight decay", lambda draw: draw.framework == "torch" or _is_dense(draw)
    ),
    "variant": Feature(
        0.3,
        "nesterov, amsgrad or centered",
        lambda draw: draw.optimizer in ("Momentum", "Adam", "AdamW", "RMSprop"),
    ),
    "fused": Feature(
        0.3,
        "fused=True",
        lambda draw: (
            draw.optimizer in ("SGD", "Momentum", "Adam", "AdamW", "Adagrad")
            # As in `_takes_latecomers`.
            and not (draw.optimizer == "Momentum" and draw.has("branch"))
        ),
        only="torch",
    ),
    "foreach": Feature(
        0.25,
        "foreach=True",
        lambda draw: draw.optimizer not in ("Muon", "Normalised") and not draw.has("fused"),
        only="torch",
    ),
    "groups": Feature(0.3, "vectors have a group with another rate"),
    "attributes": Feature(0.2, "attributes of some parameters set their rate or their clipping"),
    "two_optimizers": Feature(0.15, "vectors have an optimizer of their own"),
    "scheduler": Feature(0.3, "a scheduler"),
    "set_rate": Feature(0.1, "the loop sets the rate", lambda draw: not draw.has("scheduler")),
    "max_grad_norm": Feature(
        0.2, "the ShardedOptimizer clips", lambda draw: draw.stage > 0 and _is_dense(draw)
    ),
    "grad_clip_global_norm": Feature(
        0.15,
        "ClipGradByGlobalNorm",
        # It gives a scalar's gradient a dimension, which these two refuse.
        lambda draw: (
            _is_dense(draw)
            and not (draw.optimizer in ("Adamax", "Adadelta") and draw.has("scalar", "temperature"))
        ),
        only="paddle",
    ),
    "grad_clip_norm": Feature(
        0.1,
        "ClipGradByNorm",
        lambda draw: _is_dense(draw) and not draw.has("grad_clip_global_norm"),
        only="paddle",
    ),
    "grad_clip_value": Feature(
        0.1,
        "ClipGradByValue",
        lambda draw: _is_dense(draw) and not draw.has("grad_clip_global_norm", "grad_clip_norm"),
        only="paddle",
    ),
    "small_buckets": Feature(0.6, "the gradients fill several buckets"),
    # The loop
    "own_backward": Feature(
        0.12,
        "the loop calls backward itself",
        # The script scales each loss by the number of ranks, and a hook would see that.
        lambda draw: not draw.has("clamping_hook"),
    ),
    "retry": Feature(0.08, "backward raises once on all ranks, and the step is tried again"),
    "retry_on_one_rank": Feature(
        0.03, "the same on the first data rank alone", lambda draw: not draw.has("retry")
    ),
    "scale_gradients": Feature(0.15, "the loop scales each gradient in place"),
    "drop_gradients": Feature(0.12, "the loop sets some gradients to None"),
    "norm_on_rank_0": Feature(0.12, "rank 0 alone reads one gradient's norm"),
    "own_norm": Feature(0.12, "the loop clips by a sum of each gradient's norm().item()"),
    "own_squares": Feature(
        0.04,
        "the loop reads the sum of each gradient's squares",
        # It leaves a sparse one out, and a Python sum over a selection is documented as a stage's.
        lambda draw: draw.size("pp") == 1 or _is_dense(draw),
    ),
    "clip_2": Feature(0.3, "clip_grad_norm_"),
    "clip_1": Feature(0.08, "clip_grad_norm_ of order 1"),
    "clip_inf": Feature(0.1, "clip_grad_norm_ of order inf"),
    "clip_groups": Feature(
        0.3,
        "it is given the parameters of the optimizer's groups",
        lambda draw: draw.has("clip_2", "clip_1", "clip_inf") and _is_dense(draw),
        only="torch",
    ),
    "clip_value": Feature(0.12, "clip_grad_value_"),
    "skip_step": Feature(0.2, "one step's gradients are discarded"),
    "accumulate": Feature(0.2, "the optimizer steps every second time"),
    "zero_first": Feature(0.25, "gradients are discarded before backward, not after the step"),
    "change_data": Feature(0.15, "the loop clamps the weights in place, unseen by autograd"),
    "assign_data": Feature(
        0.05,
        "the loop assigns to each parameter's data",
        # It would part two parameters on one memory, which the verdict takes for one.
        lambda draw: not (draw.has("weight_norm") and draw.has("tied_layers")),
    ),
    "freeze_later": Feature(0.12, "the first layer is frozen halfway"),
    "thaw_later": Feature(
        0.2,
        "the frozen part thaws",
        lambda draw: draw.has("frozen_part") and _takes_latecomers(draw),
    ),
}
_NEEDED_BY_AXIS = {"sp": "attention", "ep": "experts"}


def draw_from(framework: str, seed: int) -> Draw:
    """Each choice has a generator of its own, so a new feature leaves the others as they were."""

    def generator(choice: str) -> random.Random:
        return random.Random(f"{framework}/{seed}/{choice}")

    global_batch, micro_batch = generator("batch").choice(BATCH_SIZES)
    draw = Draw(
        framework=framework,
        seed=seed,
        mesh=generator("mesh").choices(list(MESHES), list(MESHES.values()))[0],
        optimizer=generator("optimizer").choice(OPTIMIZERS[framework]),
        stage=generator("stage").choice((0, 0, 1, 2, 2)),
        zeroing=generator("zeroing").choice(ZEROINGS),
        global_batch=global_batch,
        micro_batch=micro_batch,
    )
    needed = _needed_features(draw)
    for name, feature in FEATURES.items():
        is_drawn = name in needed or generator(name).random() < feature.chance
        if is_drawn and feature.only in (None, framework) and feature.fits(draw):
            draw = draw.replace(features=(*draw.features, name))
    return draw


def simpler_draws(draw: Draw) -> Iterator[tuple[str, Draw]]:
    """Yields each valid draw that is simpler in one way, after a name for that way."""
    changes: dict[str, dict[str, Any]] = {}
    for dropped in reversed(draw.features):
        changes[dropped] = {"features": tuple(name for name in draw.features if name != dropped)}
    changes["optimizer"] = {"optimizer": "SGD"}
    changes["stage"] = {"stage": 0}
    changes["zeroing"] = {"zeroing": ZEROINGS[0]}
    changes["batch"] = {"global_batch": 4, "micro_batch": 2}
    changes |= {axis: {"mesh": axis} for axis in draw.mesh.split(",") if axis in MESHES}
    for name, change in changes.items():
        simpler = draw.replace(**change)
        if simpler != draw and _is_valid(simpler):
            yield name, simpler


def in_full(draw: Draw) -> str:
    """The draw, with a line for the meaning of each feature."""
    lines = [f"{draw.framework} seed {draw.seed}: {draw}"]
    lines += [f"  {name:22} {FEATURES[name].meaning}" for name in draw.features]
    return "\n".join(lines)


def _needed_features(draw: Draw) -> set[str]:
    return {name for axis, name in _NEEDED_BY_AXIS.items() if draw.size(axis) > 1}


def _is_valid(draw: Draw) -> bool:
    has_needed = _needed_features(draw) <= set(draw.features)
    return has_needed and all(FEATURES[name].fits(draw) for name in draw.features)
