"""An optimizer's state, keyed by the structured names of its parameters, as torch's is."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from paddle import Tensor, nn
from paddle import optimizer as optim

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.paddle.beta_powers import POWERS, new_powers
from elastic.checkpoint.formats.paddle.state import RATE
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.optimizer import ParameterNames, SavedOptimizer, mismatched
from elastic.checkpoint.state.tensors import Sharded, StateHandle
from elastic.checkpoint.state.values import Names
from elastic.frameworks.paddle import _compat, arrays
from elastic.frameworks.paddle.optim import accumulators
from elastic.frameworks.paddle.parallel import context
from elastic.frameworks.paddle.state import layers, layouts, schedulers, tensors

# What another optimizer of the same kind has saved, and this one does without.
_SPARE = ("step", MASTER_WEIGHT, *POWERS)
# An attribute of an optimizer that a ShardedOptimizer has taken over: each group's parameters, as
# the script gave them.
GIVEN_GROUPS = "_elastic_given_groups"


class ParamSlot(Protocol):
    """A parameter's place in an optimizer."""

    # What the optimizer steps for it.
    proxy: Tensor

    def placed(self, key: str, tensor: Tensor) -> Any:
        """One of its states, with its layout."""

    def kept_apart(self, is_loading: bool) -> dict[str, Tensor]:
        """States that the optimizer itself knows nothing of."""

    def loaded(self, has_master: bool) -> None: ...


class Member(NamedTuple):
    names: list[str]
    # None if this rank does not step it.
    seat: ParamSlot | None
    is_frozen: bool


class OptimizerDescription(NamedTuple):
    # With whatever fleet has wrapped around it.
    optimizer: Any
    groups: list[list[Member]]


def names_in(state: object) -> ParameterNames:
    return ParameterNames(state, _tensors_in, id)


def is_ordinary(optimizer: optim.Optimizer) -> bool:
    """One that saves in a way of its own knows best what is in its state."""
    return type(optimizer).state_dict is optim.Optimizer.state_dict


def describe(wrapper: Any, names: ParameterNames) -> OptimizerDescription:
    """An optimizer that steps the model's own parameters."""
    _check_can_be_described(wrapper)
    _check_sees_enough(accumulators.innermost(wrapper))
    groups = [group["params"] for group in _compat.groups_of(accumulators.innermost(wrapper))]
    named = names.of((parameter, None) for group in groups for parameter in group)
    return OptimizerDescription(
        wrapper,
        [[Member(named[it], WholeParam(it), it.stop_gradient) for it in group] for group in groups],
    )


def handle_of(described: Sequence[OptimizerDescription], saved: object) -> StateHandle:
    for wrapper, _ in described:
        accumulators.apply_pending_state(wrapper)
    if saved is None:
        return _unfold_to_save(described)
    found = SavedOptimizer.read(saved)
    return mismatched() if found is None else _Loading(described, found).unfolded()


def _unfold_to_save(described: Sequence[OptimizerDescription]) -> StateHandle:
    state = {}
    groups = []
    for wrapper, members in described:
        optimizer = accumulators.innermost(wrapper)
        for group, some in zip(_compat.groups_of(optimizer), members, strict=True):
            betas = _betas(optimizer, group)
            groups.append(
                {"params": Names(it.names[0] for it in some), RATE: schedulers.rate_of(optimizer)}
                | ({"betas": betas} if betas else {})
            )
            for names, seat, _ in some:
                if seat and (held := _held(optimizer, seat, is_loading=False)):
                    state[names[0]] = {key: seat.placed(key, it) for key, it in held.items()}
    return StateHandle({"state": state, "param_groups": groups}, lambda _: None)


class _Loading:
    """A fresh optimizer has no moments to load into, so a draft of it makes them."""

    def __init__(self, described: Sequence[OptimizerDescription], saved: SavedOptimizer) -> None:
        self._saved = saved
        self._wanted: dict[str, Any] = {}
        self._drafts: list[tuple[Any, Any, int | None]] = []
        # Each with its optimizer's draft, what was saved for it, and powers to put in its place.
        self._seats: list[tuple[ParamSlot, Any, dict[str, Any], dict[str, Any]]] = []
        for wrapper, groups in described:
            self._add_optimizer(wrapper, groups)

    def unfolded(self) -> StateHandle:
        return StateHandle({"state": self._wanted, "param_groups": None}, self._restore)

    def _add_optimizer(self, wrapper: Any, groups: list[list[Member]]) -> None:
        saved = self._saved
        outer = accumulators.shallow_copy(wrapper)
        named = [[(saved.name_among(it.names), it) for it in group] for group in groups]
        everyone = [pair for group in named for pair in group]
        stepped = (it.seat.proxy for name, it in everyone if it.seat and saved.state.get(name))
        accumulators.create(outer, stepped)
        draft = accumulators.innermost(outer)
        for group, pairs in zip(_compat.groups_of(draft), named, strict=True):
            for name, member in pairs:
                if not saved.has(name):
                    # It is reported, unless it never trains, like a running mean.
                    self._wanted |= {} if member.is_frozen else {name: {}}
                elif member.seat:
                    self._add_seat(name, member.seat, draft, _betas(draft, group))
                elif member.is_frozen and name in saved.state:
                    # What it had before it was frozen is of no use now.
                    self._wanted[name] = None
        sources = (saved.group_of[name] for name, _ in everyone if name in saved.group_of)
        # A rank that owns nothing must follow the learning rate too.
        source = next(sources, 0 if saved.groups else None)
        self._drafts.append((accumulators.innermost(wrapper), draft, source))

    def _add_seat(self, name: str, seat: ParamSlot, draft: Any, betas: object) -> None:
        kept = self._saved.state.get(name) or {}
        held = _held(draft, seat, is_loading=True) if kept else {}
        if MASTER_WEIGHT not in kept:
            held.pop(MASTER_WEIGHT, None)
        powers: dict[str, Any] = {}
        if all(key in held for key in POWERS):
            # torch counts steps in their place.
            stated = self._saved.groups[self._saved.group_of[name]].get("betas")
            powers, _ = new_powers(kept, stated or betas) or ({}, False)
        blanks = {key: seat.placed(key, it) for key, it in held.items() if key not in powers}
        if name in self._saved.state:
            self._wanted[name] = {key: None for key in _SPARE if key in kept} | blanks
        fits = all(_fits(blank, kept.get(key)) for key, blank in blanks.items())
        self._seats.append((seat, draft, kept if fits else {}, powers))

    def _restore(self, loaded: dict[str, Any]) -> None:
        for seat, draft, kept, powers in self._seats:
            if not kept:
                _compat.forget_parameter(draft, seat.proxy)
            held = accumulators.state_of(draft, seat.proxy)
            for key in held.keys() & powers.keys():
                dtype = arrays.FROM_PADDLE[held[key].dtype].numpy
                arrays.upload(np.array(powers[key].array(), dtype), tensors.local_of(held[key]))
            if MASTER_WEIGHT in held and MASTER_WEIGHT not in kept:
                # It was made before the weights were loaded.
                weights = tensors.local_of(seat.proxy).astype("float32")
                arrays.assign(tensors.local_of(held[MASTER_WEIGHT]), weights)
            seat.loaded(MASTER_WEIGHT in kept)
        for optimizer, draft, source in self._drafts:
            _compat.take_state(optimizer, draft)
            if source is not None:
                schedulers.set_rate(optimizer, loaded["param_groups"][source].get(RATE))


class WholeParam:
    """All that this rank has of a parameter."""

    def __init__(self, parameter: Tensor) -> None:
        self.proxy = parameter

    def placed(self, key: str, tensor: Tensor) -> Any:
        parameter = self.proxy
        # A distributed one has a layout of its own, and a plain one beside it is whole.
        if parameter.is_dist() or accumulators.is_counter(key) or tensor.shape != parameter.shape:
            return tensor
        cut = layouts.layout_of(parameter)
        return Sharded(tensor, *cut) if cut else tensor

    def kept_apart(self, is_loading: bool) -> dict[str, Tensor]:
        return {}

    def loaded(self, has_master: bool) -> None:
        pass


def _held(optimizer: Any, seat: ParamSlot, is_loading: bool) -> dict[str, Tensor]:
    return accumulators.state_of(optimizer, seat.proxy) | seat.kept_apart(is_loading)


def _fits(blank: Any, saved: Any) -> bool:
    shape = blank.shape if isinstance(blank, Sharded) else tuple(blank.shape)
    return shape == getattr(saved, "shape", None)


def _betas(optimizer: Any, group: dict[str, Any]) -> tuple[float, float] | None:
    """With them, a step count can be turned into Paddle's powers and back."""
    settings = _compat.settings_of(optimizer, group)
    betas: list[Any] = [settings.get("beta1"), settings.get("beta2")]
    return None if any(beta is None for beta in betas) else (float(betas[0]), float(betas[1]))


def _check_can_be_described(wrapper: Any) -> None:
    while wrapper is not None:
        own = vars(wrapper)
        is_fused = own.get("tensor_fusion") or own.get("enable_tensor_fusion") or own.get("offload")
        if is_fused or type(wrapper).__name__ == "DygraphShardingOptimizerV2":
            raise CheckpointError(
                f"{type(wrapper).__name__} steps buffers of its own, and not the model's "
                "parameters. Turn off its fusion, split_param and offload, or use "
                "elastic.ShardedOptimizer."
            )
        if GIVEN_GROUPS in own:
            raise CheckpointError(
                f"this {type(wrapper).__name__} is inside a ShardedOptimizer. Put that in the "
                "state instead."
            )
        if "inner_optimizer" in own:
            raise CheckpointError(
                f"{type(wrapper).__name__} keeps state that even its own state_dict lacks. Put its "
                "inner_optimizer in the state instead."
            )
        wrapper = _compat.inside_fleets(wrapper)


def _check_sees_enough(optimizer: Any) -> None:
    """Their state for a part of a parameter is no part of the state for the whole."""
    parameters = [
        parameter for group in _compat.groups_of(optimizer) for parameter in group["params"]
    ]
    if isinstance(optimizer, optim.Lamb | optim.ASGD) and any(map(context.layout_of, parameters)):
        raise CheckpointError(
            f"{type(optimizer).__name__} sees only this rank's part of the model. Wrap the "
            "optimizer in elastic.ShardedOptimizer."
        )


def _tensors_in(value: object) -> Iterator[tuple[str | None, Tensor]]:
    if isinstance(value, nn.Layer):
        yield from layers.named_parameters(value)
    elif isinstance(value, Tensor):
        yield None, value
