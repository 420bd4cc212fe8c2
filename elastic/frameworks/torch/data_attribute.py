"""A parameter's `data`, through which a script can change it without torch's counting the change.

torch has no hook for it, so it is replaced in a class. Other tensors of that class are as before.
"""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from elastic.errors import TrainingError
from elastic.frameworks.torch.state.tensors import identity_of, local_of

_CUT_NAME = "_elastic_cut_name"
_IS_COUNTED = "_elastic_counts_changes"
_DATA: Any = Tensor.data


def refuse_assignment(parameter: Tensor, name: str) -> None:
    """For a DTensor, which would keep its old values."""
    vars(parameter)[_CUT_NAME] = name
    _replace_in(type(parameter))


def count_changes(parameter: Tensor) -> None:
    """Makes changes through `data` add to its version, until `stop_counting`."""
    vars(parameter)[_IS_COUNTED] = True
    _replace_in(type(parameter))


def stop_counting(parameter: Tensor) -> None:
    with contextlib.suppress(KeyError):
        del vars(parameter)[_IS_COUNTED]


def count_changes_on_meta() -> None:
    """Does as `count_changes` for every parameter on the meta device."""
    _replace_in(torch.nn.Parameter)


class _DataProperty(property):
    # As torch's own has, by which `__torch_function__` tells what is being read.
    __name__ = "data"


@functools.cache
def _replace_in(kind: Any) -> None:
    kind.data = _DataProperty(_get_data, _set_data)


def _get_data(tensor: Tensor) -> Any:
    if (tensor.is_meta or _IS_COUNTED in vars(tensor)) and not torch.nn.parameter.is_lazy(tensor):
        # The same, except that it shares the tensor's count of changes.
        return tensor.detach()
    return _DATA.__get__(tensor)


def _set_data(tensor: Tensor, values: Tensor) -> None:
    name = vars(tensor).get(_CUT_NAME)
    if name and identity_of(local_of(values)) != identity_of(local_of(tensor)):
        raise TrainingError(
            f"assigning to {name}.data has no effect on a parameter that is cut over ranks. Change "
            "it in place, as with copy_()."
        )
    if tensor.is_meta and _has_new_values(tensor, values) and _is_scripts_assignment():
        torch.autograd.graph.increment_version(tensor)
    _DATA.__set__(tensor, values)


def _is_scripts_assignment() -> bool:
    """Not a library's own, as in `Module.to` or `resize_token_embeddings`."""
    caller = inspect.stack(context=0)[2].frame.f_globals.get("__name__", "")
    return not caller.startswith(("torch.", "transformers."))


def _has_new_values(tensor: Tensor, values: Tensor) -> bool:
    """A cast or another memory format is taken to keep the values."""
    is_alike = values.dtype == tensor.dtype and values.stride() == tensor.stride()
    return is_alike and values.untyped_storage() is not tensor.untyped_storage()
