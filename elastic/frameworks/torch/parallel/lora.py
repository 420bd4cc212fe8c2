"""Initializes PEFT's LoRA adapters on a meta model, whose base weights may come from a file."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import nn

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat as hugging_face

# By an adapter's name, its `init_lora_weights`.
Adapters = dict[str, bool | str]

# The others, such as PiSSA, are computed from the base weights, and may change those.
_INDEPENDENT_OF_BASE = (True, False, "gaussian")
_MATRICES = ("lora_A", "lora_B", "lora_embedding_A", "lora_embedding_B")


def plain_adapters(model: nn.Module) -> Adapters:
    """Returns the LoRA adapters whose initial values do not depend on the base weights."""
    configs: dict[str, Any] = {}
    for module in model.modules():
        configs |= hugging_face.peft_configs_of(module) or {}
    return {
        name: config.init_lora_weights
        for name, config in configs.items()
        if getattr(config, "init_lora_weights", None) in _INDEPENDENT_OF_BASE
    }


def is_of(parameter: str, adapters: Adapters) -> bool:
    """Whether the name is that of a matrix of one of those adapters."""
    return any(
        f".{matrix}.{name}." in f".{parameter}." for matrix in _MATRICES for name in adapters
    )


def initializers(name: str, layer: Any, adapters: Adapters) -> list[Callable[[], object]]:
    """Returns what initializes the adapters of one module, which mostly has none."""
    if not hasattr(type(layer), "reset_lora_parameters"):
        return []
    own = [adapter for adapter in layer.r if adapter in adapters]
    if len(own) < len(layer.r):
        return [partial(_refuse, name)]
    return [partial(layer.reset_lora_parameters, adapter, adapters[adapter]) for adapter in own]


def _refuse(name: str) -> None:
    raise TrainingError(
        f"{name} has an adapter that is computed from the base weights, which are on the meta "
        "device. Use init_lora_weights=True, or build the model on the CPU."
    )
