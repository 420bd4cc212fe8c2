"""Marks, gathers and loads the state dicts of Paddle's sharded models."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

import numpy as np
import paddle
from paddle import Tensor, nn
from paddle import optimizer as optim

from elastic.checkpoint.state import fused
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import Share
from elastic.dtypes import Array
from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat, arrays, devices
from elastic.frameworks.paddle.optim import accumulators
from elastic.frameworks.paddle.state import layers, layouts, tensors
from elastic.runtime.backend import LocalState, WholeState, check_framework
from elastic.runtime.export import guard, marks, sharded_models
from elastic.runtime.export.shard_sizes import Weight
from elastic.runtime.export.sharded_models import ShardedModel, TensorSlots
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.stages import RemoteModuleStub


class PaddleStateDicts:
    """Implements `StateDicts` and `GuardSupport`."""

    savers: tuple[str, ...] = ("paddle:save",)
    suffix = ".pdparams"
    module_type: type = nn.Layer
    from_numpy = staticmethod(arrays.from_numpy)

    def local_state(self, model: object, mesh: JobMesh) -> LocalState:
        if not isinstance(model, nn.Layer):
            raise TrainingError(
                f"job.full_state_dict takes a paddle.nn.Layer, not a {type(model).__name__}."
            )
        check_framework("paddle", mesh.backend)
        values = {str(key): value for key, value in layers.handle_of(model, set()).state.items()}
        found = {key: value for key, value in values.items() if isinstance(value, Tensor)}
        return LocalState(
            keys=list(values),
            tensors=found,
            modules=[name for name, _ in _named_layers(model)],
            objects={key: value for key, value in values.items() if key not in found},
            numbers=sharded_models.numbers_of(found),
        )

    def broadcast(self, data: Array, root: int, mesh: JobMesh) -> None:
        on_device = _compat.copy_to(arrays.from_numpy(data), devices.place_of(mesh.backend.device))
        mesh.group().broadcast(on_device, root)
        arrays.download(on_device, data)

    def as_state_dict(self, whole: WholeState) -> dict[str, Any]:
        return whole.values

    def save(self, state_dict: dict[str, Any], path: str) -> None:
        paddle.save(state_dict, path)

    def guard_if_sharded(self, value: object, mesh: JobMesh) -> None:
        """Guards a model that fleet has sharded, whose script never puts it on the mesh."""
        if not isinstance(value, nn.Layer) or self.sharded_model_of(value):
            return
        sharded = layouts.fleet_sharding_of(value, mesh.rank)
        if sharded:
            absent = None if sharded.has_stages else ()
            _guard(value, mesh, sharded.specs, absent=absent, holders=sharded.holders)

    def sharded_model_of(self, value: object) -> ShardedModel | None:
        if not isinstance(value, nn.Layer):
            return None
        hooks = map(_hook_of, value.sublayers(include_self=True))
        return next((hook.shard.model for hook in hooks if hook), None)


def guard_saving(
    model: nn.Layer, mesh: JobMesh, specs: dict[Tensor, ParamSpec], *, absent: Sequence[Weight]
) -> None:
    """Makes it an error to save only this rank's shard of the model, or of its optimizer."""
    if mesh.sharding == 1 and not sharded_models.has_sharded_weights(mesh, specs.values()):
        return
    sharded_model = _guard(model, mesh, specs, absent=absent, holders=None)
    for layer in model.sublayers(include_self=True):
        if hasattr(type(layer), "save_pretrained") and PaddleStateDicts().sharded_model_of(layer):
            plain = layer.save_pretrained
            layer.save_pretrained = functools.partial(guard.save_pretrained, sharded_model, plain)


def _guard(
    model: nn.Layer,
    mesh: JobMesh,
    specs: dict[Tensor, ParamSpec],
    *,
    absent: Sequence[Weight] | None,
    holders: Sequence[int] | None,
) -> ShardedModel:
    named = dict(_named_layers(model))
    sharded_model = ShardedModel(
        mesh,
        specs,
        framework=PaddleStateDicts(),
        slots=_slots_of(named),
        modules=list(named),
        trains=lambda tensor: not tensor.stop_gradient,
        absent=absent,
        holders=holders,
    )
    guard.protect(model, sharded_model)
    if not sharded_model.has_sharded_weights:
        return sharded_model
    _patch_paddles_classes()
    for layer in model.sublayers(include_self=True):
        lacks_keys = any(map(_is_stub, layer.sublayers(include_self=True)))
        lacks_keys |= _is_list_of_own_experts(layer, specs) or layouts.is_one_stage(layer)
        own = (specs.get(parameter) for parameter in layer.parameters(include_sublayers=False))
        is_sharded = any(spec and spec.is_sharded for spec in own)
        if (lacks_keys or is_sharded) and not _hook_of(layer):
            shard = guard.shard_info(sharded_model, "model")
            layer.register_state_dict_hook(_MarkKeys(layer, shard, lacks_keys))
    return sharded_model


def share_of(value: Any) -> Share | None:
    """Tells a checkpoint whether a layer, an optimizer or a state dict is one rank's shard."""
    model = PaddleStateDicts().sharded_model_of(value)
    found = marks.find_shard(value) if isinstance(value, dict) else None
    if found:
        model, _ = found
    elif hasattr(type(value), "_described_for_checkpoint"):
        model = _model_of_partial_optimizer(value.original_params, is_sharded=True)
    else:
        optimizer = accumulators.innermost(value)
        if optimizer is not None:
            model = _model_of_partial_optimizer(_groups_of(optimizer), is_sharded=False)
    return guard.share_of(model) if model else None


class _MarkKeys:
    """A hook after `state_dict` that marks the keys of this rank's shard of the layer."""

    def __init__(self, layer: nn.Layer, shard: marks.ShardInfo, lacks_keys: bool) -> None:
        self.shard = shard
        self.lacks_keys = lacks_keys
        self._layer = layer

    def __call__(self, state_dict: dict[str, Any]) -> None:
        # Paddle tells a hook no prefix, but the layer's entries are the last so far.
        own = list(nn.Layer.state_dict(self._layer, use_hook=False).values())
        own_keys = list(state_dict)[max(len(state_dict) - len(own), 0) :]
        shapes = {}
        for key, tensor in zip(own_keys, own, strict=False):
            local = tuple(tensor.shape)
            whole, _ = layouts.layout_of(tensor) or (local, None)
            shapes[key] = marks.partial_shapes(local, whole, self.lacks_keys)
        marks.mark_last_keys(state_dict, self.shard, shapes)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return type(self)(copy.deepcopy(self._layer, memo), self.shard, self.lacks_keys)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickling this key is what refuses to pickle the layer.
        return str, (marks.MarkedKey("", self.shard),)


def _hook_of(layer: nn.Layer) -> _MarkKeys | None:
    hooks = _compat.state_dict_hooks(layer)
    return next((hook for hook in hooks if isinstance(hook, _MarkKeys)), None)


def _is_stub(layer: nn.Layer) -> bool:
    """Returns whether it takes the place of a layer of another pipeline stage."""
    return isinstance(layer, RemoteModuleStub)


def _is_elsewhere(layer: nn.Layer) -> bool:
    """Returns whether it is a stub or a list of experts, whose other entries other ranks have."""
    hook = _hook_of(layer)
    contains_stub = any(map(_is_stub, layer.sublayers()))
    return hook is not None and hook.lacks_keys and not contains_stub


def _is_list_of_own_experts(layer: nn.Layer, specs: dict[Tensor, ParamSpec]) -> bool:
    weights = layer.parameters() if isinstance(layer, nn.LayerList) else []
    are_own = (weight in specs and specs[weight].is_one_expert for weight in weights)
    return bool(weights) and all(are_own)


def _named_layers(layer: nn.Layer, name: str = "") -> Iterator[tuple[str, nn.Layer]]:
    """Lists the layers under the names that they have with no wrappers."""
    layer = layers.unwrapped(layer)
    yield name, layer
    for step, child in _compat.own_sublayers(layer).items():
        if child is not None:
            yield from _named_layers(child, f"{name}.{step}" if name else step)


def _slots_of(named: dict[str, nn.Layer]) -> TensorSlots:
    slots: TensorSlots = {}
    for name, layer in named.items():
        prefix = f"{name}." if name else ""
        parameters = _compat.own_parameters(layer)
        for own_name in parameters:
            slots[prefix + own_name] = parameters, own_name
        buffers = _compat.own_buffers(layer)
        for own_name in buffers:
            if _compat.is_persistable(layer, own_name):
                slots[prefix + own_name] = buffers, own_name
    return slots


def _own_state_dict(model: nn.Layer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """Reduces a whole state dict to this rank's shard."""
    named = model.named_sublayers(include_self=True, remove_duplicate=False)
    sharded_model = PaddleStateDicts().sharded_model_of(model)
    if sharded_model is None:
        return state_dict
    rank = sharded_model.mesh.rank
    lacking = tuple(f"{name}." if name else "" for name, layer in named if _is_elsewhere(layer))
    own = nn.Layer.state_dict(model, use_hook=False)
    return {
        key: _own_shard(value, own[key], key=key, rank=rank) if key in own else value
        for key, value in state_dict.items()
        if key in own or not (isinstance(key, str) and key.startswith(lacking))
    }


def _own_shard(value: Any, parameter: Tensor, *, key: str, rank: int) -> Any:
    shape, layout = layouts.layout_of(parameter) or ((), None)
    if layout is None or tuple(getattr(value, "shape", ())) != shape:
        return value
    if fused.is_in_rank_order(layout):
        raise TrainingError(
            f"set_state_dict cannot shard {key}, since it may be a fused weight. "
            f"{fused.HOW_TO_DECLARE}"
        )
    ratio = layouts.parts_of(parameter)
    if len(ratio) > 1 and layouts.are_parts_inferred(parameter):
        raise TrainingError(f"set_state_dict cannot shard {key}. {fused.must_confirm(ratio)}")
    is_tensor = isinstance(value, Tensor)
    whole = LazyTensor.of_array(tensors.local_tensor(value).memory.read() if is_tensor else value)
    shard = layout.shard(shape, rank)
    assert shard is not None
    array = np.empty(shard.shape, whole.dtype.numpy)
    whole.read_shard(shard, array)
    return arrays.from_numpy(array) if is_tensor else array


def _groups_of(optimizer: Any) -> list[list[Tensor]]:
    return [group["params"] for group in _compat.groups_of(optimizer)]


def _model_of_partial_optimizer(
    groups: list[list[Tensor]], is_sharded: bool
) -> ShardedModel | None:
    for parameter in (parameter for group in groups for parameter in group):
        model = sharded_models.owner_of(parameter)
        if model and (model.is_partial(parameter) or (is_sharded and model.mesh.sharding > 1)):
            return model
    return None


@functools.cache
def _patch_paddles_classes() -> None:
    """Patches the classes, since a plain optimizer, or an outer layer, is made without us."""
    plain_state_dict: Callable[[Any], dict[str, Any]] = optim.Optimizer.state_dict
    plain_set_state_dict: Callable[..., Any] = nn.Layer.set_state_dict

    @functools.wraps(plain_state_dict)
    def state_dict(optimizer: optim.Optimizer) -> dict[str, Any]:
        state = plain_state_dict(optimizer)
        model = _model_of_partial_optimizer(_groups_of(optimizer), is_sharded=False)
        if model is None:
            return state
        shard = guard.shard_info(model, "optimizer")
        return {marks.MarkedKey(key, shard): value for key, value in state.items()}

    @functools.wraps(plain_set_state_dict)
    def set_state_dict(layer: nn.Layer, /, *arguments: Any, **keywords: Any) -> Any:
        # Paddle's own would skip each whole tensor with a warning, since its shape differs.
        if arguments:
            arguments = (_own_state_dict(layer, arguments[0]), *arguments[1:])
        elif "state_dict" in keywords:
            keywords["state_dict"] = _own_state_dict(layer, keywords["state_dict"])
        return plain_set_state_dict(layer, *arguments, **keywords)

    optim.Optimizer.state_dict = state_dict
    for name in ("set_state_dict", "set_dict", "load_dict"):
        setattr(nn.Layer, name, set_state_dict)
