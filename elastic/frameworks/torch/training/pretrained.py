"""Recognising `transformers`' models, without importing it."""

import sys
from typing import Any

from torch import nn

CAUSAL = ("ForCausalLM", "LMHeadModel")


def is_pretrained(module: nn.Module) -> bool:
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind)


def pretrained_in(model: nn.Module) -> Any:
    """The outermost, if there is one."""
    return next(filter(is_pretrained, model.modules()), None)


def prefix_of(inner: nn.Module, model: nn.Module) -> str:
    name = next(name for name, module in model.named_modules() if module is inner)
    return f"{name}." * bool(name)


def is_kind(model: nn.Module, endings: tuple[str, ...]) -> bool:
    """transformers says what a model is for in the name of its class."""
    return any(kind.__name__.endswith(endings) for kind in type(model).__mro__)
