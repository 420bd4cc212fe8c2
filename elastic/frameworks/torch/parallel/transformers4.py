"""Gives transformers 4.57's models the form that they have from 5.0 on, where sharding needs it.

Names and results stay as they are. Each function leaves any other model alone.
"""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from elastic.frameworks.torch.parallel.comm import AxisComm
from elastic.frameworks.torch.training.pretrained import pretrained_in
from elastic.runtime.parallel.plan import Roles

_SPARSE_BLOCKS = ("MixtralSparseMoeBlock", "Qwen2MoeSparseMoeBlock", "Qwen3MoeSparseMoeBlock")

# Rotary embeddings


def compute_meta_frequencies(model: nn.Module) -> None:
    """Computes a meta model's rotary frequencies, which only `__init__` would set."""
    rotaries: list[Any] = [module for module in model.modules() if "rope_init_fn" in vars(module)]
    for rotary in rotaries:
        if rotary.inv_freq.is_meta:
            with torch.device("cpu"):
                frequencies, _ = rotary.rope_init_fn(rotary.config, torch.device("cpu"))
            rotary.original_inv_freq = frequencies
            rotary.inv_freq = frequencies.to(rotary.inv_freq.dtype)


# Pipelines


def record_no_outputs(model: nn.Module) -> None:
    """Turns recording off on a stage that ends the pass early, and whose output nobody gets.

    To record hidden states or attentions, releases up to early 5.x wrap each layer's `forward`, and
    unwrap it only if the pass runs to its end. Every micro-batch would leave a wrapper behind.
    """
    if pretrained := pretrained_in(model):
        pretrained.base_model.register_forward_pre_hook(_without_recording, with_kwargs=True)


def _without_recording(module: Any, arguments: Any, keywords: dict[str, Any]) -> tuple[Any, Any]:
    flags = ("output_hidden_states", "output_attentions")
    asked = [flag for flag in flags if keywords.get(flag) or getattr(module.config, flag, False)]
    return arguments, keywords | dict.fromkeys(asked, False)


# Mixtures of experts, which have a module for each expert


class ExpertList(nn.Module):
    """The experts of one layer, under their own numbers. FSDP2 would refuse a `ModuleList`."""

    def __init__(self, experts: nn.ModuleList) -> None:
        super().__init__()
        for number, expert in enumerate(experts):
            self.add_module(str(number), expert)
        # The ranks among which FSDP2 shards these experts, if it does.
        self.sharding: AxisComm | None = None

    def __len__(self) -> int:
        return len(list(self.children()))

    def __iter__(self) -> Iterator[nn.Module]:
        return self.children()

    def __getitem__(self, number: int) -> nn.Module:
        return self.get_submodule(str(number))

    def keep_only(self, first: int, count: int) -> None:
        """Drops the experts that other ranks of ep have."""
        for number in range(len(self)):
            if not first <= number < first + count:
                delattr(self, str(number))

    def forward(self, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Runs each token through its experts. `chosen` counts from this rank's first.

        As in transformers, an expert that no token has chosen does not run. It then has no
        gradient, and the optimizer leaves it alone.
        """
        experts = list(self)
        loads = torch.bincount(chosen.flatten(), minlength=len(experts))
        if self.sharding:
            # FSDP2 needs the same parameters to have gradients on all of its ranks.
            loads = self.sharding.max(loads)
        # Made from the input, so that a rank with no tokens still runs backward.
        output = states.masked_fill(states.new_ones((), dtype=torch.bool), 0)
        for number in loads.nonzero().flatten().tolist():
            choices, tokens = torch.where(chosen.t() == number)
            weighted = experts[number](states[tokens]) * weights[tokens, choices, None]
            output.index_add_(0, tokens, weighted.to(output.dtype))
        return output


def make_experts_callable(model: nn.Module) -> None:
    """Moves each sparse block's loop over its experts into a module, where ep can wrap it."""
    blocks: list[Any] = [module for module in model.modules() if _is_sparse_block(module)]
    for block in blocks:
        block.experts = ExpertList(block.experts)
        block.forward = partial(_run_sparse_block, block)


def _is_sparse_block(module: nn.Module) -> bool:
    has_list = isinstance(getattr(module, "experts", None), nn.ModuleList)
    return has_list and _is_transformers(module, _SPARSE_BLOCKS)


def _run_sparse_block(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    jitter = getattr(block, "jitter_noise", 0)
    if block.training and jitter > 0:
        hidden_states = hidden_states * torch.empty_like(hidden_states).uniform_(
            1 - jitter, 1 + jitter
        )
    states = hidden_states.flatten(0, 1)
    logits = block.gate(states)
    weights, chosen = logits.softmax(-1, dtype=torch.float32).topk(block.top_k)
    if getattr(block, "norm_topk_prob", True):
        weights = weights / weights.sum(-1, keepdim=True)
    output = block.experts(states, chosen, weights.to(states.dtype))
    if hasattr(block, "shared_expert"):
        output = output + block.shared_expert_gate(states).sigmoid() * block.shared_expert(states)
    return output.reshape(hidden_states.shape), logits


# Qwen2-MoE, whose attention and layers are of an older kind than the other families'


def use_attention_interface(roles: Roles) -> None:
    """Swaps in Qwen2's attention, which computes the same and can be intercepted."""
    old_kinds = ("Qwen2MoeAttention", "Qwen2MoeSdpaAttention", "Qwen2MoeFlashAttention2")
    for _, attention, _ in roles["attention"]:
        if _is_transformers(attention, old_kinds) and not hasattr(attention, "scaling"):
            qwen2 = importlib.import_module("transformers.models.qwen2.modeling_qwen2")
            config = attention.config
            slides = config.use_sliding_window and attention.layer_idx >= config.max_window_layers
            attention.__class__ = qwen2.Qwen2Attention
            attention.scaling = attention.head_dim**-0.5
            attention.sliding_window = config.sliding_window if slides else None


def unwrap_layer_outputs(roles: Roles) -> list[str]:
    """Makes the layers that return a tuple return its tensor, and gives their names."""
    names = []
    for name, layer, _ in roles["layer"]:
        # From 5.0 on its attention has no rotary embedding of its own, and it returns a tensor.
        is_qwen2_moe = _is_transformers(layer, ("Qwen2MoeDecoderLayer",))
        if is_qwen2_moe and hasattr(layer.self_attn, "rotary_emb"):
            layer.forward = partial(_first_output, layer.forward)
            names.append(name)
    return names


def wrap_layer_outputs(model: nn.Module, names: list[str]) -> None:
    """Makes those layers, or their stubs, return a tuple again after all our hooks."""
    for name in names:
        model.get_submodule(name).register_forward_hook(_as_tuple)


def _first_output(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    return forward(*arguments, **keywords)[0]


def _as_tuple(_: nn.Module, arguments: Any, output: Tensor) -> tuple[Tensor, None]:
    # In place of the attention's weights or the router's logits.
    return output, None


def _is_transformers(module: nn.Module, class_names: tuple[str, ...]) -> bool:
    """Whether it is exactly one of those classes. A subclass may compute something else."""
    kind = type(module)
    return kind.__module__.startswith("transformers.") and kind.__name__ in class_names
