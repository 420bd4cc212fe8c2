"""Marks, gathers and loads the state dicts of torch's sharded models."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from elastic.checkpoint.loading import fill_tensor
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import Share
from elastic.dtypes import Array
from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat, arrays
from elastic.frameworks.torch.parallel.transformers4 import ExpertList
from elastic.frameworks.torch.state import modules, tensors
from elastic.frameworks.torch.state.save_pretrained import guard_save_pretrained
from elastic.runtime.backend import LocalState, WholeState, check_framework
from elastic.runtime.export import guard, marks, sharded_models
from elastic.runtime.export.shard_sizes import Weight
from elastic.runtime.export.sharded_models import ShardedModel, TensorSlots
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.stages import RemoteModuleStub


class TorchStateDicts:
    """Implements `StateDicts` and `GuardSupport`."""

    savers: tuple[str, ...] = (
        "torch:save",
        *("safetensors.torch:save", "safetensors.torch:save_file", "safetensors.torch:save_model"),
    )
    suffix = ".pt"
    module_type: type = nn.Module
    from_numpy = staticmethod(arrays.from_numpy)

    def local_state(self, model: object, mesh: JobMesh) -> LocalState:
        if not isinstance(model, nn.Module):
            raise TrainingError(
                f"job.full_state_dict takes a torch.nn.Module, not a {type(model).__name__}."
            )
        check_framework("torch", mesh.backend)
        keys = modules.KeyCleaner(model)
        state_dict = model.state_dict(keep_vars=True)
        values = {keys.clean(key): value for key, value in state_dict.items()}
        found = {key: value for key, value in values.items() if isinstance(value, Tensor)}
        named = dict(_named_modules(model))
        # A wrapper comes before its module, whose entry thus replaces the wrapper's.
        metadata = {
            keys.clean(f"{name}.").rstrip(".") if name else "": entry
            for name, entry in _compat.metadata_of(state_dict).items()
        }
        return LocalState(
            keys=list(values),
            tensors=found,
            modules=list(named),
            objects={key: value for key, value in values.items() if key not in found},
            numbers=sharded_models.numbers_of(found),
            metadata={
                name: entry for name, entry in metadata.items() if not _is_stub(named.get(name))
            },
        )

    def broadcast(self, data: Array, root: int, mesh: JobMesh) -> None:
        on_host = torch.from_numpy(data)
        on_device = on_host.to(mesh.backend.device)
        mesh.group().broadcast(on_device, root)
        on_host.copy_(on_device)

    def as_state_dict(self, whole: WholeState) -> dict[str, Any]:
        _compat.set_metadata(whole.values, whole.metadata)
        return whole.values

    def save(self, state_dict: dict[str, Any], path: str) -> None:
        with open(path, "wb") as file:
            torch.save(state_dict, file)

    def guard_if_sharded(self, value: object, mesh: JobMesh) -> None:
        """Guards an FSDP2 model whose script calls `backward`, so never puts it on the mesh."""
        if not isinstance(value, nn.Module) or self.sharded_model_of(value):
            return
        if not any(map(_compat.is_fully_sharded, value.modules())):
            return
        parameters = dict.fromkeys(parameter for _, parameter in modules.named_parameters(value))
        specs = {}
        for number, parameter in enumerate(parameters):
            if tensors.local_of(parameter) is parameter or parameter.is_meta:
                continue
            layout = tensors.local_tensor(parameter, is_buffer=False).layout
            # Saving the whole needs every rank, so all must see the model as sharded.
            if layout and len(layout.grid.ranks) == mesh.sizes.world_size:
                specs[parameter] = ParamSpec(number, tuple(parameter.shape), layout, scale=None)
        if sharded_models.has_sharded_weights(mesh, specs.values()) and mesh.pp == 1:
            guard_saving(value, mesh, specs, absent=())

    def sharded_model_of(self, value: object) -> ShardedModel | None:
        if not isinstance(value, nn.Module):
            return None
        hooks = map(_hook_of, value.modules())
        return next((hook.shard.model for hook in hooks if hook), None)


def guard_saving(
    model: nn.Module, mesh: JobMesh, specs: dict[Tensor, ParamSpec], *, absent: Sequence[Weight]
) -> None:
    """Makes it an error to save only this rank's shard of the model, or of its optimizer."""
    if mesh.sharding == 1 and not sharded_models.has_sharded_weights(mesh, specs.values()):
        return
    named = dict(_named_modules(model))
    sharded_model = ShardedModel(
        mesh,
        specs,
        framework=TorchStateDicts(),
        slots=_slots_of(model, named),
        modules=list(named),
        trains=lambda tensor: tensor.requires_grad,
        absent=absent,
    )
    guard.protect(model, sharded_model)
    if not sharded_model.has_sharded_weights:
        return
    _mark_optimizer_states()
    module: Any
    for module in model.modules():
        lacks_keys = mesh.pp > 1 and any(map(_is_stub, module.modules()))
        lacks_keys |= isinstance(module, ExpertList) and _has_own_experts(module, specs)
        own = (specs.get(parameter) for parameter in module.parameters(recurse=False))
        is_sharded = lacks_keys or any(spec and spec.is_sharded for spec in own)
        if is_sharded and not _hook_of(module):
            shard = guard.shard_info(sharded_model, "model")
            module.register_state_dict_post_hook(_MarkKeys(shard, lacks_keys))
            module.register_load_state_dict_pre_hook(_KeepOwnShard(mesh.rank))
    guard_save_pretrained(model, sharded_model)


def share_of(value: object) -> Share | None:
    """Tells a checkpoint whether a module, an optimizer or a state dict is one rank's shard."""
    model = TorchStateDicts().sharded_model_of(value)
    found = marks.find_shard(value) if isinstance(value, dict) else None
    if found:
        model, _ = found
    elif isinstance(value, torch.optim.Optimizer):
        model = _model_of_partial_optimizer(value)
    return guard.share_of(model) if model else None


def number_of(parameter: Tensor) -> int | None:
    """Returns the parameter's index in the whole model, if its model is sharded."""
    model = sharded_models.owner_of(parameter)
    return model.specs[parameter].number if model else None


class _MarkKeys(modules.MeshHook):
    """A hook after `state_dict` that marks the keys of this rank's shard of the module."""

    def __init__(self, shard: marks.ShardInfo, lacks_keys: bool) -> None:
        self.shard = shard
        self._lacks_keys = lacks_keys

    def __call__(self, _: nn.Module, state_dict: dict[str, Any], prefix: str, __: object) -> None:
        own_keys = []
        for key in reversed(state_dict):
            if not key.startswith(prefix):
                break
            own_keys.append(key)
        shapes = {key: self._partial_shapes(state_dict[key]) for key in reversed(own_keys)}
        marks.mark_last_keys(state_dict, self.shard, shapes)

    def _partial_shapes(self, value: object) -> tuple[tuple[int, ...], ...]:
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            return ()
        local = tuple(tensors.local_of(value).shape)
        return marks.partial_shapes(local, tuple(value.shape), self._lacks_keys)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling this key is what refuses to pickle the module.
        return str, (marks.MarkedKey("", self.shard),)


class _KeepOwnShard(modules.MeshHook):
    """A hook before `load_state_dict` that reduces a whole state dict to this rank's shard."""

    def __init__(self, rank: int) -> None:
        self._rank = rank

    def __call__(self, module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
        parameters = _compat.own_parameters(module)
        for key in [key for key in state_dict if key.startswith(prefix)]:
            name = key.removeprefix(prefix).partition(".")[0]
            if name in parameters:
                state_dict[key] = self._own_shard(state_dict[key], parameters[name])
            elif _is_elsewhere(module, name):
                del state_dict[key]

    def _own_shard(self, value: object, parameter: Tensor | None) -> object:
        if parameter is None or tensors.local_of(parameter) is parameter:
            return value
        if not isinstance(value, Tensor) or tensors.local_of(value) is not value:
            return value
        if value.shape != parameter.shape:
            return value
        whole = tensors.local_tensor(value.detach().to("cpu", parameter.dtype), is_buffer=False)
        shard = torch.empty_like(parameter, requires_grad=False)
        source = LazyTensor.of_array(whole.memory.read())
        fill_tensor(tensors.local_tensor(shard, is_buffer=False), source, self._rank)
        return shard


def _hook_of(module: nn.Module) -> _MarkKeys | None:
    hooks = _compat.state_dict_hooks(module)
    return next((hook for hook in hooks if isinstance(hook, _MarkKeys)), None)


def _is_stub(module: nn.Module | None) -> bool:
    """Returns whether it takes the place of a module of another pipeline stage."""
    return isinstance(module, RemoteModuleStub)


def _has_own_experts(experts: nn.Module, specs: dict[Tensor, ParamSpec]) -> bool:
    return any(weight in specs and specs[weight].is_one_expert for weight in experts.parameters())


def _is_elsewhere(module: nn.Module, name: str) -> bool:
    """Returns whether only other ranks have the child, tensor or extra state of that name."""
    if isinstance(module, ExpertList):
        return name.isdecimal() and name not in _compat.own_children(module)
    return _is_stub(module)


def _named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Lists the modules under the names that they have with no wrappers."""
    while inner := modules.wrapped(module):
        module = module.get_submodule(inner)
    yield name, module
    for step, child in _compat.own_children(module).items():
        if child is not None:
            yield from _named_modules(child, f"{name}.{step}" if name else step)


def _slots_of(model: nn.Module, named: dict[str, nn.Module]) -> TensorSlots:
    # Not the modules' own tables, in which FSDP2 has other parameters while it runs.
    parameters = dict(modules.named_parameters(model))
    slots: TensorSlots = {}
    for name, module in named.items():
        prefix = f"{name}." if name else ""
        for own_name in _compat.own_parameters(module):
            slots[prefix + own_name] = parameters, prefix + own_name
        buffers = _compat.own_buffers(module)
        for own_name in buffers:
            if own_name not in _compat.non_persistent_buffers(module):
                slots[prefix + own_name] = buffers, own_name
    return slots


def _model_of_partial_optimizer(optimizer: torch.optim.Optimizer) -> ShardedModel | None:
    # A ShardedOptimizer lists its parameters apart, and shards the state of whole ones too.
    given = getattr(optimizer, "original_params", None)
    groups = given or [group["params"] for group in optimizer.param_groups]
    for parameter in (parameter for group in groups for parameter in group):
        model = sharded_models.owner_of(parameter)
        if model and (model.is_partial(parameter) or (given and model.mesh.sharding > 1)):
            return model
    return None


@functools.cache
def _mark_optimizer_states() -> None:
    """Patches `Optimizer.state_dict`, since a plain optimizer is made without our knowing."""
    plain: Callable[[Any], dict[str, Any]] = torch.optim.Optimizer.state_dict

    @functools.wraps(plain)
    def state_dict(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        state = plain(optimizer)
        model = _model_of_partial_optimizer(optimizer)
        if model is None:
            return state
        shard = guard.shard_info(model, "optimizer")
        return {marks.MarkedKey(key, shard): value for key, value in state.items()}

    torch.optim.Optimizer.state_dict = state_dict  # type: ignore[method-assign,assignment]
