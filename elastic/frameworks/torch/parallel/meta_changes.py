"""Counting what a script does to parameters on the meta device, where it leaves no values.

torch counts changes in place. This adds those through `data`, and a parameter's replacement.
"""

import functools

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from elastic.frameworks.torch import _compat, data_attribute

_IS_REGISTERED = "_elastic_is_registered"

_has_seen_any = False


@functools.cache
def start_counting() -> None:
    register_module_parameter_registration_hook(_on_registration)


def has_seen_any() -> bool:
    """False if the script built its model on the meta device before the counting began."""
    return _has_seen_any


def _on_registration(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    global _has_seen_any
    # Accelerate's `init_empty_weights` moves each to the meta device once it is registered.
    may_move = nn.Module.register_parameter.__module__ != nn.Module.__module__
    if parameter.is_meta or may_move:
        _has_seen_any = True
        data_attribute.count_changes_on_meta()
    if not parameter.is_meta or nn.parameter.is_lazy(parameter):
        return
    # One that some module has already is being tied, and keeps its own count.
    is_tied = vars(parameter).get(_IS_REGISTERED, False)
    vars(parameter)[_IS_REGISTERED] = True
    replaced = _compat.own_parameters(module).get(name)
    if replaced is None or is_tied or replaced is parameter or not replaced.is_meta:
        return
    # New values in place of those that `reset_parameters` has given.
    if changes := _compat.version_of(replaced):
        for _ in range(changes + 1):
            torch.autograd.graph.increment_version(parameter)
