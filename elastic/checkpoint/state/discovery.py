"""Finds the model and the optimizers in a saved state, for tools that must tell them apart."""

import copy
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import ByRank, Key

# In an optimizer's state for one parameter.
MASTER_WEIGHT = "master_weight"
_USUAL_MODEL_KEYS = ("model", "state_dict", "model_state_dict", "module")


def leaves(state: object, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Yields each tensor, plain value and empty dict with its key, in order."""
    if isinstance(state, dict) and state:
        for step, child in state.items():
            yield from leaves(child, (*key, step))
    elif isinstance(state, list | tuple) and not values.is_plain(state) and _has_tensor(state):
        for index, child in enumerate(state):
            yield from leaves(child, (*key, index))
    else:
        yield key, state


def tensors(state: object) -> Iterator[tuple[Key, LazyTensor]]:
    """Yields each tensor with its key. A tied one comes under each of its keys."""
    return ((key, leaf) for key, leaf in leaves(state) if isinstance(leaf, LazyTensor))


def distinct_tensors(state: object) -> set[LazyTensor]:
    """Returns its tensors, a tied one only once."""
    return {tensor for _, tensor in tensors(state)}


def with_replacements(value: Any, replacement_of: Callable[[Key], Any], key: Key = ()) -> Any:
    """Returns a copy of a state, with each replacement that is not None. A `ByRank` is kept."""
    replacement = replacement_of(key)
    if replacement is not None:
        value = replacement
    if isinstance(value, dict) and not isinstance(value, ByRank):
        value = copy.copy(value)
        for step, child in value.items():
            value[step] = with_replacements(child, replacement_of, (*key, step))
    elif type(value) in (list, tuple) and not values.is_plain(value):
        value = type(value)(
            with_replacements(item, replacement_of, (*key, index))
            for index, item in enumerate(value)
        )
    return value


def is_optimizer(value: object) -> TypeGuard[dict[str, Any]]:
    """Returns whether it is like `{"state": {name: {...}}, "param_groups": [{...}]}`."""
    return (
        isinstance(value, dict)
        and isinstance(value.get("state"), dict)
        and isinstance(value.get("param_groups"), list)
    )


def optimizers(state: object, key: Key = ()) -> Iterator[tuple[Key, dict[str, Any]]]:
    """Yields each optimizer's state dict with its key, but for those under a `ByRank`."""
    if is_optimizer(state):
        yield key, state
    elif not isinstance(state, ByRank):
        for step, child in values.children(state):
            yield from optimizers(child, (*key, step))


def models(state: object, key: Key = ()) -> Iterator[tuple[Key, dict[str, Any]]]:
    """Yields each dict outside the optimizers that has tensors under names, outermost first."""
    if is_optimizer(state) or isinstance(state, ByRank):
        return
    if isinstance(state, dict) and _has_named_tensor(state):
        yield key, state
    for step, child in values.children(state):
        yield from models(child, (*key, step))


def find_model(state: object) -> tuple[Key, dict[str, Any]]:
    """Returns the one model to write in a format that holds no more, with its key."""
    for name in _USUAL_MODEL_KEYS:
        if isinstance(state, dict) and isinstance(state.get(name), dict):
            if not state[name]:
                return (name,), state[name]
            key, model = find_model(state[name])
            return (name, *key), model
    found = list(models(state))
    if len(found) > 1:
        names = ", ".join(values.shown(key) for key, _ in found[:8])
        raise CheckpointError(f"the model could be any of {names}. Choose one with --select.")
    if not found and state != {}:
        raise CheckpointError("the source has no dict of named tensors, so it has no model.")
    return found[0] if found else ((), {})


def keys_outside(state: Any, key: Key) -> list[Key]:
    """Returns the topmost keys that do not lead to `key`: what is lost if only that is kept."""
    outside: list[Key] = []
    for depth, taken in enumerate(key):
        outside += [(*key[:depth], step) for step, _ in values.children(state) if step != taken]
        state = state[taken]
    return outside


def _has_named_tensor(state: dict[Any, Any]) -> bool:
    return any(
        isinstance(name, str) and isinstance(value, LazyTensor) for name, value in state.items()
    )


def _has_tensor(value: object) -> bool:
    if isinstance(value, LazyTensor):
        return True
    return any(_has_tensor(child) for _, child in values.children(value))
