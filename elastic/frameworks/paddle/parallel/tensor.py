"""Tensor parallelism. Each rank computes on its own part of a weight, which is [in, out]."""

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
from elastic.runtime.parallel.plan import Role, Roles


def dimensions(roles: Roles) -> dict[str, tuple[int, int]]:
    """By a parameter's name: the dimension that tp shards, and how many weights are fused in it."""
    found = {f"{it.name}.weight": (0, 1) for it in (*roles["row"], *roles["embedding"])}
    for name, _, parts in roles["column"]:
        found |= {f"{name}.weight": (1, parts), f"{name}.bias": (0, parts)}
    for head in roles["head"]:
        found[f"{head.name}.weight"] = vocabulary_dim(head, roles), 1
        found[f"{head.name}.bias"] = 0, 1
    return found


def features_of(linear: Any) -> tuple[int, int]:
    """How many go in and come out."""
    return linear.weight.shape[0], linear.weight.shape[1]


def vocabulary_dim(head: Role, roles: Roles) -> int:
    """A head that is tied to the embedding multiplies by the transposed weight."""
    if isinstance(head.module, nn.Linear):
        return 1
    is_tied = any(head.module.weight is it.module.weight for it in roles["embedding"])
    return 0 if is_tied or getattr(head.module, "transpose_y", False) else 1


def apply(roles: Roles, context: ParallelContext, device: str) -> None:
    """While the weights are whole."""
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
        context.vocabulary = words = head.module.weight.shape[vocabulary_dim(head, roles)]
        head.module.forward = partial(_head, head.name, head.module.forward, context, words)


def to_local_vocabulary(words: Tensor, tp: AxisComm, vocabulary: int) -> tuple[Tensor, Tensor]:
    """And which are another rank's. One that is nobody's stays out of range, and so raises."""
    start, length = tp.local_range(vocabulary)
    is_own = (words >= start) & (words < start + length)
    is_foreign = (words >= 0) & (words < vocabulary) & ~is_own
    return zeroed_where(is_foreign, words - start), is_foreign


def zeroed_where(is_zero: Tensor, values: Tensor) -> Tensor:
    return paddle.where(is_zero, paddle.zeros([], values.dtype), values)


def _column(
    layer: nn.Linear,
    context: ParallelContext,
    device: str,
    computed: set[str],
    fused: int,
    input: Tensor,
) -> Tensor:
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
    if (seed := change(generator.initial_seed())) is not None:
        generator.manual_seed(seed)


def _embedding(layer: Any, tp: AxisComm, vocabulary: int, x: Tensor) -> Tensor:
    places, is_zero = to_local_vocabulary(x, tp, vocabulary)
    if (padding := _compat.padding_index(layer)) is not None:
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
