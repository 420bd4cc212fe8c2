"""Watches a parameter's `data`, through which a script can change it without a new version.

torch has no hook for it, so the property is replaced in the tensor's class. Other tensors of that
class behave as before.
"""

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from elastic.errors import TrainingError
from elastic.frameworks.torch.state.tensors import identity_of, local_of

# Attributes that mark a tensor.
_SHARDED_NAME = "_elastic_sharded_name"
_IS_COUNTED = "_elastic_counts_changes"
_TORCHS_DATA: Any = Tensor.data

_access_hooks: set[Callable[[], None]] = set()


def refuse_assignment(parameter: Tensor, name: str) -> None:
    """Makes assigning to a DTensor's `data` raise, since it would keep its old values."""
    vars(parameter)[_SHARDED_NAME] = name
    _patch(_torchs_class(type(parameter)))


def count_changes(parameter: Tensor) -> None:
    """Makes changes through `data` add to its version, until `stop_counting`."""
    vars(parameter)[_IS_COUNTED] = True
    _patch(type(parameter))


def stop_counting(parameter: Tensor) -> None:
    """Undoes `count_changes`."""
    vars(parameter).pop(_IS_COUNTED, None)


def count_changes_on_meta() -> None:
    """Does as `count_changes` for every parameter on the meta device."""
    _patch(torch.nn.Parameter)


def before_access(hook: Callable[[], None], classes: Iterable[type]) -> None:
    """Calls the hook from now on whenever the `data` of a parameter of those classes is taken."""
    _access_hooks.add(hook)
    _patch(torch.nn.Parameter)
    # FSDP2's parameters are DTensors, which are no subclass of `Parameter`.
    for tensor_class in set(map(_torchs_class, classes)) - {Tensor}:
        _patch(tensor_class)


def _torchs_class(tensor_class: type) -> type:
    """Returns the nearest of torch's own, since one of ours may be in its place for a while."""
    return next(kind for kind in tensor_class.__mro__ if kind.__module__.split(".")[0] == "torch")


class _DataProperty(property):
    # As torch's own has, by which `__torch_function__` tells what is being read.
    __name__ = "data"


@functools.cache
def _patch(tensor_class: Any) -> None:
    tensor_class.data = _DataProperty(_get_data, _set_data)


def _get_data(tensor: Tensor) -> Any:
    for hook in _access_hooks:
        hook()
    is_counted = tensor.is_meta or _IS_COUNTED in vars(tensor)
    if is_counted and not torch.nn.parameter.is_lazy(tensor):
        # The same as `data`, except that it shares the tensor's version.
        return tensor.detach()
    return _TORCHS_DATA.__get__(tensor)


def _set_data(tensor: Tensor, values: Tensor) -> None:
    name = vars(tensor).get(_SHARDED_NAME)
    if name and identity_of(local_of(values)) != identity_of(local_of(tensor)):
        raise TrainingError(
            f"assigning to {name}.data has no effect on a parameter that is sharded. Change "
            "it in place, as with copy_()."
        )
    if tensor.is_meta and _has_new_values(tensor, values) and _is_assigned_by_script():
        torch.autograd.graph.increment_version(tensor)
    _TORCHS_DATA.__set__(tensor, values)


def _is_assigned_by_script() -> bool:
    """Returns False for a library's assignment, as in `Module.to` or `resize_token_embeddings`."""
    # Above this function and `_set_data`.
    caller = inspect.stack(context=0)[2].frame.f_globals.get("__name__", "")
    return not caller.startswith(("torch.", "transformers."))


def _has_new_values(tensor: Tensor, values: Tensor) -> bool:
    """Returns False for a cast or another memory format, which are taken to keep the values."""
    is_alike = values.dtype == tensor.dtype and values.stride() == tensor.stride()
    return is_alike and values.untyped_storage() is not tensor.untyped_storage()
