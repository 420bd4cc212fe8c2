"""A script's hooks from `register_post_accumulate_grad_hook`.

In one process such a hook finds the sum of the micro-batches so far in `grad`. Here each one's
gradient is taken away to be reduced, so a change that the hook makes must come to the same on the
terms as on the sum. A mask does, and a clamp or a factor does not.
"""

import types
from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat, data_attribute
from elastic.frameworks.torch.parallel.check import TorchFramework
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.parallel.framework import Hook, package_of
from elastic.runtime.parallel.gradient_hooks import is_additive


def watch(parameters: Iterable[Tensor]) -> None:
    """Wraps the hooks that are new, and puts them ahead of ours, which empty `grad`."""
    for parameter in parameters:
        table = _compat.post_accumulate_hooks(parameter) or {}
        new = [key for key, hook in table.items() if not _is_known(hook)]
        for key in new:
            table[key] = _CheckedHook(table[key])
        # Autograd goes by the order of insertion, whatever `move_to_end` says.
        for key in list(table) if new else ():
            if not isinstance(table[key], _CheckedHook):
                table[key] = table.pop(key)


def changes_gradient(hook: Hook, parameter: Tensor) -> bool:
    """Calls the hook. Returns whether it has written to `grad`, even if no value is different."""
    gradient = parameter.grad
    if gradient is None:
        hook(parameter)
        return False
    is_plain = type(gradient) is Tensor
    if is_plain:
        # A plain tensor's `data` cannot be watched.
        gradient.__class__ = nn.Parameter
    data_attribute.count_changes(gradient)
    before = _state_of(gradient)
    try:
        hook(parameter)
        return parameter.grad is not gradient or _state_of(gradient) != before
    finally:
        data_attribute.stop_counting(gradient)
        if is_plain:
            gradient.__class__ = Tensor


def run_on_values(hook: Hook, sparse: Tensor, values: Tensor) -> Tensor:
    """Returns what a hook makes of a coalesced gradient that has those values, in the same rows."""
    given = _with_values(sparse, values)
    changed = hook(given)
    return _values_of(given if changed is None else changed)


class _CheckedHook:
    def __init__(self, hook: Hook) -> None:
        self._hook = hook
        self._is_checked = False

    def __call__(self, parameter: Tensor) -> None:
        if self._is_checked:
            self._hook(parameter)
            return
        version = _compat.version_of(parameter)
        if not changes_gradient(self._hook, parameter):
            return
        self._is_checked = True
        # One that steps an optimizer must not get noise. The review compares the replicas.
        if parameter.grad is not None and _compat.version_of(parameter) == version:
            self._check(parameter, parameter.grad)

    def _check(self, parameter: Tensor, gradient: Tensor) -> None:
        form = gradient.coalesce() if gradient.is_sparse else gradient
        like = _values_of(form)
        run = partial(run_on_values, partial(self._run_on, parameter), form)
        framework = TorchFramework(like.device)
        is_right = is_additive(framework, self._hook, run=run, like=like, sees_sum=True)
        parameter.grad = gradient
        if not is_right:
            raise TrainingError(
                "a hook from register_post_accumulate_grad_hook clamps, scales or otherwise "
                f"changes the gradient of a parameter of shape {list(parameter.shape)}. It gets "
                "each micro-batch's by itself, and in one process their sum so far, so the result "
                "would differ. Use register_hook, or change the gradient before the optimizer's "
                "step, as clip_grad_value_ does."
            )

    def _run_on(self, parameter: Tensor, gradient: Tensor) -> Tensor | None:
        parameter.grad = gradient
        self._hook(parameter)
        return parameter.grad


def _is_known(hook: Hook) -> bool:
    """A `partial` of ours is a hook of the script's that `parallelize` has moved."""
    is_ours = isinstance(hook, types.FunctionType) and package_of(hook) == "elastic"
    return is_ours or isinstance(hook, _CheckedHook)


def _state_of(gradient: Tensor) -> tuple[int, int, int]:
    local = local_of(gradient)
    address = 0 if local.is_sparse else local.data_ptr()
    return _compat.version_of(gradient), _compat.version_of(local), address


def _values_of(gradient: Tensor) -> Tensor:
    local = local_of(gradient).detach()
    return local.coalesce().values() if local.is_sparse else local


def _with_values(gradient: Tensor, values: Tensor) -> Tensor:
    if gradient.is_sparse:
        return torch.sparse_coo_tensor(
            gradient.indices(), values, gradient.shape, is_coalesced=True, check_invariants=False
        )
    copy = torch.empty_like(gradient)
    local_of(copy).detach().copy_(values)
    return copy
