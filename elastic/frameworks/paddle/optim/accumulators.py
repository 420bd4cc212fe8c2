"""What a Paddle optimizer keeps for each parameter, apart from the names that it gives to that."""

from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.paddle.state import OUR_KEYS
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.frameworks.paddle import _compat


def innermost(value: object) -> Any:
    """The optimizer that holds the state, or None if this is no optimizer."""
    while name := _compat.inner_attribute(value):
        value = vars(value)[name]
    return value if isinstance(value, paddle.optimizer.Optimizer) else None


def is_counter(key: str) -> bool:
    """These look like moments when a parameter has one element."""
    return key.endswith("pow_acc")


def state_of(optimizer: Any, parameter: Tensor) -> dict[str, Tensor]:
    """Under the keys that a checkpoint has for them."""
    master = _compat.master_weights(optimizer).get(parameter.name)
    state = {} if master is None else {MASTER_WEIGHT: master}
    name = (parameter if master is None else master).name
    for kind, accumulator in _compat.accumulators_of(optimizer, name).items():
        key = f"{kind}_0"
        state[OUR_KEYS.get(key, key)] = accumulator
    return state


def create(wrapper: Any, parameters: Iterable[Tensor]) -> None:
    """As their first step would, for those that have none yet."""
    optimizer = innermost(wrapper)
    wanted = set(parameters)
    lacking = []
    for group in _compat.groups_of(optimizer):
        if new := [it for it in group["params"] if it in wanted and not state_of(optimizer, it)]:
            lacking.append(group | {"params": new})
    _compat.create_accumulators(wrapper, optimizer, lacking)


def apply_pending_state(wrapper: Any) -> None:
    """Paddle's `set_state_dict` only puts the values aside, until a step needs them."""
    optimizer = innermost(wrapper)
    if aside := _compat.pending_state(optimizer):
        stems = {key[:at] for key in aside for at, letter in enumerate(key) if letter == "_"}
        parameters = [it for group in _compat.groups_of(optimizer) for it in group["params"]]
        _check_names_fit(aside, parameters, stems)
        masters = _compat.master_weights(optimizer)
        loaded = {}
        if not _compat.has_accumulators(optimizer):
            # A master alone is no sign that its moments have been made.
            loaded = {name: masters.pop(name) for name in list(masters)}
        create(wrapper, (it for it in parameters if it.name in stems))
        for name, master in loaded.items():
            masters.setdefault(name, master).set_value(master)
        _compat.drop_pending_state(optimizer)


def _check_names_fit(aside: dict[str, Any], parameters: list[Tensor], stems: set[str]) -> None:
    """Paddle would fail at its next step. Once settled, it would start the moments afresh."""
    known = tuple(f"{it.name}_" for it in parameters)
    lacking = [it.name for it in parameters if not (it.stop_gradient or it.name in stems)]
    if lacking and (strange := [key for key in aside if not key.startswith(known)]):
        raise CheckpointError(
            f"the optimizer's set_state_dict was given {strange[0]}, and nothing for {lacking[0]}: "
            "this process has numbered its layers otherwise. Convert those files with "
            "elastic-ckpt, and use elastic.checkpoint.load, which goes by structured names."
        )


def shallow_copy(wrapper: Any) -> Any:
    """A copy with the same tensors, to which more can be added while the optimizer stays as is."""
    draft = object.__new__(type(wrapper))
    own = vars(draft)
    own.update(vars(wrapper))
    if name := _compat.inner_attribute(draft):
        own[name] = shallow_copy(own[name])
    else:
        _compat.unshare_state(draft)
    return draft
