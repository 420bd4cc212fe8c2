"""The internal names, like `linear_0.w_0`, under which Paddle saves an optimizer's state.

A process numbers the layers of each class as it builds them. For a model that never was in
Paddle, the classes must be told from the tensors, and the order from that of their keys.
"""

import re
from collections import Counter
from collections.abc import Mapping

from elastic.checkpoint.lazy import LazyTensor

_EMBEDDING = re.compile(r"emb|wte|wpe", re.IGNORECASE)
# PaddleNLP's `llama.embed_tokens` goes with a head of the class `LlamaLMHead`.
_FAMILY = re.compile(r"(?!model\.)(\w+)\.embed_tokens\.")
_SLOTS = {"weight": "w_0", "bias": "b_0", "_mean": "w_1", "_variance": "w_2"}


def internal_names(model: Mapping[str, LazyTensor], known: Mapping[str, str]) -> dict[str, str]:
    """For every tensor. Tied ones share a name, and no others do unless `known` says so."""
    names = {tensor: known[key] for key, tensor in model.items() if key in known}
    taken = {name.partition(".")[0] for name in names.values()}
    layers: dict[str, dict[str, LazyTensor]] = {}
    for key, tensor in model.items():
        path, _, slot = key.rpartition(".")
        layers.setdefault(path, {})[slot] = tensor
    built: Counter[str] = Counter()

    def build(kind: str) -> str:
        while (name := f"{kind}_{built[kind]}") in taken:
            built[kind] += 1
        taken.add(name)
        return name

    convolved = 1
    for path, tensors in layers.items():
        if "weight" in tensors and len(tensors["weight"].shape) > 2:
            convolved = len(tensors["weight"].shape) - 2
        kind, layer = _class_of(path, tensors, convolved), ""
        if path == "lm_head" and (family := _FAMILY.match(next(iter(model)))):
            kind = f"{family[1]}_lm_head"
        for slot, tensor in tensors.items():
            if tensor in names:
                continue
            if kind and slot in _SLOTS:
                layer = layer or build(kind)
                names[tensor] = f"{layer}.{_SLOTS[slot]}"
            elif tensor.is_buffer or not tensor.dtype.is_floating:
                names[tensor] = build("generated_tensor")
            else:
                names[tensor] = f"{build('create_parameter')}.w_0"
    return {key: known.get(key, names[tensor]) for key, tensor in model.items()}


def _class_of(path: str, tensors: Mapping[str, LazyTensor], convolved: int) -> str | None:
    if "weight" not in tensors:
        return None
    rank = len(tensors["weight"].shape)
    if rank > 2:
        return f"conv{rank - 2}d"
    if rank == 2:
        is_embedding = "bias" not in tensors and _EMBEDDING.search(path.rpartition(".")[2])
        return "embedding" if is_embedding else "linear"
    if "_mean" in tensors or "running_mean" in tensors:
        return f"batch_norm{convolved}d"
    # PaddleNLP's RMS norms get their weight from `paddle.create_parameter`.
    return "layer_norm" if "bias" in tensors else None
