"""Tensor parallelism. Weights are DTensors, and each rank computes on its own part of them."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from elastic.frameworks.torch.parallel.cuts import Cuts, in_own_vocabulary
from elastic.frameworks.torch.training import seeds
from elastic.runtime.parallel.plan import Roles


def apply(roles: Roles, cuts: Cuts) -> None:
    forwards: dict[str, Any] = {
        "column": _column,
        "row": _row,
        "embedding": _embedding,
        "head": _head,
    }
    for role, forward in forwards.items():
        for _, module, _ in roles[role]:
            module.forward = partial(forward, module, cuts)
    for _, module, _ in roles["head"]:
        cuts.vocabulary = module.get_parameter("weight").shape[0]


def local(weight: Any) -> Any:
    return weight.to_local() if isinstance(weight, DTensor) else weight


def _column(module: nn.Linear, cuts: Cuts, input: Tensor) -> Tensor:
    assert cuts.tp is not None
    # Query, key and value read one tensor, whose gradient then needs only one all-reduce.
    if not (cuts.fanned_out and cuts.fanned_out[0] is input):
        cuts.fanned_out[:] = input, cuts.tp.fan_out(input)
    seeds.diverge(cuts.tp.rank, input.device)
    return functional.linear(cuts.fanned_out[1], local(module.weight), local(module.bias))


def _row(module: nn.Linear, cuts: Cuts, input: Tensor) -> Tensor:
    assert cuts.tp is not None
    cuts.fanned_out.clear()
    seeds.converge(input.device)
    output = cuts.tp.sum(functional.linear(input, local(module.weight)))
    return output if module.bias is None else output + module.bias.to(output.dtype)


def _embedding(module: nn.Embedding, cuts: Cuts, input: Tensor) -> Tensor:
    assert cuts.tp is not None
    start, length = cuts.tp.own_range(module.num_embeddings)
    places, is_foreign = in_own_vocabulary(input, cuts.tp, module.num_embeddings)
    padding = -1 if module.padding_idx is None else module.padding_idx - start
    rows = functional.embedding(
        places, local(module.weight), padding if 0 <= padding < length else None
    )
    return cuts.tp.sum(torch.masked_fill(rows, is_foreign[..., None], 0))


def _head(module: nn.Linear, cuts: Cuts, input: Tensor) -> Tensor:
    assert cuts.tp is not None
    logits = functional.linear(cuts.tp.fan_out(input), local(module.weight), local(module.bias))
    return cuts.tp.gather(logits, -1, module.out_features) if cuts.gathers_outputs else logits
