"""Between our usual state and what both of Paddle's formats hold.

That is one model, its optimizer's accumulators, master weights, and a scheduler's state.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from elastic.checkpoint import parts, values
from elastic.checkpoint.background import log
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.paddle_steps import has_underflowed, power_after, read_powers
from elastic.checkpoint.lazy import LazyTensor
from elastic.checkpoint.parts import MASTER_WEIGHT
from elastic.checkpoint.values import Key
from elastic.dtypes import BY_NAME, Array, DType
from elastic.phrases import listed
from elastic.sharding.box import Box

# The key of our state for what only Paddle needs.
NOTES = "paddle"
SCHEDULER = "LR_Scheduler"
# In a group of a Paddle optimizer that we have saved: a number, or its scheduler's state.
RATE = "learning_rate"
POWERS = ("beta1_pow_acc", "beta2_pow_acc")
# Paddle's accumulators, and their keys in our state. Any other keeps its name, like `inf_norm_0`.
OUR_KEYS = {
    "moment1_0": "exp_avg",
    "moment2_0": "exp_avg_sq",
    "moment2_max_0": "max_exp_avg_sq",
    "velocity_0": "momentum_buffer",
    **{f"{power}_0": power for power in POWERS},
}
_ACCUMULATORS = {key: accumulator for accumulator, key in OUR_KEYS.items()}
# Where no file tells the count. It has the same effect as the true one: no bias correction.
MANY_STEPS = 1_000_000
_DEFAULT_BETAS = (0.9, 0.999)

_BFLOAT16, _UINT16, _FLOAT32 = BY_NAME["bfloat16"], BY_NAME["uint16"], BY_NAME["float32"]
# Paddle has these, but cannot make them from the NumPy arrays that its files go through.
_NOT_LOADED = ("uint32", "uint64", "float8_e4m3fn", "float8_e5m2")


@dataclass
class Training:
    """All by structured name, like `fc.weight`."""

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
        return {name: t for name, t in self.model.items() if isinstance(t, LazyTensor)}


def from_stored(tensor: LazyTensor) -> LazyTensor:
    return _viewed(tensor, _BFLOAT16) if tensor.dtype is _UINT16 else tensor


def to_stored(tensor: LazyTensor) -> LazyTensor:
    return _viewed(tensor, _UINT16) if tensor.dtype is _BFLOAT16 else tensor


def _viewed(tensor: LazyTensor, dtype: DType) -> LazyTensor:
    def read(box: Box, out: Array) -> None:
        tensor.read(box, out.view(tensor.dtype.numpy))

    return LazyTensor(dtype, tensor.shape, read)


def state_of(training: Training, source: object, steps: int | None = None) -> dict[str, Any]:
    """`steps` is what a trainer counted, for when the optimizer's own numbers do not tell."""
    state: dict[str, Any] = {"model": training.model}
    if training.accumulators is not None:
        state["optimizer"] = optimizer_of(training, source, steps)
    return state | notes_of(training)


def notes_of(training: Training) -> dict[str, Any]:
    notes = {"names": training.names, "keys": training.odd_keys, "optimizer": training.settings}
    return (
        {NOTES: {key: note for key, note in notes.items() if note}} if any(notes.values()) else {}
    )


def optimizer_of(training: Training, source: object, steps: int | None = None) -> dict[str, Any]:
    held: dict[str, dict[str, Any]] = {
        name: {OUR_KEYS.get(kind, kind): tensor for kind, tensor in accumulators.items()}
        for name, accumulators in (training.accumulators or {}).items()
    }
    for name, master in training.masters.items():
        held.setdefault(name, {})[MASTER_WEIGHT] = master
    betas = _add_steps(held, source, steps)
    # One that has had no gradient yet is still the optimizer's.
    firsts = {tensor: name for name, tensor in reversed(training.tensors.items())}
    stepped = {training.tensors.get(name) for name in held} if held else set()
    names = [
        name
        for name, tensor in training.tensors.items()
        if name in held
        or (tensor not in stepped and firsts[tensor] == name and _may_learn(name, training))
    ]
    names += [name for name in held if name not in training.model]
    group: dict[str, Any] = {"params": names} | ({"betas": betas} if betas else {})
    return {"state": {name: held[name] for name in names if name in held}, "param_groups": [group]}


def _may_learn(name: str, training: Training) -> bool:
    is_statistic = name.rpartition(".")[2] in ("_mean", "_variance")
    is_buffer = "_tensor_" in training.names.get(name, "") or "tmp_" in training.names.get(name, "")
    return training.model[name].dtype.is_floating and not is_statistic and not is_buffer


def _add_steps(
    held: dict[str, dict[str, Any]], source: object, counted: int | None
) -> tuple[float, float] | None:
    """Returns the betas, if every parameter's powers tell the same."""
    betas = set()
    faded: list[str] = []
    unknown: list[str] = []
    for name, state in held.items():
        if (powers := _powers_in(state)) is None:
            continue
        first, second, dtype = powers
        if dtype is _precision_of(state) and all(state[key].shape == (1,) for key in POWERS):
            # As numbers, they are safe from rules and casts that are meant for the moments.
            state.update(zip(POWERS, (first, second), strict=True))
        steps, beta1, beta2 = read_powers(first, second, dtype)
        betas.add(None if beta1 is None or beta2 is None else (beta1, beta2))
        if steps is None and (steps := counted) is None:
            if has_underflowed(max(first, second), dtype):
                steps = MANY_STEPS
            (unknown if steps is None else faded).append(name)
        if steps is not None:
            state["step"] = LazyTensor.of_array(np.array(steps, np.float32))
    if faded:
        log.warning(
            f"%s has run too long for the powers of its betas to tell its steps. They are given as "
            f"{MANY_STEPS:,}, with which Adam makes the same updates.",
            source,
        )
    if unknown:
        log.warning(
            "%s has no step count, and no betas of up to four decimals give its powers, so %s got "
            "no `step`. Paddle needs none; set it before resuming in torch.",
            *(source, listed(unknown)),
        )
    return betas.pop() if len(betas) == 1 else None


def _powers_in(state: dict[str, Any]) -> tuple[float, float, DType] | None:
    first, second = (_number(state.get(key)) for key in POWERS)
    if first is None or second is None:
        return None
    kept = state[POWERS[0]]
    dtype = kept.dtype if isinstance(kept, LazyTensor) else _precision_of(state)
    return (first, second, dtype) if dtype.is_floating else None


def _precision_of(state: dict[str, Any]) -> DType:
    moment = state.get("exp_avg")
    is_double = isinstance(moment, LazyTensor) and moment.dtype.name == "float64"
    return BY_NAME["float64"] if is_double else _FLOAT32


def _number(value: Any) -> float | None:
    if isinstance(value, LazyTensor) and value.nbytes == value.dtype.size:
        value = value.array().item()
    return float(value) if isinstance(value, int | float | np.integer | np.floating) else None


def training_of(
    state: Any, can_hold: Callable[[str, object], bool] = lambda name, tensor: True
) -> tuple[Training, set[Key]]:
    """With the keys of all that it took. Of the model, it takes only the tensors."""
    notes = state[NOTES] if isinstance(state, dict) and _are_notes(state.get(NOTES)) else {}
    at, model = parts.the_model({k: v for k, v in state.items() if k != NOTES} if notes else state)
    training = Training(
        {k: t for k, t in model.items() if isinstance(k, str) and _fits(t) and can_hold(k, t)},
        settings=dict(notes.get("optimizer", {})),
        names=dict(notes.get("names", {})),
        odd_keys=dict(notes.get("keys", {})),
    )
    taken = {(*at, name) for name in training.model} if model else {at}
    taken |= {(NOTES,)} if notes else set()
    found = list(parts.optimizers(state))
    if len(found) > 1:
        names = listed([values.shown(key) for key, _ in found])
        raise CheckpointError(f"Paddle's files hold one optimizer, not {names}. Use --select.")
    if found:
        taken.update(_take_optimizer(training, *found[0]))
        taken.update(_take_scheduler(training, state))
    return training, taken


def _are_notes(notes: Any) -> bool:
    if not (isinstance(notes, dict) and notes.keys() <= {"names", "keys", "optimizer"}):
        return False
    if not (values.is_plain(notes) and all(isinstance(note, dict) for note in notes.values())):
        return False
    return all(isinstance(n, str) for key in ("names", "keys") for n in notes.get(key, {}).values())


def _fits(value: object) -> bool:
    if not isinstance(value, LazyTensor):
        return False
    return value.dtype.paddle is not None and value.dtype.name not in _NOT_LOADED


def _take_optimizer(training: Training, at: Key, optimizer: dict[str, Any]) -> Iterator[Key]:
    betas: dict[str, Any] = {}
    for number, group in enumerate(optimizer["param_groups"]):
        if isinstance(group, dict) and isinstance(names := group.get("params"), list):
            betas |= {name: group.get("betas") for name in names if isinstance(name, str)}
            yield from ((*at, "param_groups", number, key) for key in ("params", "betas"))
            if isinstance(group.get(RATE), dict):
                training.settings[SCHEDULER] = group[RATE]
                yield (*at, "param_groups", number, RATE)
    yield from ((*at, key) for key in ("state", "param_groups") if not optimizer[key])
    training.accumulators, assumed = {}, []
    for name, state in optimizer["state"].items():
        if not (name in training.model or name in training.names) or not isinstance(state, dict):
            continue
        accumulators: dict[str, LazyTensor] = {}
        for key, value in state.items():
            is_paddles = re.fullmatch(r"\w+_\d+", str(key))
            if key == MASTER_WEIGHT and _fits(value):
                training.masters[name] = value
            elif (key in _ACCUMULATORS or is_paddles) and _fits(value):
                accumulators[_ACCUMULATORS.get(key, str(key))] = value
            else:
                continue
            yield (*at, "state", name, key)
        if new := new_powers(state, betas.get(name)):
            powers, is_assumed = new
            assumed += [name] * is_assumed
            accumulators |= {_ACCUMULATORS[key]: tensor for key, tensor in powers.items()}
            yield from ((*at, "state", name, key) for key in ("step", *POWERS))
        training.accumulators[name] = accumulators
    moments = (held.get("moment1_0") for held in training.accumulators.values())
    if narrow := {str(moment.dtype) for moment in moments if moment and moment.dtype.size < 4}:
        log.warning(
            "the moments are %s, and Paddle's Adam as a rule takes only float32. If yours refuses "
            "them, cast them with a rules file.",
            listed(sorted(narrow)),
        )
    if assumed:
        log.warning(
            "the optimizer has no betas for %s, so 0.9 and 0.999 are used.", listed(assumed)
        )


def new_powers(state: dict[str, Any], betas: Any) -> tuple[dict[str, LazyTensor], bool] | None:
    """Those that are not there as tensors, and whether their betas were assumed."""
    steps, kept, dtype = _number(state.get("step")), _powers_in(state), _precision_of(state)
    if steps is not None and not 0 <= steps < 2**63:
        raise CheckpointError(f"the optimizer has taken {steps} steps, which cannot be. Fix it.")
    stated = [_number(beta) for beta in betas] if isinstance(betas, list | tuple) else []
    stated = stated if len(stated) == 2 else [None, None]
    is_assumed = False
    if kept:
        then, *told = read_powers(*kept)
        # Another framework may have trained on, and carried the powers along unchanged.
        if steps is None or then == steps or (then is None and not _may_be_stale(kept, stated)):
            if isinstance(state[POWERS[0]], LazyTensor):
                return {}, False
            numbers = list(kept[:2])
        else:
            numbers = []
            for old, one, other in zip(kept[:2], stated, told, strict=True):
                beta = other if one is None else one
                numbers.append(old if beta is None else power_after(int(steps), beta, dtype))
    elif steps is not None and "exp_avg_sq" in state:
        known = [beta for beta in stated if beta is not None]
        is_assumed = len(known) < 2
        chosen = _DEFAULT_BETAS if is_assumed else known
        numbers = [power_after(int(steps), beta, dtype) for beta in chosen]
    else:
        return None
    tensors = (LazyTensor.of_array(np.array([number], dtype.numpy)) for number in numbers)
    return dict(zip(POWERS, tensors, strict=True)), is_assumed


def _may_be_stale(kept: tuple[float, float, DType], betas: list[float | None]) -> bool:
    return None not in betas and not has_underflowed(max(kept[:2]), kept[2])


def _take_scheduler(training: Training, state: Any) -> Iterator[Key]:
    """A Paddle optimizer that has a scheduler refuses a state with none."""
    for key, value in state.items() if isinstance(state, dict) else ():
        if isinstance(value, dict) and isinstance(epoch := value.get("last_epoch"), int):
            rates = value.get("_last_lr")
            if isinstance(rates, list) and rates and (rate := _number(rates[0])) is not None:
                kept = training.settings.get(SCHEDULER)
                fresh = {"last_epoch": epoch, "last_lr": rate}
                training.settings[SCHEDULER] = kept | fresh if isinstance(kept, dict) else fresh
                yield from ((key, "last_epoch"), (key, "_last_lr"))
                return


def left_out(state: object, taken: set[Key]) -> list[Key]:
    """The topmost keys under which nothing was taken."""
    above = {key[:length] for key in taken for length in range(len(key))}

    def walk(key: Key, value: object) -> Iterator[Key]:
        if key in taken:
            return
        if key in above and isinstance(value, dict | list | tuple):
            for step, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield from walk((*key, step), child)
        else:
            yield key

    return list(walk((), state))
