"""Reads and creates a Paddle optimizer's accumulators by parameter, not by internal name."""

from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.paddle.state import OUR_KEYS
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.frameworks.paddle import _compat


def innermost(value: object) -> Any:
    """Returns the optimizer inside any of fleet's wrappers, or None if this is no optimizer."""
    name = _compat.inner_attribute(value)
    if name:
        return innermost(vars(value)[name])
    return value if isinstance(value, paddle.optimizer.Optimizer) else None


def is_counter(key: str) -> bool:
    """Returns whether a state is a scalar. Those look like moments of a one-element parameter."""
    return key.endswith("pow_acc")


def state_of(optimizer: Any, parameter: Tensor) -> dict[str, Tensor]:
    """Returns a parameter's accumulators and master weight, under a checkpoint's keys."""
    master = _compat.master_weights(optimizer).get(parameter.name)
    state = {} if master is None else {MASTER_WEIGHT: master}
    name = (parameter if master is None else master).name
    for kind, accumulator in _compat.accumulators_of(optimizer, name).items():
        key = f"{kind}_0"
        state[OUR_KEYS.get(key, key)] = accumulator
    return state


def create(wrapper: Any, parameters: Iterable[Tensor]) -> None:
    """Creates accumulators, as a first step would, for those parameters that have none yet."""
    optimizer = innermost(wrapper)
    wanted = set(parameters)
    lacking = []
    for group in _compat.groups_of(optimizer):
        new = [
            parameter
            for parameter in group["params"]
            if parameter in wanted and not state_of(optimizer, parameter)
        ]
        if new:
            lacking.append(group | {"params": new})
    _compat.create_accumulators(wrapper, optimizer, lacking)


def apply_pending_state(wrapper: Any) -> None:
    """Moves into the accumulators what `set_state_dict` has put aside until the next step."""
    optimizer = innermost(wrapper)
    pending = _compat.pending_state(optimizer)
    if not pending:
        return
    # Each key begins with the internal name of its parameter.
    prefixes = {key[:end] for key in pending for end, letter in enumerate(key) if letter == "_"}
    parameters = _compat.parameters_of(optimizer)
    _check_names_fit(pending, parameters, prefixes)
    masters = _compat.master_weights(optimizer)
    loaded_masters = {}
    if not _compat.has_accumulators(optimizer):
        # A master alone is no sign that its moments have been made.
        loaded_masters = dict(masters)
        masters.clear()
    create(wrapper, (parameter for parameter in parameters if parameter.name in prefixes))
    for name, master in loaded_masters.items():
        masters.setdefault(name, master).set_value(master)
    _compat.drop_pending_state(optimizer)


def _check_names_fit(pending: dict[str, Any], parameters: list[Tensor], prefixes: set[str]) -> None:
    """Paddle would fail at its next step. After us, it would start the moments afresh."""
    known = tuple(f"{parameter.name}_" for parameter in parameters)
    unknown = [key for key in pending if not key.startswith(known)]
    lacking = [
        parameter.name
        for parameter in parameters
        if not (parameter.stop_gradient or parameter.name in prefixes)
    ]
    if lacking and unknown:
        raise CheckpointError(
            f"the optimizer's set_state_dict was given {unknown[0]}, and nothing for {lacking[0]}: "
            "this process has numbered its layers otherwise. Convert those files with "
            "elastic-ckpt, and use elastic.checkpoint.load, which goes by structured names."
        )


def shallow_copy(wrapper: Any) -> Any:
    """Returns a copy with the same tensors, to which more can be added without changing it."""
    copy = object.__new__(type(wrapper))
    attributes = vars(copy)
    attributes.update(vars(wrapper))
    name = _compat.inner_attribute(copy)
    if name:
        attributes[name] = shallow_copy(attributes[name])
    else:
        _compat.unshare_state(copy)
    return copy
