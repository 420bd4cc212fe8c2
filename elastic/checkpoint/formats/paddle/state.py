"""Between our usual state and what both of Paddle's formats hold.

That is one model, its optimizer's accumulators, master weights, and a scheduler's state.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from elastic.checkpoint.background import log
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.dtypes import BY_NAME, Array, DType
from elastic.formatting import listed
from elastic.sharding.box import Box

# MERGED
# The internal names, like `linear_0.w_0`, under which Paddle saves an optimizer's state.
#
# A process numbers the layers of each class as it builds them. For a model that never was in
# Paddle, the classes must be told from the tensors, and the order from that of their keys.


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
        kind = _class_of(path, tensors, convolved)
        layer = ""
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


# MERGED
# Between torch's step count and the powers of Adam's betas that Paddle keeps in its place.
#
# After t steps Paddle holds beta^(t+1), rounded at every step. Its files have no betas, so we look
# for round ones whose products give the saved bits.


_USUAL_BETAS = (0.999, 0.95, 0.99, 0.98, 0.9, 0.9999)
# The roundest first, since 0.81 after one step is also 0.9 after two.
_BETAS = (
    *_USUAL_BETAS,
    *(n / 100 for n in range(99, 0, -1)),
    *(n / 1000 for n in range(999, 800, -1)),
    *(n / 10000 for n in range(9999, 9900, -1)),
)
_AT_ONCE = 1 << 16
# Every beta up to 0.99999 has died away by then.
_MOST_FACTORS = 1 << 24


class Reading(NamedTuple):
    """None where the powers do not tell."""

    steps: int | None = None
    beta1: float | None = None
    beta2: float | None = None


@functools.lru_cache(maxsize=1024)
def power_after(steps: int, beta: float, dtype: DType) -> float:
    """To the bit, as Paddle's own multiplications leave it."""
    factor: Any = dtype.numpy.type(beta)
    power = factor
    left = min(steps, _MOST_FACTORS)
    with np.errstate(all="ignore"):
        while left > 0 and power * factor != power:
            factors = np.full(min(left, _AT_ONCE) + 1, factor, dtype.numpy)
            factors[0] = power
            power = np.multiply.accumulate(factors)[-1]
            left = left - _AT_ONCE
    return float(power)


def steps_with(betas: Sequence[float], powers: Sequence[float], dtype: DType) -> int | None:
    """For when the betas are known. None if both powers have died away."""
    beta, power = max(zip(betas, powers, strict=True))
    if has_underflowed(power, dtype) or not 0 < beta < 1:
        return None
    return round(math.log(power) / math.log(float(dtype.numpy.type(beta)))) - 1


def has_underflowed(power: float, dtype: DType) -> bool:
    """Below the normal range a product soon stops changing, or is flushed to zero."""
    return 0 <= power < float(ml_dtypes.finfo(dtype.numpy).tiny)  # type: ignore[no-untyped-call]


@functools.lru_cache(maxsize=1024)
def read_powers(first: float, second: float, dtype: DType) -> Reading:
    # The larger has the beta nearer to one, and is the last to underflow.
    larger = max(first, second)
    smaller = min(first, second)
    if not (0 <= first < 1 and 0 <= second < 1) or has_underflowed(larger, dtype):
        return Reading()
    for beta in _BETAS:
        if (rounded := float(dtype.numpy.type(beta))) == 1:
            continue
        steps = round(math.log(larger) / math.log(rounded)) - 1
        if steps < 0 or power_after(steps, beta, dtype) != larger:
            continue
        other = None
        if not has_underflowed(smaller, dtype):
            other = round(smaller ** (1 / (steps + 1)), 4)
            if power_after(steps, other, dtype) != smaller:
                continue
        return Reading(steps, other, beta) if second >= first else Reading(steps, beta, other)
    return Reading()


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

_BFLOAT16 = BY_NAME["bfloat16"]
_UINT16 = BY_NAME["uint16"]
_FLOAT32 = BY_NAME["float32"]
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
    at, model = discovery.find_model(
        {k: v for k, v in state.items() if k != NOTES} if notes else state
    )
    training = Training(
        {k: t for k, t in model.items() if isinstance(k, str) and _fits(t) and can_hold(k, t)},
        settings=dict(notes.get("optimizer", {})),
        names=dict(notes.get("names", {})),
        odd_keys=dict(notes.get("keys", {})),
    )
    taken = {(*at, name) for name in training.model} if model else {at}
    taken |= {(NOTES,)} if notes else set()
    found = list(discovery.optimizers(state))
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
    training.accumulators = {}
    assumed = []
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
    steps = _number(state.get("step"))
    kept = _powers_in(state)
    dtype = _precision_of(state)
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
