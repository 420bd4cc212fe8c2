"""Moves a parameter's hooks and attributes to the shard that `parallelize` puts in its place.

The old parameter raises when it is used.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad import accumulation_hooks
from elastic.frameworks.torch.state.tensors import local_of
from elastic.frameworks.torch.training import nested
from elastic.runtime.parallel import gradient_hooks
from elastic.runtime.parallel.framework import Hook, package_of
from elastic.runtime.parallel.gradient_hooks import HookRegistry, RegisteredHook
from elastic.runtime.parallel.param_sharding import ParamSharding

_NAME = "_elastic_replaced_name"
# What is still true of a replaced parameter.
_METADATA = (
    *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "stride", "layout"),
    *("dtype", "element_size", "is_floating_point", "is_complex", "device", "is_meta", "is_leaf"),
)


def transfer(
    original: Tensor, parameter: Tensor, sharding: ParamSharding, *, registry: HookRegistry
) -> None:
    """Moves hooks and attributes from `original` to `parameter`, which may be the same object."""
    is_replaced = parameter is not original
    # FSDP2's whole parameter shares this table, so it must exist before any hook does.
    if is_replaced or gradient_hooks.needs_wrapping(sharding):
        hooks = _GradientHooks(sharding, registry)
        earlier = _compat.gradient_hooks(original) or {}
        for key, hook in earlier.items():
            hooks.add(key, hook, earlier)
        _compat.set_gradient_hooks(parameter, hooks)
    if not is_replaced:
        return
    # Attributes that the model has put on it, such as a flag for no weight decay.
    vars(parameter).update(vars(original))
    earlier = _compat.post_accumulate_hooks(original) or {}
    if earlier:
        moved = OrderedDict()
        for key, hook in earlier.items():
            on_whole = partial(_after_accumulation, sharding, hook)
            moved[key] = partial(_unless_removed, earlier, key, on_whole)
        _compat.set_post_accumulate_hooks(parameter, moved)
    # A frozen one still has the right values, as for a teacher that shares it.
    if original.requires_grad:
        vars(original)[_NAME] = sharding.name
        original.__class__ = ReplacedParameter


def mark_as_absent(original: Tensor, name: str) -> None:
    """Refuses gradients for a parameter that only other ranks train, where they would be lost."""
    if original.requires_grad:
        message = (
            f"the loss uses {name} through a reference from before elastic.parallelize, and that "
            "parameter is on other ranks now. Use the parameters that the model has on this rank."
        )
        original.register_hook(partial(_refuse_gradient, message))  # type: ignore[no-untyped-call]


def _refuse_gradient(message: str, _: Tensor) -> NoReturn:
    raise TrainingError(message)


class ReplacedParameter(nn.Parameter):
    """A parameter that is no longer the model's. It raises on any use but of its metadata."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        is_getter = function.__name__ == "__get__"
        name = function.__self__.__name__ if is_getter else function.__name__
        if name in _METADATA or (is_getter and name == "requires_grad"):
            plain: Any = nn.Parameter
            return plain.__torch_function__(function, types, arguments, keywords or {})
        given = nested.tensors_in((arguments, keywords))
        names = [vars(tensor)[_NAME] for tensor in given if isinstance(tensor, cls)]
        raise TrainingError(
            f"elastic.parallelize has replaced {names[0] if names else 'a parameter'}, and the "
            "script still uses the old tensor, which no longer trains. Make the optimizer, and "
            "any other list of parameters, after elastic.parallelize."
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<{vars(self)[_NAME]}, which elastic.parallelize has replaced>"


class _GradientHooks(OrderedDict[int, Hook]):
    """The table into which `Tensor.register_hook` puts a hook."""

    def __init__(self, sharding: ParamSharding, registry: HookRegistry) -> None:
        super().__init__()
        self._sharding = sharding
        self._registry = registry

    def __setitem__(self, key: int, hook: Hook) -> None:
        self.add(key, hook, self)

    def add(self, key: int, hook: Hook, table: Mapping[int, Hook]) -> None:
        """Adds a hook, wrapped if need be. `table` is where the hook's handle removes it from."""
        if gradient_hooks.needs_wrapping(self._sharding) and package_of(hook) != "elastic":
            hook = partial(_on_gradient, self._registry.announce(self._sharding, hook))
        if table is not self:
            hook = partial(_unless_removed, table, key, hook)
        super().__setitem__(key, hook)


def _unless_removed(table: Mapping[int, Hook], key: int, hook: Hook, given: Tensor) -> Any:
    return hook(given) if key in table else None


def _on_gradient(registered: RegisteredHook, gradient: Tensor | None) -> Any:
    """Runs the script's hook, on the gathered gradient where that is possible."""
    if gradient is None:
        return registered.hook(gradient)
    # A sparse gradient has other rows on each rank.
    if gradient.is_sparse:
        rows = gradient.detach().coalesce()
        on_values = partial(accumulation_hooks.run_on_values, registered.hook, rows)
        registered.check_on_sparse(on_values, rows.values())
        return registered.hook(gradient)
    hook = registered.call
    if not registered.gets_whole():
        return hook(gradient)
    sharding = registered.sharding
    if not isinstance(gradient, DTensor):
        return gradient_hooks.call_on_whole(sharding, hook, gradient)

    local = gradient.to_local()
    # FSDP2's shard gets a gradient of its own from a loss that uses the weight directly.
    fsdp = sharding.fsdp if "sharding" in (gradient.device_mesh.mesh_dim_names or ()) else None
    if fsdp:
        local = sharding.gather_fsdp(local)
    local = gradient_hooks.call_on_whole(sharding, partial(_beside_dtensors, hook), local)
    if fsdp:
        local = fsdp.local_shard(local, 0)
    return DTensor.from_local(
        local,
        gradient.device_mesh,
        gradient.placements,
        shape=gradient.shape,
        stride=gradient.stride(),
    )


def _beside_dtensors(hook: Callable[[Tensor], Tensor | None], whole: Tensor) -> Tensor | None:
    """Runs a hook that may combine the plain gradient with its parameter, a DTensor."""
    from torch.distributed.tensor.experimental import implicit_replication

    with implicit_replication():
        changed = hook(whole)
    if isinstance(changed, DTensor):
        return changed.full_tensor()
    return changed


def _after_accumulation(sharding: ParamSharding, hook: Hook, parameter: Tensor) -> None:
    """Runs a post-accumulate hook on a whole copy, and writes its changes back to the shard."""
    if not isinstance(parameter, DTensor):
        _call_with_parameter(sharding, hook, parameter)
        return

    def gathered(shard: Tensor) -> Tensor:
        whole: Tensor = sharding.whole(sharding.gather_fsdp(local_of(shard).detach()))
        return whole

    def put_back(shard: Tensor, whole: Tensor) -> None:
        own = sharding.local_shard(whole.detach())
        local_of(shard).detach().copy_(sharding.fsdp.local_shard(own, 0) if sharding.fsdp else own)

    assert parameter.grad is not None
    copy = nn.Parameter(gathered(parameter))
    copy.grad = gathered(parameter.grad)
    vars(copy).update((key, value) for key, value in vars(parameter).items() if key[0] != "_")
    before = copy.detach().clone()
    call = partial(_call_with_parameter, sharding, hook)
    gradient_before = copy.grad.clone()
    is_written = accumulation_hooks.changes_gradient(call, copy)
    if not torch.equal(copy, before):
        put_back(parameter, copy)
    if copy.grad is None:
        parameter.grad = None
    elif is_written or not torch.equal(copy.grad, gradient_before):
        put_back(parameter.grad, copy.grad)


def _call_with_parameter(sharding: ParamSharding, hook: Hook, parameter: Tensor) -> None:
    try:
        hook(parameter)
    except KeyError as error:
        raise TrainingError(
            f"a hook of {sharding.name} cannot find that parameter, which elastic.parallelize has "
            "replaced. Make its tables, and register it, after elastic.parallelize."
        ) from error
