"""Guesses the internal names, like `linear_0.w_0`, under which Paddle saves an optimizer's state.

A process numbers the layers of each class as it builds them. For a model that never was in
Paddle, the classes must be told from the tensors, and the order from that of their keys.
"""

import re
from collections import Counter
from collections.abc import Mapping

from elastic.checkpoint.state.lazy import LazyTensor

_EMBEDDING = re.compile(r"emb|wte|wpe", re.IGNORECASE)
# PaddleNLP's `llama.embed_tokens` goes with a head of the class `LlamaLMHead`.
_FAMILY = re.compile(r"(?!model\.)(\w+)\.embed_tokens\.")
# By a layer's attribute, how its internal name ends.
_SUFFIXES = {"weight": "w_0", "bias": "b_0", "_mean": "w_1", "_variance": "w_2"}


def internal_names(model: Mapping[str, LazyTensor], known: Mapping[str, str]) -> dict[str, str]:
    """Names every tensor. Tied ones share a name, and no others do unless `known` says so."""
    names = {tensor: known[key] for key, tensor in model.items() if key in known}
    taken = {name.partition(".")[0] for name in names.values()}
    next_numbers: Counter[str] = Counter()

    def new_name(layer_class: str) -> str:
        while f"{layer_class}_{next_numbers[layer_class]}" in taken:
            next_numbers[layer_class] += 1
        name = f"{layer_class}_{next_numbers[layer_class]}"
        taken.add(name)
        return name

    layers: dict[str, dict[str, LazyTensor]] = {}
    for key, tensor in model.items():
        path, _, attribute = key.rpartition(".")
        layers.setdefault(path, {})[attribute] = tensor
    family = _FAMILY.match(next(iter(model), ""))

    # Of the last convolution, since the batch norm that follows it has as many.
    spatial_dims = 1
    for path, tensors in layers.items():
        if "weight" in tensors and len(tensors["weight"].shape) > 2:
            spatial_dims = len(tensors["weight"].shape) - 2
        layer_class = _class_of(path, tensors, spatial_dims)
        if path == "lm_head" and family:
            layer_class = f"{family[1]}_lm_head"
        layer_name = ""
        for attribute, tensor in tensors.items():
            if tensor in names:
                continue
            if layer_class and attribute in _SUFFIXES:
                layer_name = layer_name or new_name(layer_class)
                names[tensor] = f"{layer_name}.{_SUFFIXES[attribute]}"
            elif tensor.is_buffer or not tensor.dtype.is_floating:
                names[tensor] = new_name("generated_tensor")
            else:
                names[tensor] = f"{new_name('create_parameter')}.w_0"
    return {key: known.get(key, names[tensor]) for key, tensor in model.items()}


def _class_of(path: str, tensors: Mapping[str, LazyTensor], spatial_dims: int) -> str | None:
    if "weight" not in tensors:
        return None
    ndim = len(tensors["weight"].shape)
    if ndim > 2:
        return f"conv{ndim - 2}d"
    if ndim == 2:
        is_embedding = "bias" not in tensors and _EMBEDDING.search(path.rpartition(".")[2])
        return "embedding" if is_embedding else "linear"
    if "_mean" in tensors or "running_mean" in tensors:
        return f"batch_norm{spatial_dims}d"
    # PaddleNLP's RMS norms get their weight from `paddle.create_parameter`.
    return "layer_norm" if "bias" in tensors else None
