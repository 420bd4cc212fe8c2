"""Counts what a script does to parameters on the meta device, where it leaves no values.

torch counts changes in place. This adds those through `data`, and a parameter's replacement.
"""

import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from elastic.frameworks.torch import _compat, data_attribute

_IS_REGISTERED = "_elastic_is_registered"
_BUILT_VERSION = "_elastic_built_version"

_has_seen_any = False


@functools.cache
def start_counting() -> None:
    """Starts watching the parameters that are registered from now on."""
    register_module_parameter_registration_hook(_on_registration)


def has_seen_any() -> bool:
    """Whether a meta parameter was registered after the counting began."""
    return _has_seen_any


def has_changed_since_post_init(parameter: nn.Parameter) -> bool:
    """Whether a `transformers` model's parameter has changed since its own initialization."""
    version = _compat.version_of(parameter)
    return bool(version > vars(parameter).get(_BUILT_VERSION, version))


@functools.cache
def _note_versions_after_post_init(pretrained: Any) -> None:
    original = pretrained.post_init

    @functools.wraps(original)
    def post_init(model: nn.Module) -> None:
        original(model)
        for parameter in model.parameters():
            if parameter.is_meta:
                vars(parameter)[_BUILT_VERSION] = _compat.version_of(parameter)

    pretrained.post_init = post_init


def _on_registration(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
    global _has_seen_any
    # Accelerate's `init_empty_weights` moves each to the meta device once it is registered.
    may_move = nn.Module.register_parameter.__module__ != nn.Module.__module__
    if parameter.is_meta or may_move:
        _has_seen_any = True
        data_attribute.count_changes_on_meta()
        if modeling := sys.modules.get("transformers.modeling_utils"):
            _note_versions_after_post_init(modeling.PreTrainedModel)
    if not parameter.is_meta or nn.parameter.is_lazy(parameter):
        return
    # One that some module has already is being tied, and keeps its own count.
    is_tied = vars(parameter).get(_IS_REGISTERED, False)
    vars(parameter)[_IS_REGISTERED] = True
    replaced = _compat.own_parameters(module).get(name)
    if replaced is None or is_tied or replaced is parameter or not replaced.is_meta:
        return
    if _BUILT_VERSION in vars(replaced):
        vars(parameter)[_BUILT_VERSION] = -1
    # New values in place of those that `reset_parameters` has given.
    if changes := _compat.version_of(replaced):
        for _ in range(changes + 1):
            torch.autograd.graph.increment_version(parameter)
