"""Checks a script's hooks from `register_post_accumulate_grad_hook`.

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
from elastic.frameworks.torch.parallel.framework import TorchFramework
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.parallel.framework import Hook, package_of
from elastic.runtime.parallel.gradient_hooks import is_additive


def check_new_hooks(parameters: Iterable[Tensor]) -> None:
    """Wraps the script's new hooks in a check, and puts them ahead of ours, which empty `grad`."""
    for parameter in parameters:
        hooks = _compat.post_accumulate_hooks(parameter) or {}
        new = [key for key, hook in hooks.items() if not _is_known(hook)]
        if not new:
            continue
        for key in new:
            hooks[key] = _CheckedHook(hooks[key])
        # Autograd goes by the order of insertion, whatever `move_to_end` says.
        for key in list(hooks):
            if not isinstance(hooks[key], _CheckedHook):
                hooks[key] = hooks.pop(key)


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
    before = _write_marker(gradient)
    try:
        hook(parameter)
        return parameter.grad is not gradient or _write_marker(gradient) != before
    finally:
        data_attribute.stop_counting(gradient)
        if is_plain:
            gradient.__class__ = Tensor


def run_on_values(hook: Hook, template: Tensor, values: Tensor) -> Tensor:
    """Returns the values that a hook makes of a gradient like `template` that has those values.

    A sparse template must be coalesced.
    """
    gradient = _with_values(template, values)
    changed = hook(gradient)
    return _values_of(gradient if changed is None else changed)


class _CheckedHook:
    """Runs a script's hook. The first time that it changes a gradient, tries it on random ones."""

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
        has_stepped = _compat.version_of(parameter) != version
        if parameter.grad is not None and not has_stepped:
            self._check(parameter, parameter.grad)

    def _check(self, parameter: Tensor, gradient: Tensor) -> None:
        template = gradient.coalesce() if gradient.is_sparse else gradient
        like = _values_of(template)
        run = partial(run_on_values, partial(self._run_on, parameter), template)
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
    # Only functions count as ours: a `partial` is a hook of the script's that `parallelize` moved.
    is_ours = isinstance(hook, types.FunctionType) and package_of(hook) == "elastic"
    return is_ours or isinstance(hook, _CheckedHook)


def _write_marker(gradient: Tensor) -> tuple[int, int, int]:
    """Returns a value that any write to the gradient changes."""
    local = local_of(gradient)
    address = 0 if local.is_sparse else local.data_ptr()
    return _compat.version_of(gradient), _compat.version_of(local), address


def _values_of(gradient: Tensor) -> Tensor:
    local = local_of(gradient).detach()
    return local.coalesce().values() if local.is_sparse else local


def _with_values(template: Tensor, values: Tensor) -> Tensor:
    if template.is_sparse:
        return torch.sparse_coo_tensor(
            template.indices(), values, template.shape, is_coalesced=True, check_invariants=False
        )
    copy = torch.empty_like(template)
    local_of(copy).detach().copy_(values)
    return copy
