"""Recognises `transformers`' models, without importing it."""

import sys
from typing import Any

from torch import nn


def is_pretrained(module: nn.Module) -> bool:
    """Returns whether the module is a `PreTrainedModel`."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, kind)


def pretrained_in(model: nn.Module) -> Any:
    """Returns the outermost `PreTrainedModel` in the model, or None."""
    return next(filter(is_pretrained, model.modules()), None)


def prefix_of(inner: nn.Module, model: nn.Module) -> str:
    """Returns what the names of a submodule's parameters begin with in the model."""
    name = next(name for name, module in model.named_modules() if module is inner)
    return f"{name}." if name else ""
