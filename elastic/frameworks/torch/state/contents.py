"""Inspects torch's parameters, gradients and optimizers for `job.steps`.

The module implements `runtime.recovery.state.contents.Framework`, which documents each function.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn, optim
from torch.utils.weak import TensorWeakRef

from elastic.checkpoint.errors import CheckpointError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad import autograd as gradients
from elastic.frameworks.torch.grad.placeholder import Placeholder
from elastic.frameworks.torch.optim import step_hooks
from elastic.frameworks.torch.state import modules, settings
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.recovery.state.contents import GradientStatus, ParamGroup
from elastic.runtime.recovery.state.settings import Option

autograd = gradients
tunables_in = settings.tunables_in
functions_of = settings.functions_of

# By the parameter's id: the gradient that it was last stepped with, and that one's version then.
_stepped: dict[int, tuple[Callable[[], Tensor | None], int]] = {}


def parameters_in(value: object) -> Iterator[tuple[str | None, Any]]:
    if isinstance(value, nn.Module):
        named = list(modules.named_parameters(value))
        if any(local_of(parameter) is not parameter for _, parameter in named):
            _check_fsdp_has_reduced(value)
        yield from named
    elif isinstance(value, nn.Parameter) or _is_learned(value):
        yield None, value


def groups_of(value: object) -> list[ParamGroup]:
    return value.param_groups if isinstance(value, optim.Optimizer) else []


def group_settings(group: ParamGroup) -> dict[str, Any]:
    return {"param_names": group["param_names"]} if "param_names" in group else {}


def add_group(optimizer: Any, parameters: list[Tensor], settings: ParamGroup) -> None:
    names = settings.get("param_names")
    members = list(zip(names, parameters, strict=True)) if names else parameters
    optimizer.add_param_group({"params": members})


def options_of(value: object) -> list[Option]:
    return []


def attachments_of(value: object) -> list[object]:
    return []


def set_trains(parameter: Tensor, trains: bool) -> None:
    parameter.requires_grad_(trains)


def watch_steps() -> None:
    step_hooks.after_step(_note_step)


def gradient_status(parameter: Tensor) -> GradientStatus:
    gradient = parameter.grad
    if gradient is None or isinstance(gradient, Placeholder):
        return GradientStatus.NONE
    with _compat.without_subclass_functions():
        local = local_of(gradient)
        reference, version = _stepped.get(id(parameter), (lambda: None, 0))
        is_spent = reference() is gradient and version == _compat.version_of(local)
        if gradient.is_sparse:
            is_empty = is_spent or not gradient.coalesce().values().numel()
            return GradientStatus.NONE if is_empty else GradientStatus.PENDING
        return GradientStatus.SPENT if is_spent else GradientStatus.PENDING


def have_zero_gradients(parameters: list[Tensor]) -> list[bool]:
    flags: dict[torch.device, dict[int, Tensor]] = {}
    with _compat.without_subclass_functions():
        for index, parameter in enumerate(parameters):
            assert parameter.grad is not None
            local = local_of(parameter.grad)
            if not local.is_sparse:
                flags.setdefault(local.device, {})[index] = local.any()
        is_used: dict[int, bool] = {}
        for own in flags.values():
            is_used.update(zip(own, torch.stack(list(own.values())).tolist(), strict=True))
    return [not is_used.get(index, True) for index in range(len(parameters))]


def own_gradient(parameter: Tensor) -> Tensor:
    with _compat.without_subclass_functions():
        return gradients.local_gradient(parameter)


def sparse_rows(parameter: Tensor) -> list[int] | None:
    assert parameter.grad is not None
    with _compat.without_subclass_functions():
        return gradients.sparse_rows(parameter.grad)


def zeros(parameter: Tensor) -> Tensor:
    local = local_of(parameter)
    return torch.zeros(local.numel(), dtype=local.dtype, device=local.device)


def shaped(flat: Tensor, shape: Sequence[int]) -> Tensor:
    return flat.view(tuple(shape))


def _is_learned(value: object) -> bool:
    return isinstance(value, Tensor) and value.requires_grad and value.is_leaf


@_compat.never_compiled
def _note_step(optimizer: optim.Optimizer, *_: Any) -> None:
    with _compat.without_subclass_functions():
        for group in optimizer.param_groups:
            for parameter in group["params"]:
                gradient = parameter.grad
                if gradient is not None and not isinstance(gradient, Placeholder):
                    version = _compat.version_of(local_of(gradient))
                    _stepped[id(parameter)] = TensorWeakRef(gradient), version


def _check_fsdp_has_reduced(model: nn.Module) -> None:
    for module in filter(_compat.is_fully_sharded, model.modules()):
        if any(map(_compat.has_unreduced_gradients, _compat.fsdp_groups(module))):
            raise CheckpointError(
                "a step has ended with gradients that FSDP2 has not reduced, and a restart would "
                "lose them. Call set_requires_gradient_sync(True) before each step's last backward."
            )
