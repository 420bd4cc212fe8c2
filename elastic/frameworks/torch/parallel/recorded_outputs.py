"""Gathers a `transformers` model's hidden states and attentions, of which a rank has shards."""

from collections.abc import MutableMapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from elastic.frameworks.torch.parallel.context import ParallelContext
from elastic.frameworks.torch.parallel.pipeline import after_earlier_stages
from elastic.frameworks.torch.training.pretrained import pretrained_in


def make_whole(model: nn.Module, context: ParallelContext, layers: int) -> None:
    """Hooks the model to gather them. `layers` is how many it has on all stages."""
    if pretrained := pretrained_in(model):
        pretrained.base_model.register_forward_hook(partial(_complete, context, layers))


def _complete(
    context: ParallelContext, layers: int, base: Any, arguments: Any, output: Any
) -> None:
    # The model's own loss reads neither, and an earlier stage has no output.
    if not (context.gathers_outputs and isinstance(output, MutableMapping)):
        return
    if states := output.get("hidden_states"):
        tokens = output["last_hidden_state"].shape[1] if context.sp else 0
        states = tuple(_with_all_tokens(state, tokens, context) for state in states)
        total = layers + 1 if context.pipeline else 0
        output["hidden_states"] = after_earlier_stages(states, total, "hidden_states")
    if attentions := output.get("attentions"):
        heads = getattr(base.config, "num_attention_heads", 0)
        attentions = tuple(_with_all_heads(weights, heads, context) for weights in attentions)
        total = layers if context.pipeline else 0
        output["attentions"] = after_earlier_stages(attentions, total, "attentions")


def _with_all_tokens(state: Any, tokens: int, context: ParallelContext) -> Any:
    if context.sp and isinstance(state, Tensor) and state.shape[1] < tokens:
        return context.sp.gather(state, 1, tokens)
    return state


def _with_all_heads(weights: Any, heads: int, context: ParallelContext) -> Any:
    """Gathers [batch, heads, tokens, tokens]. sp has sharded the heads that tp had left."""
    for axis in (context.sp, context.tp):
        if axis and isinstance(weights, Tensor) and weights.shape[1] < heads:
            weights = axis.gather(weights, 1, weights.shape[1] * axis.size)
    return weights
