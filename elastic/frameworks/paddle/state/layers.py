"""A layer's state, under the keys that it has with no wrapper around any part of it."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from paddle import Tensor, nn

from elastic.checkpoint.state.tensors import StateHandle
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.state import layouts


def unwrapped(layer: nn.Layer) -> nn.Layer:
    while inner := _compat.wrapped_attribute(layer):
        layer = getattr(layer, inner)
    return layer


def named_parameters(layer: nn.Layer) -> Iterator[tuple[str, Tensor]]:
    """A tied one comes under each of its names. What the state dict leaves out comes last."""
    layer = unwrapped(layer)
    own = {id(parameter): (name, parameter) for name, parameter in layer.named_parameters()}
    saved = [(name, value) for name, _, value in _entries(layer) if id(value) in own]
    yield from saved
    listed = {id(value) for _, value in saved}
    yield from (named for identity, named in own.items() if identity not in listed)


def buffers(layer: nn.Layer) -> Iterator[tuple[nn.Layer, str, Tensor]]:
    """Each with its owner and its name there. Running statistics are among them."""
    for owner in layer.sublayers(include_self=True):
        for name, buffer in _compat.own_buffers(owner).items():
            # An RNN's state of dropout has no memory until cuDNN gives it some.
            if buffer is not None and (_compat.has_memory(buffer) or not buffer.size):
                yield owner, name, buffer
        for name, statistic in _compat.statistics(owner):
            yield owner, name, statistic


def put_back(owner: nn.Layer, name: str, buffer: Tensor) -> None:
    """One of `buffers`, which a forward pass may have replaced with another tensor."""
    if name in (table := _compat.own_buffers(owner)):
        table[name] = buffer


def handle_of(layer: nn.Layer, buffer_ids: set[int]) -> StateHandle:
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

    return StateHandle(OrderedDict((name, value) for name, _, value in entries), restore)


def _entries(layer: nn.Layer) -> list[tuple[str, str, Any]]:
    """Of its state dict: our name, Paddle's key, and the value."""
    # `set_state_dict` runs no hooks either, so the casts that `amp.decorate` adds would not load.
    is_ordinary = type(layer).state_dict is nn.Layer.state_dict
    own = layer.state_dict(use_hook=False) if is_ordinary else layer.state_dict()
    paths = []
    for path, part in layer.named_sublayers(include_self=True, remove_duplicate=False):
        layouts.note_group(part)
        if inner := _compat.wrapped_attribute(part):
            paths.append((f"{path}.{inner}.", f"{path}."))

    def clean(key: str) -> str:
        for long, short in reversed(paths):
            key = short + key.removeprefix(long) if key.startswith(long) else key
        return key

    return [(clean(str(key)), key, value) for key, value in own.items()]
