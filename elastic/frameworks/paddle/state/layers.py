"""A layer's state, under the keys that it has with no wrapper around any part of it."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

from paddle import Tensor, nn

from elastic.checkpoint.state.tensors import StateHandle
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.state import layouts


def unwrapped(layer: nn.Layer) -> nn.Layer:
    """Returns the layer inside any wrappers, such as `DataParallel`."""
    inner = _compat.wrapped_attribute(layer)
    return unwrapped(getattr(layer, inner)) if inner else layer


def named_parameters(layer: nn.Layer) -> Iterator[tuple[str, Tensor]]:
    """Yields its parameters, a tied one under each name. Those not in its state dict come last."""
    layer = unwrapped(layer)
    own = {id(parameter): (name, parameter) for name, parameter in layer.named_parameters()}
    saved = [(name, value) for name, _, value in _entries(layer) if id(value) in own]
    yield from saved
    listed = {id(value) for _, value in saved}
    yield from (named for identity, named in own.items() if identity not in listed)


def buffers(layer: nn.Layer) -> Iterator[tuple[nn.Layer, str, Tensor]]:
    """Yields its buffers and running statistics, each after its owner and its name there."""
    for owner in layer.sublayers(include_self=True):
        for name, buffer in _compat.own_buffers(owner).items():
            # An RNN's state of dropout has no memory until cuDNN gives it some.
            if buffer is not None and (_compat.has_memory(buffer) or not buffer.size):
                yield owner, name, buffer
        for name, statistic in _compat.statistics(owner):
            yield owner, name, statistic


def put_back(owner: nn.Layer, name: str, buffer: Tensor) -> None:
    """Puts back one of `buffers`, which a forward pass may have replaced with another tensor."""
    table = _compat.own_buffers(owner)
    if name in table:
        table[name] = buffer


def handle_of(layer: nn.Layer, buffer_ids: set[int], saved: object = None) -> StateHandle:
    """Opens a layer for a save or a load. Adds the ids of its buffers to `buffer_ids`."""
    layer = unwrapped(layer)
    entries = _entries(layer)
    if isinstance(saved, dict):
        layouts.note_former_columns(layer, [(value, saved.get(name)) for name, _, value in entries])
    buffer_ids.update(id(buffer) for *_, buffer in buffers(layer))

    def restore(state: dict[str, Any]) -> None:
        # What is the layer's own tensor has been filled in place.
        live = {*map(id, layer.parameters()), *buffer_ids}
        overrides_loading = type(layer).set_state_dict is not nn.Layer.set_state_dict
        if overrides_loading or not all(id(value) in live for *_, value in entries):
            layer.set_state_dict({key: state[name] for name, key, _ in entries})

    return StateHandle(OrderedDict((name, value) for name, _, value in entries), restore)


def _entries(layer: nn.Layer) -> list[tuple[str, str, Any]]:
    """Returns each item of its state dict as our name, Paddle's key, and the value."""
    # `set_state_dict` runs no hooks either, so the casts that `amp.decorate` adds would not load.
    is_ordinary = type(layer).state_dict is nn.Layer.state_dict
    own = layer.state_dict(use_hook=False) if is_ordinary else layer.state_dict()
    wrapper_prefixes = []
    named = list(layer.named_sublayers(include_self=True, remove_duplicate=False))
    layouts.note_parallel_layers(dict(named))
    for path, part in named:
        inner = _compat.wrapped_attribute(part)
        if inner:
            wrapper_prefixes.append((f"{path}.{inner}.", f"{path}."))

    def clean(key: str) -> str:
        for with_wrapper, without_wrapper in reversed(wrapper_prefixes):
            if key.startswith(with_wrapper):
                key = without_wrapper + key.removeprefix(with_wrapper)
        return key

    return [(clean(str(key)), key, value) for key, value in own.items()]
