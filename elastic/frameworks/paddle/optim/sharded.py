"""`elastic.ShardedOptimizer`, for Paddle."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import paddle
from paddle import Tensor, nn
from paddle import optimizer as optim

from elastic.checkpoint.state.discovery import MASTER_WEIGHT
from elastic.checkpoint.state.optimizer import ParameterNames
from elastic.errors import TrainingError
from elastic.frameworks import dispatch
from elastic.frameworks.paddle import _compat, arrays, devices, views
from elastic.frameworks.paddle.distributed.device_ops import Streams
from elastic.frameworks.paddle.grad import slots
from elastic.frameworks.paddle.grad.data_parallel import grad_sync_of
from elastic.frameworks.paddle.grad.sync import PaddleGradSync
from elastic.frameworks.paddle.optim import accumulators, clipping, plain, probe
from elastic.frameworks.paddle.optim.param_shards import (
    GatheredParamShard,
    PaddleParamShard,
    is_proxy,
)
from elastic.frameworks.paddle.optim.state import (
    GIVEN_GROUPS,
    Member,
    OptimizerDescription,
    WholeParam,
    slot_state,
)
from elastic.frameworks.paddle.state import layers, schedulers
from elastic.runtime.export import sharded_models
from elastic.runtime.grad.buckets import Bucket
from elastic.runtime.job import init
from elastic.runtime.optim.sharded import (
    ParamGroup,
    check_optimizers,
    check_settings,
    unknown_scaler_error,
)


class ShardedOptimizer(dispatch.ShardedOptimizer, _compat.LikeAnOptimizer):
    """Runs Paddle optimizers on this rank's shards of the parameters.

    From then on their groups list the shards' proxies, and no longer the model's parameters.
    """

    framework = "paddle"

    def __init__(
        self,
        model: nn.Layer,
        optimizers: optim.Optimizer | Sequence[optim.Optimizer],
        *,
        stage: int = 2,
        max_grad_norm: float | None = None,
        elementwise: bool | None = None,
    ) -> None:
        if problem := _compat.problem("ShardedOptimizer"):
            raise TrainingError(problem)
        self.optimizers = _as_optimizer_list(optimizers)
        check_settings(stage, max_grad_norm, "there is no stage 3 for Paddle")
        existing = PaddleGradSync.find(model)
        mesh = existing.mesh if existing else init(framework="paddle").mesh
        grad_sync = grad_sync_of(model, mesh)
        device = mesh.backend.device

        groups = []
        # By group: its optimizer, and its `grad_clip` if we must apply that in its place.
        self._group_optimizers: list[optim.Optimizer] = []
        self._group_clips: list[clipping.NormClip | None] = []
        for optimizer in self.optimizers:
            self._group_clips += _norm_clips_of(optimizer, device)
            for group in _compat.groups_of(optimizer):
                groups.append(ParamGroup(group["params"], _needs_whole(optimizer, elementwise)))
                self._group_optimizers.append(optimizer)
        check_optimizers(
            self.optimizers,
            grad_sync,
            probe=partial(probe.update_dependence, device=device),
            elementwise=elementwise,
        )

        self._init_sharding(
            grad_sync,
            named_parameters=layers.named_parameters(model),
            groups=groups,
            stage=stage,
            max_grad_norm=max_grad_norm,
        )
        self.param_shards: dict[Tensor, PaddleParamShard] = self._make_shards(
            PaddleParamShard, GatheredParamShard
        )
        for optimizer in self.optimizers:
            self._swap_in_proxies(optimizer)
            self._guard_methods(optimizer)

    def step(self) -> None:
        """Updates the weights, unless a gradient is not finite, and uses the gradients up.

        Every rank calls it.
        """
        self._check_unchanged()
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False), Streams.running_ahead():
            self._step()

    def minimize(self, loss: Tensor) -> tuple[list[Any], list[Any]]:
        """Steps after `backward`, as in dygraph. There are no operators or gradients to return."""
        self.step()
        return [], []

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """Clears the gradients. Zeros keep an idle parameter stepping, and here take no memory."""
        for optimizer in self.optimizers:
            self._clear_gradients_of(optimizer, set_to_zero)

    clear_gradients = clear_grad

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Does as `clear_grad`, with torch's name and default."""
        self.clear_grad(not set_to_none)

    def get_lr(self) -> float:
        """Returns the first optimizer's learning rate."""
        return float(self.optimizers[0].get_lr())

    def set_lr(self, value: float) -> None:
        """Sets the learning rate of all the optimizers."""
        for optimizer in self.optimizers:
            optimizer.set_lr(value)

    def set_lr_scheduler(self, scheduler: optim.lr.LRScheduler) -> None:
        """Sets the scheduler of all the optimizers."""
        for optimizer in self.optimizers:
            optimizer.set_lr_scheduler(scheduler)

    # Saving and loading

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's shards, which only the same rank of the same mesh can load."""
        state = {}
        for optimizer, shard in self._owned_shards():
            entries = slot_state(optimizer, shard, is_loading=False)
            if entries:
                state[self.names[shard.parameter][0]] = entries
        for key, optimizer, parameter in self._outside_model():
            state[key] = accumulators.state_of(optimizer, parameter)
        rates = [schedulers.rate_of(optimizer) for optimizer in self.optimizers]
        return {"place": self._place, "state": state, "rates": rates}

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict` returned on this rank, or on one of its replicas."""
        self._check_place(state_dict)
        saved = {
            shard: state_dict["state"].get(self.names[shard.parameter][0], {})
            for _, shard in self._owned_shards()
        }
        for optimizer, rate in zip(self.optimizers, state_dict["rates"], strict=True):
            accumulators.create(optimizer, (shard.proxy for shard in saved if saved[shard]))
            schedulers.set_rate(optimizer, rate)

        for optimizer, shard in self._owned_shards():
            state = saved[shard]
            if not state:
                _compat.forget_parameter(optimizer, shard.proxy)
            targets = slot_state(optimizer, shard, is_loading=True)
            for key in targets.keys() & state.keys():
                if targets[key].size:
                    targets[key].set_value(state[key])
            shard.loaded(MASTER_WEIGHT in state)

        for key, optimizer, parameter in self._outside_model():
            _compat.forget_parameter(optimizer, parameter)
            state = state_dict["state"].get(key)
            if state:
                accumulators.create(optimizer, [parameter])
                for name, target in accumulators.state_of(optimizer, parameter).items():
                    target.set_value(state[name])

    load_state_dict = set_state_dict

    def _described_for_checkpoint(self, names: ParameterNames) -> list[OptimizerDescription]:
        """Describes each optimizer's groups by the model's parameters, for `state.py`."""
        outside_names = names.of((parameter, None) for parameter in self.unsharded)

        def member(parameter: Tensor) -> Member:
            if parameter in outside_names:
                is_frozen = parameter.stop_gradient
                return Member(outside_names[parameter], WholeParam(parameter), is_frozen)
            shard = self.param_shards.get(parameter)
            owned = shard if shard and shard.is_owned else None
            return Member(self.names[parameter], owned, is_frozen=shard is None)

        descriptions = []
        for optimizer in self.optimizers:
            groups = [list(map(member, group)) for group in getattr(optimizer, GIVEN_GROUPS)]
            descriptions.append(OptimizerDescription(optimizer, groups))
        return descriptions

    def _owned_shards(self) -> list[tuple[optim.Optimizer, PaddleParamShard]]:
        """Returns each shard that this rank steps, after its optimizer."""
        by_proxy = {shard.proxy: shard for shard in self.param_shards.values()}
        return [
            (optimizer, by_proxy[proxy])
            for optimizer in self.optimizers
            for proxy in _compat.parameters_of(optimizer)
            if proxy in by_proxy
        ]

    def _outside_model(self) -> list[tuple[str, optim.Optimizer, Tensor]]:
        """Returns each parameter that is not the model's, after its saved key and its optimizer."""
        found: list[tuple[str, optim.Optimizer, Tensor]] = []
        for optimizer, group in zip(self._group_optimizers, self.original_params, strict=True):
            for parameter in group:
                if parameter not in self.names:
                    found.append((f"outside {len(found)}", optimizer, parameter))
        return found

    # For `ShardedOptimizerBase`

    def _flatten_weights(self, bucket: Bucket) -> Tensor:
        buffer = paddle.zeros([bucket.plan.bounds[-1]], bucket.dtype)
        for index, start in bucket.plan.starts.items():
            parameter = self.sharded_grads.parameters[index]
            if parameter.size:
                flat = views.part(buffer, start, start + parameter.size)
                self._flat_views[parameter] = views.shaped(flat, parameter.shape)
                _move_into(parameter, self._flat_views[parameter])
        return buffer

    def _clip(self, norm: float) -> None:
        if self.max_grad_norm is not None and norm > self.max_grad_norm:
            self._scale_gradients(self.max_grad_norm / norm)
        model_norms = self.grad_sync.model_norms
        num_groups = len(self.original_params)
        for clip, group in zip(self._group_clips, self.original_params, strict=True):
            if clip:
                clipping.clip_sharded(clip, group, model_norms, num_groups=num_groups)

    def _step_optimizers(self) -> None:
        for optimizer in self.optimizers:
            if _compat.can_step(optimizer):
                optimizer.step()

    def _can_step_outside_model(self, parameter: Tensor) -> bool:
        is_plain = _compat.has_memory(parameter) and not parameter.is_dist()
        return is_plain and not is_proxy(parameter) and sharded_models.owner_of(parameter) is None

    def _check_unchanged(self) -> None:
        super()._check_unchanged()
        for optimizer, group in zip(self._group_optimizers, self.original_params, strict=True):
            for slot in map(slots.find, group):
                if slot and not slot.parameter.stop_gradient:
                    plain.check_takes_dense(optimizer, slot, cause="ShardedOptimizer")
        for parameter in self.param_shards:
            views.pack(parameter)
        for parameter, flat_view in self._flat_views.items():
            if parameter.data_ptr() == flat_view.data_ptr():
                continue
            is_on_other_device = devices.device_of(parameter) != devices.device_of(flat_view)
            if parameter.shape != flat_view.shape or is_on_other_device:
                raise self._moved_error(parameter)
            # Some of Paddle's ways to set a value give the parameter other memory.
            _move_into(parameter, flat_view)

    # The wrapped optimizers

    def _swap_in_proxies(self, optimizer: optim.Optimizer) -> None:
        """Puts the proxies in its groups. Of any state that it has, each rank keeps its shard."""
        accumulators.apply_pending_state(optimizer)
        groups = _compat.groups_of(optimizer)
        setattr(optimizer, GIVEN_GROUPS, [list(group["params"]) for group in groups])
        old_states = {}
        for group in groups:
            parameters = group["params"]
            shards = [self.param_shards[p] for p in parameters if p in self.param_shards]
            for shard in shards:
                state = accumulators.state_of(optimizer, shard.parameter)
                if state:
                    old_states[shard] = state
            outside_model = []
            for parameter in parameters:
                if parameter in self.names:
                    _compat.forget_parameter(optimizer, parameter)
                else:
                    outside_model.append(parameter)
            group["params"] = [shard.proxy for shard in shards if shard.is_owned] + outside_model
            # `_clip` does its work from now on.
            if clipping.needs_whole_mesh(group.get("grad_clip")):
                group["grad_clip"] = None
        if clipping.needs_whole_mesh(_compat.default_clip(optimizer)):
            _compat.set_default_clip(optimizer, None)
        _compat.set_groups(optimizer, groups)

        accumulators.create(optimizer, (shard.proxy for shard in old_states if shard.is_owned))
        for shard, state in old_states.items():
            shard.copy_state(state, accumulators.state_of(optimizer, shard.proxy))

        # A rule may go by a parameter's shape or identity, which its proxy lacks.
        parameter_of = {shard.proxy: parameter for parameter, shard in self.param_shards.items()}
        parameter_of |= {parameter: parameter for parameter in self.unsharded}
        _compat.redirect_rules(optimizer, parameter_of)

    def _guard_methods(self, optimizer: optim.Optimizer) -> None:
        """Makes it refuse to step by itself, and clear the model's gradients, not the proxies'."""
        for name in ("step", "minimize"):
            method = getattr(optimizer, name)
            setattr(optimizer, name, partial(self._guarded_step, optimizer, method))
        for name in ("clear_grad", "clear_gradients"):
            setattr(optimizer, name, partial(self._clear_gradients_of, optimizer))

    def _guarded_step(
        self, optimizer: optim.Optimizer, method: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        self._check_is_stepping(optimizer)
        return method(*args, **kwargs)

    def _clear_gradients_of(self, optimizer: optim.Optimizer, set_to_zero: bool = True) -> None:
        # A subclass may end its step with this, and means the proxies' gradients.
        if self._is_stepping:
            return
        for group in getattr(optimizer, GIVEN_GROUPS):
            for parameter in group:
                if not parameter.stop_gradient:
                    parameter.clear_gradient(set_to_zero)
        self.sharded_grads.apply_assignments()

    def _refuse_scaler(self) -> NoReturn:
        raise unknown_scaler_error()


def _move_into(parameter: Tensor, flat_view: Tensor) -> None:
    views.pack(parameter)
    arrays.assign(flat_view, parameter)
    _compat.use_memory(parameter, of=flat_view)


def _norm_clips_of(optimizer: optim.Optimizer, device: str) -> list[clipping.NormClip | None]:
    """Returns each group's `grad_clip` if that needs the whole mesh, and otherwise None."""
    default = _compat.default_clip(optimizer)
    clips = [group.get("grad_clip", default) for group in _compat.groups_of(optimizer)]
    norm_clips = [clip if clipping.needs_whole_mesh(clip) else None for clip in clips]
    if any(norm_clips) and not probe.applies_grad_clip(optimizer, device):
        return [None] * len(clips)
    return norm_clips


def _as_optimizer_list(argument: Any) -> list[optim.Optimizer]:
    optimizers = list(argument) if isinstance(argument, list | tuple) else [argument]
    for optimizer in optimizers:
        if accumulators.innermost(optimizer) not in (None, optimizer):
            raise TrainingError(
                f"ShardedOptimizer does the work of {type(optimizer).__name__}. Give it the plain "
                "optimizer."
            )
        if isinstance(optimizer, optim.LBFGS):
            raise TrainingError("LBFGS cannot work on shards. Use another optimizer.")
    if not optimizers or not all(isinstance(value, optim.Optimizer) for value in optimizers):
        raise TrainingError(
            "ShardedOptimizer takes the model, and then an optimizer or a list of them, such as "
            "paddle.optimizer.AdamW(parameters=model.parameters())."
        )
    return optimizers


def _needs_whole(optimizer: optim.Optimizer, elementwise: bool | None) -> bool:
    if elementwise is not None:
        return not elementwise
    return not probe.can_take_slices(optimizer)
