"""Tensor parallelism. Each rank computes on its shard of a weight, which is [in, out]."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.parallel.comm import AxisComm
from elastic.frameworks.paddle.parallel.context import ParallelContext
from elastic.frameworks.paddle.training import seeds
from elastic.runtime.parallel import rng, validate
from elastic.runtime.parallel.param_sharding import local_features
from elastic.runtime.parallel.placement import TpSplit
from elastic.runtime.parallel.plan import Role, Roles


def tp_splits(roles: Roles) -> dict[str, TpSplit]:
    """Returns how tp shards each parameter, by name."""
    splits = {}
    for name, _, _ in (*roles["row"], *roles["embedding"]):
        splits[f"{name}.weight"] = TpSplit(dim=0)
    for name, _, fused in roles["column"]:
        splits[f"{name}.weight"] = TpSplit(1, fused)
        splits[f"{name}.bias"] = TpSplit(0, fused)
    for head in roles["head"]:
        splits[f"{head.name}.weight"] = TpSplit(vocabulary_dim(head, roles))
        splits[f"{head.name}.bias"] = TpSplit(dim=0)
    return splits


def features_of(linear: Any) -> tuple[int, int]:
    """Returns the input and output features of a linear layer."""
    return linear.weight.shape[0], linear.weight.shape[1]


def vocabulary_dim(head: Role, roles: Roles) -> int:
    """Returns the dimension of a head's words. One that is tied to the embedding is transposed."""
    if isinstance(head.module, nn.Linear):
        return 1
    is_tied = any(head.module.weight is table.module.weight for table in roles["embedding"])
    return 0 if is_tied or getattr(head.module, "transpose_y", False) else 1


def apply(roles: Roles, context: ParallelContext, device: str) -> None:
    """Replaces the `forward` of each layer that tp shards. The weights must still be whole."""
    assert context.tp is not None
    for _, layer, fused in roles["column"]:
        layer.forward = partial(
            _column, layer, context, device, validate.computed_weights(layer), fused
        )
    for _, layer, _ in roles["row"]:
        layer.forward = partial(_row, layer, context, device, validate.computed_weights(layer))
    for _, layer, _ in roles["embedding"]:
        layer.forward = partial(_embedding, layer, context.tp, layer.weight.shape[0])
    for head in roles.distinct("head"):
        words = head.module.weight.shape[vocabulary_dim(head, roles)]
        context.vocabulary = words
        head.module.forward = partial(_head, head.name, head.module.forward, context, words)


def to_local_vocabulary(words: Tensor, tp: AxisComm, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Returns the words as rows of this rank's shard, and a mask of those that another has.

    A word outside the vocabulary stays out of range, and so raises.
    """
    start, length = tp.local_range(vocabulary)
    is_own = (words >= start) & (words < start + length)
    is_foreign = (words >= 0) & (words < vocabulary) & ~is_own
    return zeroed_where(is_foreign, words - start), is_foreign


def zeroed_where(is_zero: Tensor, values: Tensor) -> Tensor:
    """Returns the values with zeros where the mask is set."""
    return paddle.where(is_zero, paddle.zeros([], values.dtype), values)


def _column(
    layer: nn.Linear,
    context: ParallelContext,
    device: str,
    computed: set[str],
    fused: int,
    input: Tensor,
) -> Tensor:
    """Computes this rank's output features from the whole input."""
    assert context.tp is not None
    weight = layer.weight
    bias = layer.bias
    # `weight_norm` and the like need the whole, so their own parameters are not sharded.
    if "weight" in computed:
        weight = local_features(context.tp.fan_out(weight), context.tp, dim=1, fused=fused)
    if "bias" in computed:
        bias = local_features(context.tp.fan_out(bias), context.tp, dim=0, fused=fused)
    # Query, key and value read one tensor, whose gradient then needs only one all-reduce.
    if not (context.fanned_out and context.fanned_out[0] is input):
        context.fanned_out[:] = input, context.tp.fan_out(input)
    _reseed(partial(rng.diverged, rank=context.tp.rank), device)
    return functional.linear(context.fanned_out[1], weight, bias)


def _row(
    layer: nn.Linear, context: ParallelContext, device: str, computed: set[str], input: Tensor
) -> Tensor:
    """Computes the whole output from this rank's input features."""
    assert context.tp is not None
    context.fanned_out.clear()
    _reseed(rng.converged, device)
    weight = layer.weight
    if "weight" in computed:
        weight = local_features(context.tp.fan_out(weight), context.tp, dim=0, fused=1)
    output = context.tp.sum(functional.linear(input, weight))
    return output if layer.bias is None else output + layer.bias.astype(output.dtype)


def _reseed(change: Callable[[int], int | None], device: str) -> None:
    # The device's own generator, since `recompute` restores no other.
    *_, generator = seeds.generators(device).values()
    seed = change(generator.initial_seed())
    if seed is not None:
        generator.manual_seed(seed)


def _embedding(layer: Any, tp: AxisComm, vocabulary: int, x: Tensor) -> Tensor:
    places, is_zero = to_local_vocabulary(x, tp, vocabulary)
    padding = _compat.padding_index(layer)
    if padding is not None:
        # In Paddle, padding looks up zeros, whatever its row holds.
        is_zero = is_zero | (x == padding % vocabulary)
    return tp.sum(zeroed_where(is_zero.unsqueeze(-1), functional.embedding(places, layer.weight)))


def _head(
    name: str,
    forward: Callable[..., Tensor],
    context: ParallelContext,
    vocabulary: int,
    states: Tensor,
    *arguments: Any,
    **keywords: Any,
) -> Tensor:
    assert context.tp is not None
    logits = forward(context.tp.fan_out(states), *arguments, **keywords)
    if not isinstance(logits, Tensor) or logits.shape[-1] != context.tp.local_range(vocabulary)[1]:
        raise TrainingError(
            f"{name} has the role head, so it must return its input times its weight. Give "
            "elastic.parallelize a plan in which it has the role last."
        )
    return context.tp.gather(logits, -1, vocabulary) if context.gathers_outputs else logits
