"""`elastic.ShardedOptimizer`, for torch."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn, optim

from elastic.checkpoint.state import deferred
from elastic.errors import TrainingError
from elastic.frameworks import dispatch
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad.data_parallel import grad_sync_of
from elastic.frameworks.torch.grad.sync import TorchGradSync
from elastic.frameworks.torch.optim.param_shards import GatheredParamShard, TorchParamShard
from elastic.frameworks.torch.optim.probe import ELEMENTWISE, update_dependence
from elastic.frameworks.torch.state import modules
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.export import sharded_models
from elastic.runtime.grad.buckets import Bucket
from elastic.runtime.job import init
from elastic.runtime.optim.sharded import (
    ParamGroup,
    check_optimizers,
    check_settings,
    unknown_scaler_error,
)

_STAGE_3_ADVICE = "for 3, give elastic.parallelize shard_parameters=True"
# As in `clip_grad_norm_`.
_CLIP_EPSILON = 1e-6


class ShardedOptimizer(dispatch.ShardedOptimizer, _compat.SkipsOwnSteps, optim.Optimizer):
    """Runs torch optimizers on this rank's shards of the parameters.

    Their groups are also its own, so a scheduler may be given either. The groups list the model's
    parameters, except inside `using_proxies`.
    """

    framework = "torch"

    def __init__(
        self,
        model: nn.Module,
        optimizers: optim.Optimizer | Sequence[optim.Optimizer],
        *,
        stage: int = 2,
        max_grad_norm: float | None = None,
        elementwise: bool | None = None,
    ) -> None:
        self.optimizers = _as_optimizer_list(optimizers)
        check_settings(stage, max_grad_norm, _STAGE_3_ADVICE)
        existing = TorchGradSync.find(model) if isinstance(model, nn.Module) else None
        grad_sync = grad_sync_of(model, existing.mesh if existing else init().mesh)
        check_optimizers(
            self.optimizers, grad_sync, probe=update_dependence, elementwise=elementwise
        )
        _check_no_shared_memory(model, grad_sync)

        groups = [
            ParamGroup(group["params"], _needs_whole(optimizer, elementwise))
            for optimizer in self.optimizers
            for group in optimizer.param_groups
        ]
        self._init_sharding(
            grad_sync,
            named_parameters=modules.named_parameters(model),
            groups=groups,
            stage=stage,
            max_grad_norm=max_grad_norm,
            sparse=_sparse_parameters(self.optimizers, grad_sync),
        )
        self.param_shards: dict[Tensor, TorchParamShard] = self._make_shards(
            TorchParamShard, GatheredParamShard
        )

        self._is_initialized = False
        self._uses_proxies = False
        # It calls `add_param_group`, and refuses an empty list.
        optim.Optimizer.__init__(self, [{"params": []}], _common_defaults(self.optimizers))
        self._is_initialized = True
        self.param_groups = self._inner_groups()
        self.state = defaultdict(_refuse_state)
        # By group, what its optimizer steps.
        self._proxies: list[list[Tensor]] = []
        for optimizer in self.optimizers:
            self._take_over(optimizer)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the weights, unless a gradient is not finite, and uses the gradients up.

        Every rank calls it.
        """
        # A scaler that has checked no gradient leaves an empty sum here.
        if isinstance(vars(self).get("found_inf"), int):
            del self.found_inf, self.grad_scale
            raise unknown_scaler_error()
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        self._check_unchanged()
        with torch.no_grad():
            self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients, or sets them to zero."""
        for parameter in itertools.chain(*self.original_params):
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()
        self.sharded_grads.apply_assignments()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Refuses, since the buckets have been planned."""
        if self._is_initialized:
            raise TrainingError("add the group to your optimizer before you wrap it.")

    def state_dict(self) -> dict[str, Any]:
        """Returns this rank's shards, which only the same rank of the same mesh can load."""
        with self.using_proxies():
            states = [optimizer.state_dict() for optimizer in self.optimizers]
        return {
            "place": self._place,
            "optimizers": states,
            "master_weights": [shard.master for shard in self.param_shards.values()],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads what `state_dict` returned on this rank, or on one of its replicas."""
        self._check_place(state_dict)
        with self.using_proxies():
            for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
                optimizer.load_state_dict(state)
            # Loading has replaced them.
            self.param_groups = self._inner_groups()
        masters = state_dict["master_weights"]
        for shard, master in zip(self.param_shards.values(), masters, strict=True):
            shard.set_master(None if master is None else master.to(shard.proxy, copy=True))

    @contextlib.contextmanager
    def using_proxies(self) -> Iterator[None]:
        """Makes the groups list the proxies, by which the optimizers keep their state."""
        for group, proxies in zip(self.param_groups, self._proxies, strict=True):
            group["params"] = proxies
        self._uses_proxies = True
        self._set_state_factory(dict)
        try:
            yield
        finally:
            self._uses_proxies = False
            self._set_state_factory(_refuse_state)
            for group, parameters in zip(self.param_groups, self.original_params, strict=True):
                group["params"] = list(parameters)

    # For `ShardedOptimizerBase`

    def _flatten_weights(self, bucket: Bucket) -> Tensor:
        parameters = self.sharded_grads.parameters
        first = local_of(parameters[next(iter(bucket.plan.starts))])
        buffer = first.new_zeros(bucket.plan.bounds[-1])
        for index, start in bucket.plan.starts.items():
            local = local_of(parameters[index])
            flat_view = buffer[start : start + local.numel()].view(local.shape)
            self._flat_views[parameters[index]] = flat_view
            local.data = flat_view.copy_(local.data)
        return buffer

    def _clip(self, norm: float) -> None:
        if self.max_grad_norm is None:
            return
        factor = self.max_grad_norm / (norm + _CLIP_EPSILON)
        if factor < 1:
            self._scale_gradients(factor)

    def _step_optimizers(self) -> None:
        with self.using_proxies():
            for optimizer in self.optimizers:
                optimizer.step()

    def _can_step_outside_model(self, parameter: Tensor) -> bool:
        is_plain = type(parameter) in (Tensor, nn.Parameter) and not parameter.is_meta
        return is_plain and sharded_models.owner_of(parameter) is None

    def _check_unchanged(self) -> None:
        super()._check_unchanged()
        sizes = [len(group["params"]) for group in self._inner_groups()]
        if sizes != [len(parameters) for parameters in self.original_params]:
            raise TrainingError(
                "the optimizer's parameters have changed since the ShardedOptimizer was made. Give "
                "it all that will ever train before you wrap it, and freeze afterwards."
            )
        for parameter, flat_view in self._flat_views.items():
            local = local_of(parameter)
            if local.data_ptr() == flat_view.data_ptr() and local.stride() == flat_view.stride():
                continue
            if local.shape != flat_view.shape or local.device != flat_view.device:
                raise self._moved_error(parameter)
            # It has only got other memory, as by `p.data = p.data.clamp(...)`.
            local.data = flat_view.copy_(local.data.clone())

    # The wrapped optimizers

    def _inner_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _take_over(self, optimizer: optim.Optimizer) -> None:
        """Lists the optimizer's proxies, and guards it against being used by itself.

        Some optimizers have state from the start, and each rank keeps its shard of that.
        """
        old_state = optimizer.state
        optimizer.state = defaultdict(_refuse_state)
        all_unsharded = set(self.unsharded)
        for group in optimizer.param_groups:
            shards = [self.param_shards.get(parameter) for parameter in group["params"]]
            owned = [shard for shard in shards if shard and shard.is_owned]
            unsharded = [parameter for parameter in group["params"] if parameter in all_unsharded]
            self._proxies.append([*(shard.proxy for shard in owned), *unsharded])
            group.pop("param_names", None)
            for parameter in unsharded:
                if old_state.get(parameter):
                    optimizer.state[parameter] = old_state[parameter]
            for shard in owned:
                if old_state.get(shard.parameter):
                    optimizer.state[shard.proxy] = shard.shard_of_state(old_state[shard.parameter])
        optimizer.register_step_pre_hook(self._check_is_stepping)
        optimizer.register_state_dict_pre_hook(self._check_uses_proxies)
        optimizer.register_load_state_dict_pre_hook(self._check_uses_proxies)

    def _set_state_factory(self, factory: Callable[[], object]) -> None:
        """Sets what the optimizers do when they look up a parameter that has no state."""
        for optimizer in self.optimizers:
            optimizer.state.default_factory = factory

    def _check_uses_proxies(self, optimizer: object, *_: object) -> None:
        if not self._uses_proxies:
            raise TrainingError(
                f"{type(optimizer).__name__} has only this rank's shard of its state. Save and "
                "load the ShardedOptimizer around it, with elastic.checkpoint."
            )


def _refuse_state() -> NoReturn:
    raise TrainingError(
        "under ShardedOptimizer a parameter's state is sharded over the ranks, so only step() "
        "can use it. An optimizer that also works outside step(), as a schedule-free one does in "
        "eval(), must be used without ShardedOptimizer."
    )


def _as_optimizer_list(argument: Any) -> list[optim.Optimizer]:
    optimizers = list(argument) if isinstance(argument, list | tuple) else [argument]
    if not optimizers or not all(isinstance(value, optim.Optimizer) for value in optimizers):
        raise TrainingError(
            "ShardedOptimizer takes the model, and then an optimizer or a list of them, such as "
            "torch.optim.AdamW(model.parameters())."
        )
    for optimizer in optimizers:
        if isinstance(optimizer, optim.LBFGS):
            raise TrainingError(
                f"{type(optimizer).__name__} cannot work on shards. Leave it out of "
                "ShardedOptimizer, and step it yourself."
            )
    return optimizers


def _common_defaults(optimizers: list[optim.Optimizer]) -> dict[str, Any]:
    """Returns the first optimizer's defaults for the settings that all of them have."""
    return {
        key: value
        for key, value in optimizers[0].defaults.items()
        if all(key in optimizer.defaults for optimizer in optimizers)
    }


def _needs_whole(optimizer: optim.Optimizer, elementwise: bool | None) -> bool:
    if elementwise is not None:
        return not elementwise
    # Not `isinstance`, since a subclass may look at a whole tensor.
    return type(optimizer) not in ELEMENTWISE


def _sparse_parameters(optimizers: list[optim.Optimizer], grad_sync: TorchGradSync) -> list[Tensor]:
    """Returns SparseAdam's parameters, which every rank steps whole."""
    sparse = [optimizer for optimizer in optimizers if isinstance(optimizer, optim.SparseAdam)]
    groups = [group for optimizer in sparse for group in optimizer.param_groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    has_sharded = any(local_of(parameter) is not parameter for parameter in parameters)
    if sparse and (has_sharded or grad_sync.model_norms.lacks_parameters):
        raise TrainingError(
            f"on {grad_sync.mesh}, ShardedOptimizer cannot take SparseAdam, whose tables every "
            "rank must have whole. Leave it out of ShardedOptimizer, and step it yourself."
        )
    return parameters


@deferred.needs_no_values
def _check_no_shared_memory(model: nn.Module, grad_sync: TorchGradSync) -> None:
    """Raises for two parameters on one memory, which flat buffers or master weights would part."""
    name_at: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        local = local_of(parameter)
        gets_master = local.element_size() < torch.float32.itemsize
        if not local.numel() or not (grad_sync.mesh.sharding > 1 or gets_master):
            continue
        first_name = name_at.setdefault(local.data_ptr(), name)
        if first_name != name:
            raise TrainingError(
                f"{first_name} and {name} are two parameters on the same memory, "
                "which they cannot keep under ShardedOptimizer. Tie them by making them one, as in "
                "head.weight = embedding.weight."
            )
