"""Saves and loads a Paddle optimizer's state, keyed by structured names, as torch's is."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from paddle import Tensor, nn
from paddle import optimizer as optim

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.paddle.beta_powers import POWERS, new_powers
from elastic.checkpoint.formats.paddle.state import RATE
from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.optimizer import ParameterNames, SavedOptimizer, mismatched
from elastic.checkpoint.state.tensors import Sharded, StateHandle
from elastic.checkpoint.state.values import Names
from elastic.frameworks.paddle import _compat, arrays
from elastic.frameworks.paddle.optim import accumulators
from elastic.frameworks.paddle.parallel import context
from elastic.frameworks.paddle.state import layers, layouts, schedulers, tensors

# What another optimizer of the same kind has saved, and this one does without.
_OPTIONAL_KEYS = ("step", MASTER_WEIGHT, *POWERS)
# An attribute of an optimizer that a ShardedOptimizer has taken over: each group's parameters, as
# the script gave them.
GIVEN_GROUPS = "_elastic_given_groups"


class ParamSlot(Protocol):
    """What an optimizer has of one parameter on this rank: all of it, or a shard."""

    # What the optimizer steps for it.
    proxy: Tensor

    def placed(self, key: str, tensor: Tensor) -> Any:
        """Returns one of its states, with its layout if it is sharded."""

    def kept_apart(self, is_loading: bool) -> dict[str, Tensor]:
        """Returns the states that the optimizer itself knows nothing of."""

    def loaded(self, has_master: bool) -> None:
        """Is called after a load, with whether that had a master weight for it."""


class Member(NamedTuple):
    """A parameter in one of an optimizer's groups."""

    names: list[str]
    # None if this rank does not step it.
    slot: ParamSlot | None
    is_frozen: bool


class OptimizerDescription(NamedTuple):
    """An optimizer, and the parameters of each of its groups."""

    # With whatever fleet has wrapped around it.
    optimizer: Any
    groups: list[list[Member]]


def names_in(state: object) -> ParameterNames:
    """Indexes the parameters of the layers and state dicts in a state."""
    return ParameterNames(state, _tensors_in, id)


def is_ordinary(optimizer: optim.Optimizer) -> bool:
    """Returns False if it saves in a way of its own, and so knows its state best."""
    return type(optimizer).state_dict is optim.Optimizer.state_dict


def describe(wrapper: Any, names: ParameterNames) -> OptimizerDescription:
    """Describes an optimizer that steps the model's own parameters, or refuses it."""
    _check_can_be_described(wrapper)
    optimizer = accumulators.innermost(wrapper)
    _check_sees_whole_parameters(optimizer)
    groups = [group["params"] for group in _compat.groups_of(optimizer)]
    named = names.of((parameter, None) for group in groups for parameter in group)

    def member(parameter: Tensor) -> Member:
        return Member(named[parameter], WholeParam(parameter), is_frozen=parameter.stop_gradient)

    return OptimizerDescription(wrapper, [list(map(member, group)) for group in groups])


def handle_of(described: Sequence[OptimizerDescription], saved: object) -> StateHandle:
    """Opens some optimizers as one, for a load of `saved` or, if that is None, for a save."""
    for wrapper, _ in described:
        accumulators.apply_pending_state(wrapper)
    if saved is None:
        return _handle_to_save(described)
    source = SavedOptimizer.read(saved)
    if source is None:
        return mismatched()
    return _OptimizerLoader(described, source).handle()


def _handle_to_save(described: Sequence[OptimizerDescription]) -> StateHandle:
    states = {}
    saved_groups = []
    for wrapper, groups in described:
        optimizer = accumulators.innermost(wrapper)
        for group, members in zip(_compat.groups_of(optimizer), groups, strict=True):
            saved_group = {
                "params": Names(member.names[0] for member in members),
                RATE: schedulers.rate_of(optimizer),
            }
            betas = _betas(optimizer, group)
            if betas:
                saved_group["betas"] = betas
            saved_groups.append(saved_group)
            for names, slot, _ in members:
                if slot is None:
                    continue
                state = slot_state(optimizer, slot, is_loading=False)
                if state:
                    states[names[0]] = {key: slot.placed(key, t) for key, t in state.items()}
    return StateHandle({"state": states, "param_groups": saved_groups}, lambda _: None)


class _SlotLoad(NamedTuple):
    """What is left to do for one parameter, once its tensors are filled."""

    slot: ParamSlot
    # The copy of its optimizer.
    staging: optim.Optimizer
    # Empty if nothing was saved, or it does not fit.
    saved_state: dict[str, Any]
    # The powers of the betas, if they had to be computed.
    powers: dict[str, LazyTensor]


class _OptimizerLoad(NamedTuple):
    optimizer: optim.Optimizer
    staging: optim.Optimizer
    # The saved group whose learning rate it takes.
    saved_group: int | None


class _OptimizerLoader:
    """Loads optimizers through shallow copies of them.

    A fresh optimizer has no moments to load into, and a load that is refused must change nothing.
    So each one's copy creates them, and the optimizer takes over its state at the end.
    """

    def __init__(self, described: Sequence[OptimizerDescription], saved: SavedOptimizer) -> None:
        self._saved = saved
        # By parameter, what to load into. None takes whatever was saved.
        self._targets: dict[str, Any] = {}
        self._optimizers: list[_OptimizerLoad] = []
        self._slots: list[_SlotLoad] = []
        for wrapper, groups in described:
            self._add_optimizer(wrapper, groups)

    def handle(self) -> StateHandle:
        return StateHandle({"state": self._targets, "param_groups": None}, self._restore)

    def _add_optimizer(self, wrapper: Any, groups: list[list[Member]]) -> None:
        saved = self._saved
        named_groups = [
            [(saved.name_among(member.names), member) for member in group] for group in groups
        ]
        named = [pair for group in named_groups for pair in group]
        with_state = [
            member.slot.proxy for name, member in named if member.slot and saved.state.get(name)
        ]
        staging_wrapper = accumulators.shallow_copy(wrapper)
        accumulators.create(staging_wrapper, with_state)
        staging = accumulators.innermost(staging_wrapper)

        for group, named_members in zip(_compat.groups_of(staging), named_groups, strict=True):
            for name, member in named_members:
                if not saved.has(name):
                    # It is reported as missing, unless it never trains, like a running mean.
                    if not member.is_frozen:
                        self._targets[name] = {}
                elif member.slot:
                    self._add_slot(name, member.slot, staging, betas=_betas(staging, group))
                elif member.is_frozen and name in saved.state:
                    # What it had before it was frozen is of no use now.
                    self._targets[name] = None

        saved_groups = (saved.group_of[name] for name, _ in named if name in saved.group_of)
        # A rank that owns nothing must follow the learning rate too.
        saved_group = next(saved_groups, 0 if saved.groups else None)
        optimizer = accumulators.innermost(wrapper)
        self._optimizers.append(_OptimizerLoad(optimizer, staging, saved_group))

    def _add_slot(
        self, name: str, slot: ParamSlot, staging: optim.Optimizer, *, betas: object
    ) -> None:
        saved_state = self._saved.state.get(name) or {}
        live = slot_state(staging, slot, is_loading=True) if saved_state else {}
        if MASTER_WEIGHT not in saved_state:
            live.pop(MASTER_WEIGHT, None)
        powers: dict[str, LazyTensor] = {}
        if all(key in live for key in POWERS):
            # torch counts steps in their place.
            saved_betas = self._saved.groups[self._saved.group_of[name]].get("betas")
            powers, _ = new_powers(saved_state, saved_betas or betas) or ({}, False)
        targets = {key: slot.placed(key, live[key]) for key in live if key not in powers}
        if name in self._saved.state:
            ignored = {key: None for key in _OPTIONAL_KEYS if key in saved_state}
            self._targets[name] = ignored | targets
        if not all(_fits(target, saved_state.get(key)) for key, target in targets.items()):
            saved_state = {}
        self._slots.append(_SlotLoad(slot, staging, saved_state=saved_state, powers=powers))

    def _restore(self, loaded: dict[str, Any]) -> None:
        for slot, staging, saved_state, powers in self._slots:
            if not saved_state:
                _compat.forget_parameter(staging, slot.proxy)
            live = accumulators.state_of(staging, slot.proxy)
            for key in live.keys() & powers.keys():
                dtype = arrays.FROM_PADDLE[live[key].dtype].numpy
                arrays.upload(np.array(powers[key].array(), dtype), tensors.local_of(live[key]))
            if MASTER_WEIGHT in live and MASTER_WEIGHT not in saved_state:
                # It was made before the weights were loaded.
                weights = tensors.local_of(slot.proxy).astype("float32")
                arrays.assign(tensors.local_of(live[MASTER_WEIGHT]), weights)
            slot.loaded(MASTER_WEIGHT in saved_state)
        for optimizer, staging, saved_group in self._optimizers:
            _compat.take_state(optimizer, staging)
            if saved_group is not None:
                schedulers.set_rate(optimizer, loaded["param_groups"][saved_group].get(RATE))


class WholeParam:
    """The `ParamSlot` of a parameter that the optimizer steps as this rank's model has it."""

    def __init__(self, parameter: Tensor) -> None:
        self.proxy = parameter

    def placed(self, key: str, tensor: Tensor) -> Any:
        parameter = self.proxy
        # A distributed one has a layout of its own, and a plain one beside it is whole.
        if parameter.is_dist() or accumulators.is_counter(key) or tensor.shape != parameter.shape:
            return tensor
        sharding = layouts.layout_of(parameter)
        if sharding:
            return Sharded(tensor, *sharding)
        layouts.give_same_parts(tensor, parameter)
        return tensor

    def kept_apart(self, is_loading: bool) -> dict[str, Tensor]:
        return {}

    def loaded(self, has_master: bool) -> None:
        pass


def slot_state(optimizer: Any, slot: ParamSlot, is_loading: bool) -> dict[str, Tensor]:
    """Returns the accumulators of the slot's proxy, and what is kept apart from them."""
    return accumulators.state_of(optimizer, slot.proxy) | slot.kept_apart(is_loading)


def _fits(target: Any, saved: Any) -> bool:
    shape = target.shape if isinstance(target, Sharded) else tuple(target.shape)
    return shape == getattr(saved, "shape", None)


def _betas(optimizer: Any, group: dict[str, Any]) -> tuple[float, float] | None:
    """Returns a group's betas, with which a step count becomes Paddle's powers and back."""
    settings = _compat.settings_of(optimizer, group)
    beta1 = settings.get("beta1")
    beta2 = settings.get("beta2")
    return None if beta1 is None or beta2 is None else (float(beta1), float(beta2))


def _check_can_be_described(wrapper: Any) -> None:
    while wrapper is not None:
        attributes = vars(wrapper)
        is_fused = (
            attributes.get("tensor_fusion")
            or attributes.get("enable_tensor_fusion")
            or attributes.get("offload")
        )
        if is_fused or type(wrapper).__name__ == "DygraphShardingOptimizerV2":
            raise CheckpointError(
                f"{type(wrapper).__name__} steps buffers of its own, and not the model's "
                "parameters. Turn off its fusion, split_param and offload, or use "
                "elastic.ShardedOptimizer."
            )
        if GIVEN_GROUPS in attributes:
            raise CheckpointError(
                f"this {type(wrapper).__name__} is inside a ShardedOptimizer. Put that in the "
                "state instead."
            )
        if "inner_optimizer" in attributes:
            raise CheckpointError(
                f"{type(wrapper).__name__} keeps state that even its own state_dict lacks. Put its "
                "inner_optimizer in the state instead."
            )
        wrapper = _compat.inside_fleets(wrapper)


def _check_sees_whole_parameters(optimizer: Any) -> None:
    """Refuses optimizers whose state for a shard is no shard of their state for the whole."""
    parameters = _compat.parameters_of(optimizer)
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
