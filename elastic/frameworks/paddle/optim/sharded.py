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
from elastic.frameworks.paddle.grad import slots
from elastic.frameworks.paddle.grad.data_parallel import grad_sync_of
from elastic.frameworks.paddle.grad.sync import PaddleGradSync
from elastic.frameworks.paddle.optim import accumulators, clipping, probe, step_hooks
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
)
from elastic.frameworks.paddle.state import layers, schedulers
from elastic.runtime.export import cut_models
from elastic.runtime.grad.buckets import Bucket
from elastic.runtime.job import init
from elastic.runtime.optim.probe import check_may_step_some
from elastic.runtime.optim.sharded import check_settings, unknown_scaler


class ShardedOptimizer(dispatch.ShardedOptimizer, _compat.LikeAnOptimizer):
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
        self.optimizers = _listed(optimizers)
        check_settings(stage, max_grad_norm, "there is no stage 3 for Paddle")
        found = PaddleGradSync.find(model)
        grad_sync = grad_sync_of(model, found.mesh if found else init(framework="paddle").mesh)
        groups = [(it, group) for it in self.optimizers for group in _compat.groups_of(it)]
        # Those that a share is not enough for, by group.
        self._clips = [clip for inner in self.optimizers for clip in _clips_of(inner, grad_sync)]
        given = [(group["params"], _needs_whole(it, elementwise)) for it, group in groups]
        _check_optimizers(self.optimizers, grad_sync, elementwise)
        # By group.
        self._owners = [optimizer for optimizer, _ in groups]
        # Where each parameter lies in its bucket's buffer.
        self._homes: dict[Tensor, Tensor] = {}
        self._share_out(grad_sync, layers.named_parameters(model), given, stage, max_grad_norm)
        self.param_shards: dict[Tensor, PaddleParamShard] = {}
        for index, (parameter, entry) in enumerate(self._entries.items()):
            kind = (
                GatheredParamShard if entry.is_whole and entry.spec.is_sharded else PaddleParamShard
            )
            bucket = self.sharded_grads.reducer.bucket_of[index]
            self.param_shards[parameter] = kind(
                parameter, entry.spec, bucket, index, grad_sync.mesh
            )
        for optimizer in self.optimizers:
            self._hand_over(optimizer)

    def step(self) -> None:
        """Every rank calls it. It uses the gradients up, and skips if any of them is not finite."""
        self._check_unchanged()
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            self._step()

    def minimize(self, loss: Tensor) -> tuple[list[Any], list[Any]]:
        """As in dygraph, it follows `backward`. There are no operators or gradients to return."""
        self.step()
        return [], []

    def clear_grad(self, set_to_zero: bool = True) -> None:
        """As in Paddle, zeros keep an idle parameter stepping. Here they take no memory."""
        for optimizer in self.optimizers:
            self._clear_gradients_of(optimizer, set_to_zero)

    clear_gradients = clear_grad

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.clear_grad(not set_to_none)

    def get_lr(self) -> float:
        """That of the first optimizer."""
        return float(self.optimizers[0].get_lr())

    def set_lr(self, value: float) -> None:
        for optimizer in self.optimizers:
            optimizer.set_lr(value)

    def set_lr_scheduler(self, scheduler: optim.lr.LRScheduler) -> None:
        for optimizer in self.optimizers:
            optimizer.set_lr_scheduler(scheduler)

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, which only the same rank of the same mesh can load."""
        state = {
            self.names[shard.parameter][0]: held
            for optimizer, shard in self._owned()
            if (held := accumulators.state_of(optimizer, shard.proxy) | shard.kept_apart(False))
        }
        for index, (optimizer, parameter) in enumerate(self._owned_outside()):
            state[f"outside {index}"] = accumulators.state_of(optimizer, parameter)
        rates = [schedulers.rate_of(optimizer) for optimizer in self.optimizers]
        return {"place": self._place, "state": state, "rates": rates}

    def set_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_place(state_dict)
        saved = {
            shard: state_dict["state"].get(self.names[shard.parameter][0], {})
            for _, shard in self._owned()
        }
        for optimizer, rate in zip(self.optimizers, state_dict["rates"], strict=True):
            accumulators.create(optimizer, (shard.proxy for shard in saved if saved[shard]))
            schedulers.set_rate(optimizer, rate)
        for optimizer, shard in self._owned():
            if not (state := saved[shard]):
                _compat.forget_parameter(optimizer, shard.proxy)
            held = accumulators.state_of(optimizer, shard.proxy) | shard.kept_apart(True)
            for key in held.keys() & state.keys():
                if held[key].size:
                    held[key].set_value(state[key])
            shard.loaded(MASTER_WEIGHT in state)
        for index, (optimizer, parameter) in enumerate(self._owned_outside()):
            _compat.forget_parameter(optimizer, parameter)
            if state := state_dict["state"].get(f"outside {index}"):
                accumulators.create(optimizer, [parameter])
                for key, target in accumulators.state_of(optimizer, parameter).items():
                    target.set_value(state[key])

    load_state_dict = set_state_dict

    def _owned(self) -> list[tuple[Any, PaddleParamShard]]:
        param_shards = {shard.proxy: shard for shard in self.param_shards.values()}
        return [
            (optimizer, param_shards[proxy])
            for optimizer in self.optimizers
            for group in _compat.groups_of(optimizer)
            for proxy in group["params"]
            if proxy in param_shards
        ]

    def _owned_outside(self) -> list[tuple[Any, Tensor]]:
        return [
            (optimizer, parameter)
            for optimizer, given in zip(self._owners, self.original_params, strict=True)
            for parameter in given
            if parameter not in self.names
        ]

    def _can_step_outside_model(self, parameter: Tensor) -> bool:
        is_plain = _compat.has_memory(parameter) and not parameter.is_dist()
        return is_plain and not is_proxy(parameter) and cut_models.owner_of(parameter) is None

    def _clear_gradients_of(self, optimizer: Any, set_to_zero: bool = True) -> None:
        # A subclass may end its step with this, and means the holders' gradients.
        if self._is_stepping:
            return
        for given in getattr(optimizer, GIVEN_GROUPS):
            for parameter in given:
                if not parameter.stop_gradient:
                    parameter.clear_gradient(set_to_zero)
        self.sharded_grads.apply_assignments()

    def _described_for_checkpoint(self, names: ParameterNames) -> list[OptimizerDescription]:
        outside = names.of((parameter, None) for parameter in self.unsharded)

        def entry(parameter: Tensor) -> Member:
            if parameter in outside:
                return Member(outside[parameter], WholeParam(parameter), parameter.stop_gradient)
            shard = self.param_shards.get(parameter)
            seat = shard if shard and shard.is_owned else None
            return Member(self.names[parameter], seat, is_frozen=shard is None)

        groups = ([entry(parameter) for parameter in given] for given in self.original_params)
        return [
            OptimizerDescription(it, [next(groups) for _ in _compat.groups_of(it)])
            for it in self.optimizers
        ]

    def _clip(self, norm: float, used: set[int]) -> None:
        if self.max_grad_norm is not None and norm > self.max_grad_norm:
            self._scale_gradients(self.max_grad_norm / norm)
        for how, given in zip(self._clips, self.original_params, strict=True):
            if how:
                clipping.clip_shards(self.grad_sync, how, given, groups=len(self.original_params))

    def _step_optimizers(self) -> None:
        for optimizer in self.optimizers:
            if _compat.can_step(optimizer):
                optimizer.step()

    def _flatten(self, bucket: Bucket) -> list[Tensor]:
        dtype: Any = bucket.kind.dtype
        buffer = paddle.zeros([bucket.plan.bounds[-1]], dtype)
        for index, start in bucket.plan.starts.items():
            if size := (parameter := self.sharded_grads.parameters[index]).size:
                home = views.shaped(views.part(buffer, start, start + size), parameter.shape)
                self._homes[parameter] = home
                _move(parameter, home)
        return bucket.parts(buffer)

    def _hand_over(self, optimizer: Any) -> None:
        """Its groups get the holders. Of any state that it has, each rank keeps its share."""
        accumulators.apply_pending_state(optimizer)
        earlier = {}
        groups = _compat.groups_of(optimizer)
        setattr(optimizer, GIVEN_GROUPS, [list(group["params"]) for group in groups])
        for group in groups:
            param_shards = [
                self.param_shards[it] for it in group["params"] if it in self.param_shards
            ]
            for shard in param_shards:
                if state := accumulators.state_of(optimizer, shard.parameter):
                    earlier[shard] = state
            outside = [parameter for parameter in group["params"] if parameter not in self.names]
            for parameter in filter(self.names.__contains__, group["params"]):
                _compat.forget_parameter(optimizer, parameter)
            group["params"] = [shard.proxy for shard in param_shards if shard.is_owned] + outside
            if clipping.needs_whole_mesh(group.get("grad_clip")):
                group["grad_clip"] = None
        if clipping.needs_whole_mesh(_compat.default_clip(optimizer)):
            _compat.set_default_clip(optimizer, None)
        _compat.set_groups(optimizer, groups)
        accumulators.create(optimizer, (shard.proxy for shard in earlier if shard.is_owned))
        for shard, state in earlier.items():
            shard.take_state(state, accumulators.state_of(optimizer, shard.proxy))
        # A rule may go by a parameter's shape or identity, which its holder lacks.
        parameter_of = {shard.proxy: parameter for parameter, shard in self.param_shards.items()}
        parameter_of |= {parameter: parameter for parameter in self.unsharded}
        _compat.redirect_rules(optimizer, parameter_of)
        for name in ("step", "minimize"):
            setattr(optimizer, name, partial(self._guarded, optimizer, getattr(optimizer, name)))
        for name in ("clear_grad", "clear_gradients"):
            setattr(optimizer, name, partial(self._clear_gradients_of, optimizer))

    def _guarded(self, optimizer: Any, call: Callable[..., Any], *given: Any, **named: Any) -> Any:
        self._check_is_stepping(optimizer)
        return call(*given, **named)

    def _check_unchanged(self) -> None:
        super()._check_unchanged()
        for optimizer, given in zip(self._owners, self.original_params, strict=True):
            for slot in filter(None, map(slots.find, given)):
                if not slot.parameter.stop_gradient:
                    step_hooks.check_takes_dense(optimizer, slot, cause="ShardedOptimizer")
        for parameter, entry in self._entries.items():
            if parameter.dtype != entry.dtype:
                raise self._has_moved(parameter)
            views.pack(parameter)
        for parameter, home in self._homes.items():
            # Some of Paddle's ways to set a value give the parameter other memory.
            if parameter.data_ptr() != home.data_ptr():
                is_elsewhere = devices.device_of(parameter) != devices.device_of(home)
                if parameter.shape != home.shape or is_elsewhere:
                    raise self._has_moved(parameter)
                _move(parameter, home)

    def _refuse_scaler(self) -> NoReturn:
        raise unknown_scaler()


def _move(parameter: Tensor, home: Tensor) -> None:
    views.pack(parameter)
    arrays.assign(home, parameter)
    _compat.use_memory(parameter, of=home)


def _clips_of(optimizer: Any, grad_sync: PaddleGradSync) -> list[Any]:
    """For each group, its `grad_clip` if that needs the whole mesh, or None."""
    default = _compat.default_clip(optimizer)
    given = [group.get("grad_clip", default) for group in _compat.groups_of(optimizer)]
    clips = [clip if clipping.needs_whole_mesh(clip) else None for clip in given]
    if any(clips) and not probe.applies_grad_clip(optimizer, grad_sync.mesh.backend.device):
        return [None] * len(clips)
    return clips


def _check_optimizers(
    optimizers: list[Any], grad_sync: PaddleGradSync, elementwise: bool | None
) -> None:
    """Refuses one that needs all the parameters, where no rank would step them all."""
    mesh = grad_sync.mesh
    is_sharded = any(spec.is_sharded for spec in grad_sync.specs.values())
    if mesh.sharding == 1 and not (is_sharded or grad_sync.model_norms.lacks_parameters):
        return
    for optimizer in optimizers:
        dependence = probe.update_dependence(optimizer, mesh.backend.device)
        check_may_step_some(optimizer, dependence, mesh, elementwise=elementwise)


def _listed(given: Any) -> list[Any]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    for optimizer in optimizers:
        if accumulators.innermost(optimizer) not in (None, optimizer):
            raise TrainingError(
                f"ShardedOptimizer does the work of {type(optimizer).__name__}. Give it the plain "
                "optimizer."
            )
        if isinstance(optimizer, optim.LBFGS):
            raise TrainingError("LBFGS cannot work on shares. Use another optimizer.")
    if not optimizers or not all(isinstance(it, optim.Optimizer) for it in optimizers):
        raise TrainingError(
            "ShardedOptimizer takes the model, and then an optimizer or a list of them, such as "
            "paddle.optimizer.AdamW(parameters=model.parameters())."
        )
    return optimizers


def _needs_whole(optimizer: optim.Optimizer, elementwise: bool | None) -> bool:
    return not (probe.can_take_slices(optimizer) if elementwise is None else elementwise)
