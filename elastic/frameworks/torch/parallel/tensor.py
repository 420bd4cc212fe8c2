"""Tensor parallelism. Weights are DTensors, and each rank computes on its local shard."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from elastic.frameworks.torch.parallel import regions
from elastic.frameworks.torch.parallel.comm import AxisComm
from elastic.frameworks.torch.parallel.context import (
    DropoutRates,
    ParallelContext,
    to_local_vocabulary,
)
from elastic.runtime.parallel import validate
from elastic.runtime.parallel.check.checked_model import is_inside
from elastic.runtime.parallel.param_sharding import local_features
from elastic.runtime.parallel.plan import Roles
from elastic.runtime.parallel.stages import do_nothing


def apply(model: nn.Module, roles: Roles, context: ParallelContext) -> None:
    """Replaces the `forward` of each module that tp shards. The weights must still be whole."""
    assert context.tp is not None
    for name, module, fused in roles["column"]:
        rates = regions.dropout_rates(context, _owner_of_region(model, roles, name))
        computed = validate.computed_weights(module)
        module.forward = partial(_column, module, context, computed, fused, rates)
    for _, module, _ in roles["row"]:
        module.forward = partial(_row, module, context, validate.computed_weights(module))
    for _, module, _ in roles["embedding"]:
        module.forward = partial(_embedding, module, context)
    for _, module, _ in roles["head"]:
        module.forward = partial(_head, module, context)
        context.vocabulary = module.get_parameter("weight").shape[0]
    for name, module, fused in roles["column"]:
        # GPT-2's attention splits query, key and value by a size of its own.
        parent = model.get_submodule(name.rpartition(".")[0])
        width = features_of(module)[1] // fused
        if is_transposed(module) and vars(parent).get("split_size") == width:
            vars(parent)["split_size"] = width // context.tp.size
        if isinstance(parent, nn.TransformerEncoderLayer):
            # Without a hook, it evaluates by a fused kernel that never calls its linear layers.
            module.register_forward_pre_hook(do_nothing)


def _owner_of_region(model: nn.Module, roles: Roles, column: str) -> nn.Module:
    """Returns the smallest module around a column that also has a row."""
    name = column.rpartition(".")[0]
    while not any(is_inside(row.name, name) for row in roles["row"]):
        name = name.rpartition(".")[0]
    return model.get_submodule(name)


def is_transposed(module: nn.Module) -> bool:
    """Whether it is GPT-2's `Conv1D`: a linear layer whose weight is [in, out]."""
    forward = type(module).forward
    return (
        forward.__module__.startswith("transformers.") and forward.__qualname__ == "Conv1D.forward"
    )


def is_scaled_embedding(module: nn.Module) -> bool:
    """Whether it is one like Gemma's, which multiplies what it looks up by `embed_scale`."""
    forward = type(module).forward
    is_theirs = forward.__module__.startswith("transformers.") and hasattr(module, "embed_scale")
    return is_theirs and forward.__qualname__.endswith("ScaledWordEmbedding.forward")


def features_of(linear: Any) -> tuple[int, int]:
    """Returns the input and output features of a linear layer."""
    if is_transposed(linear):
        return linear.nx, linear.nf
    if "weight" in validate.computed_weights(linear):
        return linear.in_features, linear.out_features
    return linear.weight.shape[1], linear.weight.shape[0]


def local(weight: Any) -> Any:
    """Returns a DTensor's local shard, and anything else as it is."""
    return weight.to_local() if isinstance(weight, DTensor) else weight


def _local_weight(
    module: nn.Linear, tp: AxisComm, computed: set[str], *, dim: int, fused: int
) -> Tensor:
    """Returns this rank's shard along `dim` of the weight as [out, in]."""
    weight = module.weight if "weight" in computed else local(module.weight)
    if is_transposed(module):
        weight = weight.t()
    if "weight" in computed:
        # A parametrization needs the whole, so its own parameters are not sharded.
        weight = local_features(tp.fan_out(weight), tp, dim, fused)
    return weight


def _column(
    module: nn.Linear,
    context: ParallelContext,
    computed: set[str],
    fused: int,
    rates: DropoutRates,
    input: Tensor,
) -> Tensor:
    """Computes this rank's output features from the whole input."""
    assert context.tp is not None
    weight = _local_weight(module, context.tp, computed, dim=0, fused=fused)
    bias = local(module.bias)
    if "bias" in computed:
        bias = local_features(context.tp.fan_out(bias), context.tp, dim=0, fused=fused)
    return functional.linear(regions.enter(context, input, rates), weight, bias)


def _row(module: nn.Linear, context: ParallelContext, computed: set[str], input: Tensor) -> Tensor:
    """Computes the whole output from this rank's input features."""
    assert context.tp is not None
    regions.leave(context, input.device)
    weight = _local_weight(module, context.tp, computed, dim=1, fused=1)
    output = context.tp.sum(functional.linear(input, weight))
    bias = module.bias
    return output if bias is None else output + bias.to(output.dtype)


def _embedding(module: nn.Embedding, context: ParallelContext, input: Tensor) -> Tensor:
    """Looks up the words of this rank's shard of the vocabulary, and sums over the ranks."""
    assert context.tp is not None
    start, length = context.tp.local_range(module.num_embeddings)
    places, is_foreign = to_local_vocabulary(input, context.tp, module.num_embeddings)
    padding = -1 if module.padding_idx is None else module.padding_idx - start
    rows = functional.embedding(
        places, local(module.weight), padding if 0 <= padding < length else None
    )
    rows = context.tp.sum(torch.masked_fill(rows, is_foreign[..., None], 0))
    if is_scaled_embedding(module):
        scale: Any = module.embed_scale
        rows = rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)
    return rows


def _head(module: nn.Linear, context: ParallelContext, input: Tensor) -> Tensor:
    """Computes this rank's logits, and gathers them unless our own loss takes them sharded."""
    assert context.tp is not None
    logits = functional.linear(context.tp.fan_out(input), local(module.weight), local(module.bias))
    return context.tp.gather(logits, -1, module.out_features) if context.gathers_outputs else logits
