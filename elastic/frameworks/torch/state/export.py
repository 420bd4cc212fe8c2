"""The state dicts of torch's models on a mesh: marking a part, loading the whole, gathering it."""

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
from elastic.runtime.backend import check_framework
from elastic.runtime.export import cut_models, guard, marks
from elastic.runtime.export.cut_models import CutModel, Tables
from elastic.runtime.export.gathering import LocalState, WholeState
from elastic.runtime.export.part_shapes import Weight
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh

_SAVERS = (
    "torch:save",
    *("safetensors.torch:save", "safetensors.torch:save_file", "safetensors.torch:save_model"),
)


class TorchStateDicts:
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
            numbers=cut_models.numbers_of(found),
            metadata={
                name: entry for name, entry in metadata.items() if not _is_stand_in(named.get(name))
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
        """For FSDP2 in a script that calls `backward` itself, and so never puts it on the mesh."""
        if not isinstance(value, nn.Module) or self.cut_model_of(value):
            return
        if not any(map(_compat.is_fully_sharded, value.modules())):
            return
        parameters = dict.fromkeys(parameter for _, parameter in modules.named_parameters(value))
        spreads = {}
        for number, parameter in enumerate(parameters):
            is_sharded = tensors.local_of(parameter) is not parameter and not parameter.is_meta
            layout = tensors.local_tensor(parameter, is_buffer=False).layout if is_sharded else None
            # Saving the whole needs every rank, so all must see the model as cut.
            if layout and len(layout.grid.ranks) == mesh.sizes.world_size:
                spreads[parameter] = ParamSpec(number, tuple(parameter.shape), layout, scale=None)
        if cut_models.has_cut_weights(mesh, spreads.values()) and mesh.pp == 1:
            guard_saving(value, mesh, spreads, absent=())

    def cut_model_of(self, value: object) -> CutModel | None:
        inside = value.modules() if isinstance(value, nn.Module) else ()
        hooks = (hook for module in inside for hook in _compat.state_dict_hooks(module))
        return next((hook.part.model for hook in hooks if isinstance(hook, _MarkKeys)), None)


def guard_saving(
    model: nn.Module, mesh: JobMesh, spreads: dict[Tensor, ParamSpec], *, absent: Sequence[Weight]
) -> None:
    """Makes it an error to save only this rank's part of the model, or of its optimizer."""
    if mesh.sharding == 1 and not cut_models.has_cut_weights(mesh, spreads.values()):
        return
    named = dict(_named_modules(model))
    cut_model = CutModel(
        mesh,
        spreads,
        tables=_tables_of(model, named),
        modules=list(named),
        trains=lambda tensor: tensor.requires_grad,
        absent=absent,
    )
    guard.protect(model, cut_model, _SAVERS)
    if not cut_model.has_cut_weights:
        return
    _mark_optimizer_states()
    module: Any
    for module in model.modules():
        lacks_keys = any(map(_is_stand_in, module.modules())) if mesh.pp > 1 else False
        lacks_keys |= isinstance(module, ExpertList) and _has_own_experts(module, spreads)
        own = (spreads.get(parameter) for parameter in module.parameters(recurse=False))
        is_cut = lacks_keys or any(spread and spread.is_sharded for spread in own)
        is_hooked = any(isinstance(hook, _MarkKeys) for hook in _compat.state_dict_hooks(module))
        if is_cut and not is_hooked:
            part = guard.part_of(cut_model, "model")
            module.register_state_dict_post_hook(_MarkKeys(part, lacks_keys))
            module.register_load_state_dict_pre_hook(_TakeOwnPart(mesh.rank))
    guard_save_pretrained(model, cut_model)


def share_of(value: object) -> Share | None:
    """For a checkpoint: whether a module, an optimizer or a state dict is one rank's part."""
    model = TorchStateDicts().cut_model_of(value)
    if isinstance(value, dict) and (found := marks.kind_of_dict(value)):
        model, _ = found
    elif isinstance(value, torch.optim.Optimizer):
        model = _model_of_partial_optimizer(value)
    return guard.share_of(model) if model else None


def number_of(parameter: Tensor) -> int | None:
    """Its place among the parameters of the uncut model, if its model is cut."""
    model = cut_models.owner_of(parameter)
    return model.spreads[parameter].number if model else None


class _MarkKeys(modules.MeshHook):
    """After `state_dict`: marks the keys whose values are only a part of the module's state."""

    def __init__(self, part: marks.Part, lacks_keys: bool) -> None:
        self.part = part
        self._lacks_keys = lacks_keys

    def __call__(self, _: nn.Module, state_dict: dict[str, Any], prefix: str, __: object) -> None:
        own_keys = []
        for key in reversed(state_dict):
            if not key.startswith(prefix):
                break
            own_keys.append(key)
        shapes = {key: self._partial_shapes(state_dict[key]) for key in reversed(own_keys)}
        marks.mark_last_keys(state_dict, self.part, shapes)

    def _partial_shapes(self, value: object) -> tuple[tuple[int, ...], ...]:
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            return ()
        local = tuple(tensors.local_of(value).shape)
        return marks.partial_shapes(local, tuple(value.shape), self._lacks_keys)

    def __deepcopy__(self, _: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling this key is what refuses to pickle the module.
        return str, (marks.MarkedKey("", self.part),)


class _TakeOwnPart(modules.MeshHook):
    """Before `load_state_dict`: cuts a whole state dict down to what this rank holds."""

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


def _is_stand_in(module: nn.Module | None) -> bool:
    """Whether it takes the place of a module of another pipeline stage."""
    return module is not None and "_stands_for" in vars(module)


def _has_own_experts(experts: nn.Module, spreads: dict[Tensor, ParamSpec]) -> bool:
    return any(
        weight in spreads and spreads[weight].is_one_expert for weight in experts.parameters()
    )


def _is_elsewhere(module: nn.Module, name: str) -> bool:
    """Whether only other ranks have the child, tensor or extra state of that name."""
    if isinstance(module, ExpertList):
        return name.isdecimal() and name not in _compat.own_children(module)
    return _is_stand_in(module)


def _named_modules(module: nn.Module, name: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Lists the modules under the names that they have with no wrappers."""
    while inner := modules.wrapped(module):
        module = module.get_submodule(inner)
    yield name, module
    for step, child in _compat.own_children(module).items():
        if child is not None:
            yield from _named_modules(child, f"{name}.{step}" if name else step)


def _tables_of(model: nn.Module, named: dict[str, nn.Module]) -> Tables:
    # Not the modules' own tables, in which FSDP2 has other parameters while it runs.
    parameters = dict(modules.named_parameters(model))
    tables: Tables = {}
    for name, module in named.items():
        prefix = f"{name}." if name else ""
        for own_name in _compat.own_parameters(module):
            tables[prefix + own_name] = parameters, prefix + own_name
        buffers = _compat.own_buffers(module)
        for own_name in buffers:
            if own_name not in _compat.non_persistent_buffers(module):
                tables[prefix + own_name] = buffers, own_name
    return tables


def _model_of_partial_optimizer(optimizer: torch.optim.Optimizer) -> CutModel | None:
    # A ShardedOptimizer lists its parameters apart, and shards the state of whole ones too.
    given = getattr(optimizer, "original_params", None)
    groups = given or [group["params"] for group in optimizer.param_groups]
    for parameter in (parameter for group in groups for parameter in group):
        model = cut_models.owner_of(parameter)
        if model and (model.is_partial(parameter) or (given and model.mesh.sharding > 1)):
            return model
    return None


@functools.cache
def _mark_optimizer_states() -> None:
    """In the class, since a plain optimizer is made without our knowing."""
    plain: Callable[[Any], dict[str, Any]] = torch.optim.Optimizer.state_dict

    @functools.wraps(plain)
    def state_dict(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        state = plain(optimizer)
        model = _model_of_partial_optimizer(optimizer)
        if model is None:
            return state
        part = guard.part_of(model, "optimizer")
        return {marks.MarkedKey(key, part): value for key, value in state.items()}

    torch.optim.Optimizer.state_dict = state_dict  # type: ignore[method-assign,assignment]
