"""Finding the model and the optimizers in a saved state, for tools that must tell them apart."""

from collections.abc import Iterator
from typing import Any

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import ByRank, Key

# In an optimizer's state for one parameter.
MASTER_WEIGHT = "master_weight"
_USUAL_KEYS = ("model", "state_dict", "model_state_dict", "module")


def leaves(state: object, key: Key = ()) -> Iterator[tuple[Key, Any]]:
    """Tensors, plain values and empty dicts, in order."""
    if isinstance(state, dict) and state:
        for step, child in state.items():
            yield from leaves(child, (*key, step))
    elif isinstance(state, list | tuple) and not values.is_plain(state) and _has_tensor(state):
        for index, child in enumerate(state):
            yield from leaves(child, (*key, index))
    else:
        yield key, state


def tensors(state: object) -> Iterator[tuple[Key, LazyTensor]]:
    return ((key, leaf) for key, leaf in leaves(state) if isinstance(leaf, LazyTensor))


def is_optimizer(value: object) -> bool:
    """As `{"state": {parameter: {"exp_avg": ...}}, "param_groups": [{"params": [...]}]}`."""
    return (
        isinstance(value, dict)
        and isinstance(value.get("state"), dict)
        and isinstance(value.get("param_groups"), list)
    )


def optimizers(state: object, key: Key = ()) -> Iterator[tuple[Key, dict[str, Any]]]:
    if is_optimizer(state):
        yield key, state  # type: ignore[misc]
    elif isinstance(state, dict | list | tuple) and not isinstance(state, ByRank):
        for step, child in state.items() if isinstance(state, dict) else enumerate(state):
            yield from optimizers(child, (*key, step))


def models(state: object, key: Key = ()) -> Iterator[tuple[Key, dict[str, Any]]]:
    """Each dict outside the optimizers that has tensors directly under names, outermost first."""
    if is_optimizer(state) or isinstance(state, ByRank):
        return
    if isinstance(state, dict):
        if any(isinstance(k, str) and isinstance(v, LazyTensor) for k, v in state.items()):
            yield key, state
        for step, child in state.items():
            yield from models(child, (*key, step))
    elif isinstance(state, list | tuple):
        for index, child in enumerate(state):
            yield from models(child, (*key, index))


def find_model(state: object) -> tuple[Key, dict[str, Any]]:
    """For a format that holds one model."""
    for name in _USUAL_KEYS:
        if isinstance(state, dict) and isinstance(state.get(name), dict):
            key, model = find_model(state[name]) if state[name] else ((), state[name])
            return (name, *key), model
    found = list(models(state))
    if len(found) > 1:
        names = ", ".join(values.shown(key) for key, _ in found[:8])
        raise CheckpointError(f"the model could be any of {names}. Choose one with --select.")
    if not found and state != {}:
        raise CheckpointError("the source has no dict of named tensors, so it has no model.")
    return found[0] if found else ((), {})


def keys_outside(state: Any, key: Key) -> list[Key]:
    """The topmost keys that do not lead to `key`."""
    found: list[Key] = []
    for depth, taken in enumerate(key):
        steps = state if isinstance(state, dict) else range(len(state))
        found += [(*key[:depth], step) for step in steps if step != taken]
        state = state[taken]
    return found


def _has_tensor(value: object) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_tensor, value.values() if isinstance(value, dict) else value))
    return isinstance(value, LazyTensor)
