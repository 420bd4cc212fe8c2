"""Converts between our usual state and what both of Paddle's formats hold.

That is a `PaddleState`: one model, its optimizer's accumulators, master weights, and a
scheduler's state. `state_of` serves reading those formats, and `paddle_state_of` writing them.
"""

import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.paddle import beta_powers
from elastic.checkpoint.formats.paddle.beta_powers import MANY_STEPS, POWERS
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.dtypes import BY_NAME, Array, DType
from elastic.formatting import listed
from elastic.sharding.box import Box

log = logging.getLogger(__name__)

# The key of our state for what only Paddle needs.
NOTES = "paddle"
SCHEDULER = "LR_Scheduler"
# In a group of a Paddle optimizer that we have saved: a number, or its scheduler's state.
RATE = "learning_rate"
# Paddle's accumulators, and their keys in our state. Any other keeps its name, like `inf_norm_0`.
OUR_KEYS = {
    "moment1_0": "exp_avg",
    "moment2_0": "exp_avg_sq",
    "moment2_max_0": "max_exp_avg_sq",
    "velocity_0": "momentum_buffer",
    **{f"{power}_0": power for power in POWERS},
}
_PADDLE_KEYS = {key: accumulator for accumulator, key in OUR_KEYS.items()}
ACCUMULATOR_NAME = re.compile(r"\w+_\d+")

_BFLOAT16 = BY_NAME["bfloat16"]
_UINT16 = BY_NAME["uint16"]
# Paddle has these, but cannot make them from the NumPy arrays that its files go through.
_UNLOADABLE_DTYPES = ("uint32", "uint64", "float8_e4m3fn", "float8_e5m2")


@dataclass
class PaddleState:
    """A model and its optimizer, all by structured name, like `fc.weight`."""

    model: dict[str, Any]
    # By parameter, then as in `moment1_0`. None if there is no optimizer.
    accumulators: dict[str, dict[str, LazyTensor]] | None = None
    masters: dict[str, LazyTensor] = field(default_factory=dict)
    # The optimizer's plain values, such as its scheduler's state.
    settings: dict[Any, Any] = field(default_factory=dict)
    # Internal names, where they are known.
    names: dict[str, str] = field(default_factory=dict)
    # The keys in a .pdopt that are not the usual ones, by `<parameter>/<accumulator>`.
    odd_keys: dict[str, str] = field(default_factory=dict)

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        return {name: value for name, value in self.model.items() if isinstance(value, LazyTensor)}


def from_stored(tensor: LazyTensor) -> LazyTensor:
    """Takes uint16 for bfloat16, which is how Paddle's files store that."""
    return _viewed_as(tensor, _BFLOAT16) if tensor.dtype is _UINT16 else tensor


def to_stored(tensor: LazyTensor) -> LazyTensor:
    """Undoes `from_stored`."""
    return _viewed_as(tensor, _UINT16) if tensor.dtype is _BFLOAT16 else tensor


def _viewed_as(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    def read(box: Box, out: Array) -> None:
        tensor.read(box, out.view(tensor.dtype.numpy))

    return LazyTensor(dtype, tensor.shape, read)


def state_of(paddle: PaddleState, source: object, steps: int | None = None) -> dict[str, Any]:
    """Returns our usual state. `source` names the files in warnings.

    `steps` is what a trainer counted, for when the optimizer's own numbers do not tell.
    """
    state: dict[str, Any] = {"model": paddle.model}
    if paddle.accumulators is not None:
        state["optimizer"] = optimizer_of(paddle, source, steps)
    return state | notes_of(paddle)


def notes_of(paddle: PaddleState) -> dict[str, Any]:
    """Returns what to add to our state, so that it converts back to the same files."""
    notes = {"names": paddle.names, "keys": paddle.odd_keys, "optimizer": paddle.settings}
    non_empty = {key: note for key, note in notes.items() if note}
    return {NOTES: non_empty} if non_empty else {}


def optimizer_of(paddle: PaddleState, source: object, steps: int | None = None) -> dict[str, Any]:
    """Returns the optimizer's state dict in torch's form, keyed by name, with one group."""
    states: dict[str, dict[str, Any]] = {
        name: {OUR_KEYS.get(kind, kind): tensor for kind, tensor in accumulators.items()}
        for name, accumulators in (paddle.accumulators or {}).items()
    }
    for name, master in paddle.masters.items():
        states.setdefault(name, {})[MASTER_WEIGHT] = master
    betas = _add_step_counts(states, source, steps)

    tensors = paddle.tensors
    first_names = {tensor: name for name, tensor in reversed(tensors.items())}
    stepped = {tensors.get(name) for name in states}
    names = []
    for name, tensor in tensors.items():
        # One that has had no gradient yet is still the optimizer's.
        is_unstepped = tensor not in stepped and first_names[tensor] == name
        if name in states or (is_unstepped and _may_train(name, paddle)):
            names.append(name)
    names += [name for name in states if name not in paddle.model]

    group: dict[str, Any] = {"params": names}
    if betas:
        group["betas"] = betas
    in_order = {name: states[name] for name in names if name in states}
    return {"state": in_order, "param_groups": [group]}


def _may_train(name: str, paddle: PaddleState) -> bool:
    internal_name = paddle.names.get(name, "")
    is_statistic = name.rpartition(".")[2] in ("_mean", "_variance")
    is_buffer = "_tensor_" in internal_name or "tmp_" in internal_name
    return paddle.model[name].dtype.is_floating and not is_statistic and not is_buffer


def _add_step_counts(
    states: dict[str, dict[str, Any]], source: object, counted_steps: int | None
) -> tuple[float, float] | None:
    """Gives each state the `step` that torch needs. Returns the betas, if all tell the same."""
    betas = set()
    guessed: list[str] = []
    unknown: list[str] = []
    for name, state in states.items():
        powers = beta_powers.powers_in(state)
        if powers is None:
            continue
        has_usual_dtype = powers.dtype is beta_powers.precision_of(state)
        if has_usual_dtype and all(state[key].shape == (1,) for key in POWERS):
            # As numbers, they are safe from rules and casts that are meant for the moments.
            state.update(zip(POWERS, (powers.first, powers.second), strict=True))
        steps, beta1, beta2 = beta_powers.read_powers(*powers)
        betas.add(None if beta1 is None or beta2 is None else (beta1, beta2))
        if steps is None:
            steps = counted_steps
        if steps is None and powers.have_underflowed:
            steps = MANY_STEPS
            guessed.append(name)
        if steps is None:
            unknown.append(name)
        else:
            state["step"] = LazyTensor.of_array(np.array(steps, np.float32))
    if guessed:
        log.warning(
            f"%s has run too long for the powers of its betas to tell its steps. They are given as "
            f"{MANY_STEPS:,}, with which Adam makes the same updates.",
            source,
        )
    if unknown:
        log.warning(
            "%s has no step count, and no betas of up to four decimals give its powers, so %s got "
            "no `step`. Paddle needs none; set it before resuming in torch.",
            source,
            listed(unknown),
        )
    return betas.pop() if len(betas) == 1 else None


def paddle_state_of(
    state: Any, can_hold: Callable[[str, object], bool] = lambda name, tensor: True
) -> tuple[PaddleState, list[Key]]:
    """Takes from our state what Paddle's files hold. Also returns the keys that it leaves out.

    Of the model it takes only tensors, and of those only what the format `can_hold`.
    """
    notes = state[NOTES] if isinstance(state, dict) and _are_notes(state.get(NOTES)) else {}
    without_notes = {key: value for key, value in state.items() if key != NOTES} if notes else state
    model_key, model = discovery.find_model(without_notes)
    paddle = PaddleState(
        model={
            name: tensor
            for name, tensor in model.items()
            if isinstance(name, str) and _is_loadable(tensor) and can_hold(name, tensor)
        },
        settings=dict(notes.get("optimizer", {})),
        names=dict(notes.get("names", {})),
        odd_keys=dict(notes.get("keys", {})),
    )
    taken = {(*model_key, name) for name in paddle.model} if model else {model_key}
    if notes:
        taken.add((NOTES,))
    optimizers = dict(discovery.optimizers(state))
    if len(optimizers) > 1:
        names = listed([values.shown(key) for key in optimizers])
        raise CheckpointError(f"Paddle's files hold one optimizer, not {names}. Use --select.")
    for optimizer_key, optimizer in optimizers.items():
        taken.update((*optimizer_key, *key) for key in _take_optimizer(paddle, optimizer))
        taken.update(_take_scheduler(paddle, state))
    return paddle, _left_out(state, taken)


def _are_notes(notes: object) -> bool:
    """The script may have a key of that name for something of its own."""
    if not (isinstance(notes, dict) and notes.keys() <= {"names", "keys", "optimizer"}):
        return False
    if not (values.is_plain(notes) and all(isinstance(note, dict) for note in notes.values())):
        return False
    names = [*notes.get("names", {}).values(), *notes.get("keys", {}).values()]
    return all(isinstance(name, str) for name in names)


def _is_loadable(value: object) -> bool:
    if not isinstance(value, LazyTensor):
        return False
    return value.dtype.paddle is not None and value.dtype.name not in _UNLOADABLE_DTYPES


def _take_optimizer(paddle: PaddleState, optimizer: dict[str, Any]) -> list[Key]:
    """Adds an optimizer to `paddle`, and returns the keys within it that were taken."""
    taken: list[Key] = [(key,) for key in ("state", "param_groups") if not optimizer[key]]
    betas: dict[str, object] = {}
    for number, group in enumerate(optimizer["param_groups"]):
        if not (isinstance(group, dict) and isinstance(group.get("params"), list)):
            continue
        betas |= {name: group.get("betas") for name in group["params"] if isinstance(name, str)}
        taken += [("param_groups", number, "params"), ("param_groups", number, "betas")]
        if isinstance(group.get(RATE), dict):
            paddle.settings[SCHEDULER] = group[RATE]
            taken.append(("param_groups", number, RATE))

    paddle.accumulators = {}
    with_assumed_betas = []
    for name, state in optimizer["state"].items():
        if not (name in paddle.model or name in paddle.names) or not isinstance(state, dict):
            continue
        accumulators = paddle.accumulators[name] = {}
        for key, value in state.items():
            if not _is_loadable(value):
                continue
            if key == MASTER_WEIGHT:
                paddle.masters[name] = value
            elif key in _PADDLE_KEYS or ACCUMULATOR_NAME.fullmatch(str(key)):
                accumulators[_PADDLE_KEYS.get(key, str(key))] = value
            else:
                continue
            taken.append(("state", name, key))
        made = beta_powers.new_powers(state, betas.get(name))
        if made:
            powers, is_assumed = made
            if is_assumed:
                with_assumed_betas.append(name)
            accumulators |= {_PADDLE_KEYS[key]: tensor for key, tensor in powers.items()}
            taken += [("state", name, key) for key in ("step", *POWERS)]

    moments = (accumulators.get("moment1_0") for accumulators in paddle.accumulators.values())
    narrow_dtypes = {str(moment.dtype) for moment in moments if moment and moment.dtype.size < 4}
    if narrow_dtypes:
        log.warning(
            "the moments are %s, and Paddle's Adam as a rule takes only float32. If yours refuses "
            "them, cast them with a rules file.",
            listed(sorted(narrow_dtypes)),
        )
    if with_assumed_betas:
        log.warning(
            "the optimizer has no betas for %s, so 0.9 and 0.999 are used.",
            listed(with_assumed_betas),
        )
    return taken


def _take_scheduler(paddle: PaddleState, state: object) -> list[Key]:
    """Adds torch's scheduler, since a Paddle optimizer that has one refuses a state with none."""
    if not isinstance(state, dict):
        return []
    for key, value in state.items():
        if not (isinstance(value, dict) and isinstance(value.get("last_epoch"), int)):
            continue
        rates = value.get("_last_lr")
        rate = beta_powers.as_number(rates[0]) if isinstance(rates, list) and rates else None
        if rate is None:
            continue
        old = paddle.settings.get(SCHEDULER)
        new = {"last_epoch": value["last_epoch"], "last_lr": rate}
        paddle.settings[SCHEDULER] = old | new if isinstance(old, dict) else new
        return [(key, "last_epoch"), (key, "_last_lr")]
    return []


def _left_out(state: object, taken: set[Key]) -> list[Key]:
    """Returns the topmost keys under which nothing was taken."""
    ancestors = {key[:length] for key in taken for length in range(len(key))}

    def walk(key: Key, value: object) -> Iterator[Key]:
        if key in taken:
            return
        if key in ancestors and isinstance(value, dict | list | tuple):
            for step, child in values.children(value):
                yield from walk((*key, step), child)
        else:
            yield key

    return list(walk((), state))
