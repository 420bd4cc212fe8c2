"""`elastic.ShardedOptimizer`, for torch."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn, optim

from elastic.errors import TrainingError
from elastic.frameworks import dispatch
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad.data_parallel import grad_sync_of
from elastic.frameworks.torch.grad.sync import TorchGradSync
from elastic.frameworks.torch.optim.param_shards import (
    GatheredParamShard,
    OutsideParamShard,
    TorchParamShard,
)
from elastic.frameworks.torch.optim.probe import ELEMENTWISE, update_dependence
from elastic.frameworks.torch.state import modules
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.export import cut_models
from elastic.runtime.grad.buckets import Bucket
from elastic.runtime.job import init
from elastic.runtime.optim.probe import check_may_step_some
from elastic.runtime.optim.sharded import check_settings, unknown_scaler

_THIRD_STAGE = "for 3, give elastic.parallelize shard_parameters=True"


class ShardedOptimizer(dispatch.ShardedOptimizer, _compat.SkipsOwnSteps, optim.Optimizer):
    """The optimizers' groups are also its own. Only while they step do they hold the shares."""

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
        self.optimizers = _listed(optimizers)
        check_settings(stage, max_grad_norm, _THIRD_STAGE)
        found = TorchGradSync.find(model) if isinstance(model, nn.Module) else None
        grad_sync = grad_sync_of(model, found.mesh if found else init().mesh)
        groups = [group for it in self.optimizers for group in it.param_groups]
        # Where each parameter lies in its bucket's buffer.
        self._homes: dict[Tensor, Tensor] = {}
        given = [
            (group["params"], _needs_whole(it, elementwise))
            for it in self.optimizers
            for group in it.param_groups
        ]
        _check_optimizers(self.optimizers, grad_sync, elementwise)
        _check_memory_is_own(model, grad_sync)
        named = modules.named_parameters(model)
        sparse = _sparse_parameters(self.optimizers, grad_sync)
        self._share_out(grad_sync, named, given, stage, max_grad_norm, sparse)
        entries = self._entries
        reducer = self.sharded_grads.reducer
        self.param_shards: dict[Tensor, TorchParamShard] = {}
        for index, (parameter, entry) in enumerate(entries.items()):
            kind = (
                GatheredParamShard if entry.is_whole and entry.spec.is_sharded else TorchParamShard
            )
            bucket = reducer.bucket_of[index]
            self.param_shards[parameter] = kind(
                parameter, entry.spec, bucket, index, grad_sync.mesh
            )
        self.unsharded_params = [
            OutsideParamShard(parameter, grad_sync.mesh) for parameter in self.unsharded
        ]

        first, *others = (it.defaults for it in self.optimizers)
        shared = {key: value for key, value in first.items() if all(key in it for it in others)}
        self._is_made = False
        self._holds_shares = False
        optim.Optimizer.__init__(self, [{"params": []}], shared)
        self._is_made = True
        self.param_groups = groups
        self._hand_over()
        self.state = defaultdict(_refuse_state)
        for optimizer in self.optimizers:
            optimizer.register_step_pre_hook(self._check_is_stepping)
            optimizer.register_state_dict_pre_hook(self._check_holds_shares)
            optimizer.register_load_state_dict_pre_hook(self._check_holds_shares)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Every rank calls it. It uses the gradients up, and skips if any of them is not finite."""
        # A scaler that has checked no gradient leaves an empty sum here.
        if isinstance(vars(self).get("found_inf"), int):
            del self.found_inf, self.grad_scale
            raise unknown_scaler()
        loss = None
        if closure:
            with torch.enable_grad():
                loss = closure()
        self._check_unchanged()
        with torch.no_grad():
            self._step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in itertools.chain(*self.original_params):
            if set_to_none:
                parameter.grad = None
            elif parameter.grad is not None:
                parameter.grad.zero_()
        self.sharded_grads.apply_assignments()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if self._is_made:
            raise TrainingError("add the group to your optimizer before you wrap it.")

    def state_dict(self) -> dict[str, Any]:
        """This rank's share, which only the same rank of the same mesh can load."""
        with self.using_proxies():
            states = [optimizer.state_dict() for optimizer in self.optimizers]
        return {
            "place": self._place,
            "optimizers": states,
            "master_weights": [shard.master for shard in self.param_shards.values()],
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._check_place(state_dict)
        with self.using_proxies():
            for optimizer, state in zip(self.optimizers, state_dict["optimizers"], strict=True):
                optimizer.load_state_dict(state)
            self.param_groups = [group for inner in self.optimizers for group in inner.param_groups]
        for shard, master in zip(
            self.param_shards.values(), state_dict["master_weights"], strict=True
        ):
            shard.take_master(master if master is None else master.to(shard.proxy, copy=True))

    @contextlib.contextmanager
    def using_proxies(self) -> Iterator[None]:
        """Inside it, the groups list what stands for this rank's shares, by which state is kept."""
        for group, proxies in zip(self.param_groups, self._proxies, strict=True):
            group["params"] = proxies
        self._holds_shares = True
        self._set_missing_state(dict)
        try:
            yield
        finally:
            self._holds_shares = False
            self._set_missing_state(_refuse_state)
            for group, given in zip(self.param_groups, self.original_params, strict=True):
                group["params"] = list(given)

    def _can_step_outside_model(self, parameter: Tensor) -> bool:
        is_plain = type(parameter) in (Tensor, nn.Parameter) and not parameter.is_meta
        return is_plain and cut_models.owner_of(parameter) is None

    def _clip(self, norm: float, used: set[int]) -> None:
        if self.max_grad_norm is not None and (factor := self.max_grad_norm / (norm + 1e-6)) < 1:
            self._scale_gradients(factor)

    def _step_optimizers(self) -> None:
        with self.using_proxies():
            for optimizer in self.optimizers:
                optimizer.step()

    def _flatten(self, bucket: Bucket) -> list[Tensor]:
        parameters = self.sharded_grads.parameters
        first = local_of(parameters[next(iter(bucket.plan.starts))])
        buffer = first.new_zeros(bucket.plan.bounds[-1])
        for index, start in bucket.plan.starts.items():
            local = local_of(parameters[index])
            home = buffer[start : start + local.numel()].view(local.shape)
            self._homes[parameters[index]] = home
            local.data = home.copy_(local.data)
        return bucket.parts(buffer)

    def _hand_over(self) -> None:
        """Some optimizers have state from the start, and each rank keeps its share of that."""
        self._proxies: list[list[nn.Parameter]] = []
        unsharded = set(self.unsharded)
        for optimizer in self.optimizers:
            earlier = optimizer.state
            optimizer.state = defaultdict(_refuse_state)
            for group in optimizer.param_groups:
                param_shards = [self.param_shards.get(parameter) for parameter in group["params"]]
                owned = [shard for shard in param_shards if shard and shard.is_owned]
                outside = [parameter for parameter in group["params"] if parameter in unsharded]
                self._proxies.append([shard.proxy for shard in owned] + outside)
                for parameter in filter(earlier.get, outside):
                    optimizer.state[parameter] = earlier[parameter]
                group.pop("param_names", None)
                for shard in owned:
                    if state := earlier.get(shard.parameter):
                        optimizer.state[shard.proxy] = shard.share_of_state(state)

    def _set_missing_state(self, make: Callable[[], Any]) -> None:
        for optimizer in self.optimizers:
            optimizer.state.default_factory = make

    def _check_holds_shares(self, optimizer: object, *_: object) -> None:
        if not self._holds_shares:
            raise TrainingError(
                f"{type(optimizer).__name__} has only this rank's share of its state. Save and "
                "load the ShardedOptimizer around it, with elastic.checkpoint."
            )

    def _check_unchanged(self) -> None:
        super()._check_unchanged()
        groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
        if [len(group["params"]) for group in groups] != list(map(len, self.original_params)):
            raise TrainingError(
                "the optimizer's parameters have changed since the ShardedOptimizer was made. Give "
                "it all that will ever train before you wrap it, and freeze afterwards."
            )
        for parameter, entry in self._entries.items():
            if parameter.dtype != entry.dtype:
                raise self._has_moved(parameter)
        for parameter, home in self._homes.items():
            local = local_of(parameter)
            if local.data_ptr() == home.data_ptr() and local.stride() == home.stride():
                continue
            if (local.shape, local.device) != (home.shape, home.device):
                raise self._has_moved(parameter)
            # As after `p.data = p.data.clamp(...)`.
            local.data = home.copy_(local.data.clone())


def _refuse_state() -> NoReturn:
    raise TrainingError(
        "under ShardedOptimizer a parameter's state is spread over the ranks, so only step() can "
        "use it. An optimizer that also works outside step(), as a schedule-free one does in "
        "eval(), must be used without ShardedOptimizer."
    )


def _sparse_parameters(optimizers: list[optim.Optimizer], grad_sync: TorchGradSync) -> list[Tensor]:
    """SparseAdam's, which every rank steps whole."""
    lazy = [optimizer for optimizer in optimizers if isinstance(optimizer, optim.SparseAdam)]
    groups = [group for optimizer in lazy for group in optimizer.param_groups]
    parameters = [parameter for group in groups for parameter in group["params"]]
    is_sharded = any(local_of(parameter) is not parameter for parameter in parameters)
    if lazy and (is_sharded or grad_sync.model_norms.lacks_parameters):
        raise TrainingError(
            f"on {grad_sync.mesh}, ShardedOptimizer cannot take SparseAdam, whose tables every "
            "rank must have whole. Leave it out of ShardedOptimizer, and step it yourself."
        )
    return parameters


def _check_memory_is_own(model: nn.Module, grad_sync: TorchGradSync) -> None:
    """Flat buffers and master weights would part two parameters that are on the same memory."""
    names: dict[int, str] = {}
    for name, parameter in model.named_parameters():
        local = local_of(parameter)
        is_moved = grad_sync.mesh.sharding > 1 or local.element_size() < 4
        if is_moved and local.numel() and names.setdefault(local.data_ptr(), name) != name:
            raise TrainingError(
                f"{names[local.data_ptr()]} and {name} are two parameters on the same memory, "
                "which they cannot keep under ShardedOptimizer. Tie them by making them one, as in "
                "head.weight = embedding.weight."
            )


def _check_optimizers(
    optimizers: list[optim.Optimizer], grad_sync: TorchGradSync, elementwise: bool | None
) -> None:
    """Refuses one that needs all the parameters, where no rank would step them all."""
    mesh = grad_sync.mesh
    is_sharded = any(spec.is_sharded for spec in grad_sync.specs.values())
    if mesh.sharding == 1 and not (is_sharded or grad_sync.model_norms.lacks_parameters):
        return
    for optimizer in optimizers:
        check_may_step_some(optimizer, update_dependence(optimizer), mesh, elementwise=elementwise)


def _listed(given: Any) -> list[optim.Optimizer]:
    optimizers = list(given) if isinstance(given, list | tuple) else [given]
    if not optimizers or not all(isinstance(it, optim.Optimizer) for it in optimizers):
        raise TrainingError(
            "ShardedOptimizer takes the model, and then an optimizer or a list of them, such as "
            "torch.optim.AdamW(model.parameters())."
        )
    for optimizer in optimizers:
        if isinstance(optimizer, optim.LBFGS):
            kind = type(optimizer).__name__
            raise TrainingError(
                f"{kind} cannot work on shares. Leave it out of ShardedOptimizer, and step it "
                "yourself."
            )
    return optimizers


def _needs_whole(optimizer: optim.Optimizer, elementwise: bool | None) -> bool:
    # Not a subclass, which may look at a whole tensor.
    return not (type(optimizer) in ELEMENTWISE if elementwise is None else elementwise)
