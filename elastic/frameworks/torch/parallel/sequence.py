"""Sequence parallelism. In the layers a rank has some of the tokens; in attention, some heads."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from math import gcd
from typing import Any

import torch
from torch import Tensor, nn

from elastic.errors import TrainingError
from elastic.formatting import count, divisors
from elastic.frameworks.hugging_face import _compat as hugging_face
from elastic.frameworks.torch.parallel.comm import AxisComm, SequenceAxisComm
from elastic.frameworks.torch.parallel.context import ParallelContext
from elastic.frameworks.torch.training import nested
from elastic.runtime.parallel import stages
from elastic.runtime.parallel.framework import Call
from elastic.runtime.parallel.plan import Roles

_IMPLEMENTATION = "elastic_sequence_parallel"


def apply(model: nn.Module, roles: Roles, context: ParallelContext) -> None:
    """Shards the tokens at the first layer, gathers them after the last, and hooks attention."""
    assert context.sp is not None
    model.register_forward_pre_hook(partial(_with_whole_gradients, context.sp), with_kwargs=True)
    first = roles["layer"][0]
    last = roles["layer"][-1]
    first.module.register_forward_pre_hook(
        partial(_split_tokens, context.sp, first.name), with_kwargs=True
    )
    last.module.register_forward_hook(partial(_gather_tokens, context, last.name), with_kwargs=True)
    for _, module, _ in roles["attention"]:
        if hasattr(module, "config") and hasattr(module, "num_key_value_groups"):
            _intercept(module, context.sp, context.tp.size if context.tp else 1)
            context.has_rotary_angles = True
        else:
            module.forward = partial(_attend, module.forward, context.sp)


def _with_whole_gradients(
    sp: SequenceAxisComm, _: nn.Module, arguments: Any, keywords: Any
) -> Call | None:
    """Averages an input's gradient over sp, for a script that asks for it, as for a penalty."""
    if not any(given.requires_grad for given in nested.tensors_in((arguments, keywords))):
        return None
    call: Call = nested.map_tensors(sp.with_mean_gradient, (arguments, keywords))
    return call


def _split_tokens(
    sp: SequenceAxisComm, name: str, _: nn.Module, arguments: Any, keywords: Any
) -> Call:
    whole = stages.input_of(arguments, keywords, name)
    sp.check_length(whole.shape[1])
    return stages.with_input(sp.local_shard(whole, 1).contiguous(), arguments, keywords)


def _gather_tokens(
    context: ParallelContext, name: str, _: nn.Module, arguments: Any, keywords: Any, output: Any
) -> Tensor:
    part: Tensor = stages.require_tensor(output, name)
    sp = context.sp
    if not (sp and context.gathers_outputs):
        return part
    # Counting the tokens breaks a compiled graph.
    angles = keywords.get("position_embeddings") if context.has_rotary_angles else None
    tokens = angles[0].shape[1] if angles else sp.total(part.shape[1])
    return sp.gather(part, 1, tokens)


def _to_heads(sp: AxisComm, states: Tensor, lengths: list[int]) -> Tensor:
    """Turns [batch, heads, local tokens, width] into [batch, local heads, tokens, width]."""
    heads = states.shape[1]
    if heads % sp.size:
        raise TrainingError(
            f"sp={sp.size} does not divide the {count(heads, 'head')} that attention gets. Use "
            f"sp={divisors(heads)}."
        )
    rows = torch.unflatten(states, 1, (sp.size, -1)).permute(1, 3, 0, 2, 4).flatten(0, 1)
    return sp.exchange(rows, lengths, [lengths[sp.rank]] * sp.size).permute(1, 2, 0, 3)


def _to_tokens(sp: AxisComm, states: Tensor, lengths: list[int]) -> Tensor:
    """Inverts `_to_heads`."""
    rows = sp.exchange(states.permute(2, 0, 1, 3), [lengths[sp.rank]] * sp.size, lengths)
    return torch.unflatten(rows, 0, (sp.size, -1)).permute(2, 0, 3, 1, 4).flatten(1, 2)


def _attend(
    forward: Callable[..., Tensor], sp: AxisComm, *arguments: Any, **keywords: Any
) -> Tensor:
    """Runs a user's own attention on all the tokens of this rank's heads."""
    states = arguments[:3]
    others = arguments[3:]
    if len(states) < 3 or not all(
        isinstance(state, Tensor) and state.ndim == 4 for state in states
    ):
        raise TrainingError(
            "a module with the role attention takes query, key and value as its first arguments, "
            "each of shape [batch, heads, tokens, width]."
        )
    lengths = sp.lengths(sp.total(states[0].shape[2]))
    output = forward(*(_to_heads(sp, state, lengths) for state in states), *others, **keywords)
    return _to_tokens(sp, output, lengths)


def _intercept(module: Any, sp: AxisComm, tp: int) -> None:
    """Routes a `transformers` attention through `_attend_for_transformers`.

    Only this module's config changes, so that the model's masks suit the real implementation.
    """
    from transformers import AttentionInterface

    AttentionInterface.register(_IMPLEMENTATION, _attend_for_transformers)
    models_config = module.config
    module.config = copy.copy(module.config)
    hugging_face.set_attention_implementation(module.config, _IMPLEMENTATION)
    # With fewer key-value heads than ranks, each is given to several.
    own = models_config.num_attention_heads // module.num_key_value_groups // tp
    repeats = sp.size // gcd(own, sp.size)
    module.num_key_value_groups //= repeats
    hook = partial(_before_attention, sp, repeats, models_config)
    module.register_forward_pre_hook(hook, with_kwargs=True)


def _before_attention(
    sp: AxisComm, repeats: int, config: Any, _: nn.Module, arguments: Any, keywords: Any
) -> Call:
    """Gives attention the rotary angles of this rank's tokens, and what the exchange needs."""
    angles = keywords["position_embeddings"]
    lengths = sp.lengths(angles[0].shape[1])
    own = tuple(sp.local_shard(angle, 1) for angle in angles)
    return arguments, keywords | {
        "position_embeddings": own,
        _IMPLEMENTATION: (sp, lengths, repeats, hugging_face.attention_implementation(config)),
    }


def _attend_for_transformers(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *others: Any, **keywords: Any
) -> tuple[Tensor, Tensor | None]:
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    sp, lengths, repeats, name = keywords.pop(_IMPLEMENTATION)
    if key.shape[2] != query.shape[2]:
        raise TrainingError("sp cannot generate from a cache. Pass use_cache=False.")
    eager = sys.modules[type(module).__module__].eager_attention_forward
    if repeats > 1:
        key = torch.repeat_interleave(key, repeats, dim=1)
        value = torch.repeat_interleave(value, repeats, dim=1)
    states = (_to_heads(sp, state, lengths) for state in (query, key, value))
    attend = eager if name in (None, "eager") else ALL_ATTENTION_FUNCTIONS[name]
    output, weights = attend(module, *states, *others, **keywords)
    return _to_tokens(sp, output.transpose(1, 2), lengths).transpose(1, 2), weights
