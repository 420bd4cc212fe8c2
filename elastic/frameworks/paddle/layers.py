"""A layer's state, under the keys that it has with no wrapper around any part of it."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from paddle import Tensor, nn

from elastic.checkpoint.live import Unfolded
from elastic.frameworks.paddle import layouts

# By the name of a wrapper's class, to spare the imports: the attribute that holds the layer.
_WRAPPERS = {
    "DataParallel": "_layers",
    "MetaParallelBase": "_layers",
    "GroupShardedStage2": "_layer",
}
# Paddle keeps these as parameters, although the forward pass is what changes them.
_STATISTICS = ("_mean", "_variance", "weight_u", "weight_v")


def wrapped(layer: nn.Layer) -> str | None:
    """The attribute under which a wrapper holds its layer."""
    for kind in type(layer).__mro__:
        if _WRAPPERS.get(kind.__name__) in layer._sub_layers:
            return _WRAPPERS[kind.__name__]
    return None


def unwrapped(layer: nn.Layer) -> nn.Layer:
    while inner := wrapped(layer):
        layer = getattr(layer, inner)
    return layer


def named_parameters(layer: nn.Layer) -> Iterator[tuple[str, Tensor]]:
    """A tied one comes under each of its names."""
    parameters = set(layer.parameters())
    return ((name, value) for name, _, value in _entries(unwrapped(layer)) if value in parameters)


def buffers(layer: nn.Layer) -> Iterator[tuple[nn.Layer, str, Tensor]]:
    """Each with its owner and its name there. Running statistics are among them."""
    for owner in layer.sublayers(include_self=True):
        for name, buffer in owner._buffers.items():
            if buffer is not None:
                yield owner, name, buffer
        for name in _STATISTICS:
            if (kept := owner._parameters.get(name)) is not None and kept.stop_gradient:
                yield owner, name, kept


def unfold(layer: nn.Layer, buffer_ids: set[int]) -> Unfolded:
    """Adds the ids of its buffers to `buffer_ids`."""
    layer = unwrapped(layer)
    entries = _entries(layer)
    buffer_ids.update(id(buffer) for *_, buffer in buffers(layer))

    def restore(state: dict[str, Any]) -> None:
        # What is the layer's own tensor has been filled in place.
        live = {*map(id, layer.parameters()), *buffer_ids}
        has_own_way = type(layer).set_state_dict is not nn.Layer.set_state_dict
        if has_own_way or not all(id(value) in live for *_, value in entries):
            layer.set_state_dict({key: state[name] for name, key, _ in entries})

    return Unfolded(OrderedDict((name, value) for name, _, value in entries), restore)


def _entries(layer: nn.Layer) -> list[tuple[str, str, Any]]:
    """Of its state dict: our name, Paddle's key, and the value."""
    # `set_state_dict` runs no hooks either, so the casts that `amp.decorate` adds would not load.
    is_ordinary = type(layer).state_dict is nn.Layer.state_dict
    own = layer.state_dict(use_hook=False) if is_ordinary else layer.state_dict()
    paths = []
    for path, part in layer.named_sublayers(include_self=True, remove_duplicate=False):
        layouts.note_group(part)
        if inner := wrapped(part):
            paths.append((f"{path}.{inner}.", f"{path}."))

    def clean(key: str) -> str:
        for long, short in reversed(paths):
            key = short + key.removeprefix(long) if key.startswith(long) else key
        return key

    return [(clean(key), key, value) for key, value in own.items()]
