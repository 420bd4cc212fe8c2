"""The folder that PEFT loads an adapter from, made from the whole state of its model."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats import indexed
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.filesystem import StoragePath, explain_os_errors
from elastic.formatting import listed

CONFIG = "adapter_config.json"
# Where a `PeftModel` has its base model, and so how every name in an adapter's file begins.
BASE = "base_model.model."
# By `peft_type`, how the names of a layer's own weights begin.
_PREFIXES = {"LORA": "lora_", "IA3": "ia3_", "LOHA": "hada_", "LOKR": "lokr_"}


@dataclass(frozen=True)
class Adapted:
    """A model that has adapters."""

    # Its name in the state, and how the keys of its base model begin.
    key: str
    prefix: str
    # By the name of the adapter.
    configs: Mapping[str, Mapping[str, Any]]
    # How the keys of resized embeddings begin, after the prefix.
    embeddings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Adapter:
    """What goes into one adapter's folder."""

    name: str
    config: Mapping[str, Any]
    # Its name in the file, by its key in the model.
    names: dict[str, str]
    tensors: dict[str, LazyTensor]


def adapters_of(model: Mapping[Any, object], adapted: Adapted) -> list[Adapter]:
    """Picks each adapter's tensors out of the state dict of its whole model."""
    base_model = {
        key.removeprefix(adapted.prefix): tensor
        for key, tensor in model.items()
        if isinstance(key, str) and key.startswith(adapted.prefix)
        if isinstance(tensor, LazyTensor)
    }
    adapters = []
    for name, config in adapted.configs.items():
        names = _names_in_file(base_model, name, adapted)
        tensors = {BASE + saved: base_model[key] for key, saved in names.items()}
        by_full_key = {adapted.prefix + key: BASE + saved for key, saved in names.items()}
        adapters.append(Adapter(name, config, by_full_key, tensors))
    return adapters


def write(
    adapters: list[Adapter], destination: StoragePath, progress: Callable[[int], object]
) -> None:
    """Writes the folders that `save_pretrained` would."""
    for adapter in adapters:
        # As PEFT does.
        folder = destination if adapter.name == "default" else destination / adapter.name
        with explain_os_errors("write", folder):
            folder.make_folder()
            text = json.dumps(adapter.config, indent=2, sort_keys=True)
            (folder / CONFIG).replace_with(text.encode())
        file = folder / "adapter_model.safetensors"
        indexed.write_tensors(adapter.tensors, file, progress, metadata={"format": "pt"})
        with explain_os_errors("write", folder):
            folder.sync()


def _names_in_file(model: dict[str, LazyTensor], adapter: str, adapted: Adapted) -> dict[str, str]:
    """Returns the keys of the tensors that belong in an adapter's file, with their names there."""
    config = adapted.configs[adapter]
    kind = str(config.get("peft_type"))
    prefix = _PREFIXES.get(kind)
    if prefix is None:
        raise CheckpointError(
            f"the adapter {adapter!r} is of type {kind}, and --to peft writes only "
            f"{listed(list(_PREFIXES))}. Load the checkpoint into the model with "
            "elastic.checkpoint.load, and call its save_pretrained."
        )
    quoted = re.escape(adapter)
    weight = re.compile(rf"((?:.*\.)?(?:{prefix}\w+|trainable_tokens_delta))\.{quoted}(\.\w+)?")
    copied = re.compile(rf"(.*)\.modules_to_save\.{quoted}(\..*)")
    names: dict[str, str] = {}
    for key in model:
        match = weight.fullmatch(key)
        if match:
            # The adapter's name is left out, and for DoRA's vector what follows it too.
            before, after = match.groups(default="")
            names[key] = before if before.endswith("lora_magnitude_vector") else before + after
    if not names:
        raise CheckpointError(
            f"the source has no weights of a {kind} adapter named {adapter!r}, such as "
            f"{BASE}q_proj.{prefix}A.{adapter}.weight. Give the checkpoint of a PEFT model."
        )
    layers = {key.rpartition(prefix)[0] for key in names}
    for key in model:
        match = copied.fullmatch(key)
        if match:
            names[key] = match[1] + match[2]
        elif _is_of_base(key, prefix) and (
            key.startswith(adapted.embeddings) or _is_trained_bias(key, config, layers)
        ):
            names[key] = key
    return names


def _is_of_base(key: str, prefix: str) -> bool:
    parts = (prefix, "modules_to_save", "original_module", "trainable_tokens_")
    return not any(step.startswith(parts) for step in key.split("."))


def _is_trained_bias(key: str, config: Mapping[str, Any], layers: set[str]) -> bool:
    which = str(config.get("bias"))
    if which == "all":
        return key.rpartition(".")[2] == "bias"
    layer = key.removesuffix("base_layer.bias")
    return which.endswith("_only") and layer != key and layer in layers
