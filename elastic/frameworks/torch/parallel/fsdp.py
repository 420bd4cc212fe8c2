"""Shards a module's parameters with FSDP2, and corrects what FSDP2 alone would get wrong."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from elastic.collectives.group import Group
from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.runtime.job_mesh import reduce_numbers

_PHASES = ("runs {}", "starts backward in {}", "ends backward in {}", "has left {}")
_FORWARD, _BACKWARD, _REDUCE, _END = range(len(_PHASES))


def shard(unit: nn.Module, device_mesh: DeviceMesh, *, ignored: set[Any], is_root: bool) -> None:
    """Applies `fully_shard` to a module, except to the `ignored` parameters."""
    from torch.distributed.fsdp import fully_shard

    if not is_root:
        unit.register_forward_hook(_without_view)
    slots = [
        (_compat.own_parameters(owner), key, parameter)
        for owner in unit.modules()
        for key, parameter in _compat.own_parameters(owner).items()
    ]
    fully_shard(unit, mesh=device_mesh, ignored_params=ignored)
    shards = [(table, key, table[key]) for table, key, before in slots if table[key] is not before]
    unit.register_forward_pre_hook(partial(_share_hooks_and_attributes, shards))
    for group in _compat.fsdp_groups(unit):
        _compat.before_fsdp_phases(group, backward=_refuse_second_order)


def share_hooks(model: nn.Module) -> None:
    """Makes gradient hooks work on a model that the script has given to FSDP2 itself."""
    units = list(filter(_compat.is_fully_sharded, model.modules()))
    seen: set[nn.Module] = set()
    # The innermost first, since a parameter belongs to the nearest unit around it.
    for unit in reversed(units):
        tables = [_compat.own_parameters(owner) for owner in unit.modules() if owner not in seen]
        seen.update(unit.modules())
        shards = [
            (table, key, parameter)
            for table in tables
            for key, parameter in table.items()
            if parameter is not None
        ]
        unit.register_forward_pre_hook(partial(_share_hooks_and_attributes, shards))


def _refuse_second_order() -> None:
    if torch.is_grad_enabled():
        raise TrainingError(
            "create_graph=True cannot go through sharded parameters, since FSDP2 frees the weights "
            "that the second backward pass needs. Leave shard_parameters out: ShardedOptimizer "
            "still shards the gradients and the optimizer's state."
        )


def _without_view(_: nn.Module, arguments: Any, output: Any) -> Any:
    """Copies a view: FSDP2 loses its hook on one that is changed in place, as by a ReLU."""
    return output.clone() if isinstance(output, Tensor) and _compat.is_view(output) else output


@_compat.never_compiled
def _share_hooks_and_attributes(shards: list[tuple[Any, str, Any]], *_: object) -> None:
    """Gives each gathered parameter the hooks and attributes of its shard.

    The script knows the shard, but it is the whole parameter that runs and gets gradients.
    """
    for table, key, sharded in shards:
        whole = table.get(key)
        if whole is None or whole is sharded:
            continue
        hooks = _compat.gradient_hooks(sharded)
        if hooks is not None and _compat.gradient_hooks(whole) is not hooks:
            _compat.set_gradient_hooks(whole, hooks)
        vars(whole).update((name, value) for name, value in vars(sharded).items() if name[0] != "_")


class LockstepCheck:
    """Refuses data ranks that run different layers, before FSDP2 would mix their weights up.

    FSDP2 pairs the ranks' collectives by their order, whatever weights they are of. So before each,
    the ranks compare where they are. A parameter that only some of them have used gets a zero
    gradient on the others.
    """

    def __init__(self, model: nn.Module, units: Sequence[nn.Module], *, host_group: Group) -> None:
        names = {module: name for name, module in model.named_modules()}
        self._names = [names[unit] or "the model" for unit in units]
        self._host_group = host_group
        self._latest: int | None = None
        groups = [
            (number, group)
            for number, unit in enumerate(units)
            for group in _compat.fsdp_groups(unit)
        ]
        self._max_flags = max(
            (len(_compat.fsdp_unsharded(group)) for _, group in groups), default=0
        )
        for number, group in groups:
            _compat.before_fsdp_phases(
                group,
                forward=partial(self._compare, number, _FORWARD),
                backward=partial(self._before_backward, number),
                reduce=partial(self._before_reducing, number, group),
            )
        at_end: Callable[..., None] = _compat.never_compiled(partial(self._at_end, len(units) - 1))
        model.register_forward_hook(at_end)

    def _at_end(self, root: int, *_: object) -> None:
        self._compare(root, _END)

    def _before_backward(self, unit: int) -> None:
        # FSDP2 calls it for each output that gets a gradient, and gathers only the first time.
        if self._latest != unit * len(_PHASES) + _BACKWARD:
            self._compare(unit, _BACKWARD)

    def _before_reducing(self, unit: int, group: object) -> None:
        parameters = _compat.fsdp_unsharded(group)
        used_here = [whole is not None and whole.grad is not None for whole in parameters]
        used = self._compare(unit, _REDUCE, used_here)
        for whole, is_used in zip(parameters, used, strict=False):
            if is_used and whole is not None and whole.grad is None:
                whole.grad = torch.zeros_like(whole)

    @_compat.never_compiled
    def _compare(self, unit: int, phase: int, flags: Sequence[bool] = ()) -> list[int]:
        """Checks that all ranks are at this point. Returns which flags are set on any rank."""
        position = unit * len(_PHASES) + phase
        self._latest = position
        padding = [0] * (self._max_flags - len(flags))
        # The maximum of the negated positions gives their minimum in the same all-reduce.
        own = [position, -position, *flags, *padding]
        last, negated_first, *found = map(int, reduce_numbers(self._host_group, own, "max"))
        if last != -negated_first:
            raise TrainingError(
                f"one data rank {self._describe(-negated_first)} while another "
                f"{self._describe(last)}. With shard_parameters, every micro-batch must go through "
                "the same layers, forward and backward. Give elastic.parallelize a plan in which "
                "only such modules have the role layer, or leave shard_parameters out."
            )
        return found

    def _describe(self, position: int) -> str:
        unit, phase = divmod(position, len(_PHASES))
        return _PHASES[phase].format(self._names[unit])
