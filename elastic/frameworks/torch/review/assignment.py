"""Refusing `p.data = ...` for a parameter that is a DTensor, which would keep its old values."""

import functools
from typing import Any

from torch import Tensor

from elastic.frameworks.torch.tensors import identity_of, local_of
from elastic.runtime.errors import TrainingError

_NAME = "_elastic_cut_name"
_DATA: Any = Tensor.data


def refuse_assignment_to_data(parameter: Tensor, name: str) -> None:
    vars(parameter)[_NAME] = name
    _guard_class(type(parameter))


@functools.cache
def _guard_class(kind: Any) -> None:
    """In the class, since torch has no hook for it. Other DTensors behave as before."""
    kind.data = property(_DATA.__get__, _set_data)


def _set_data(tensor: Tensor, values: Tensor) -> None:
    name = vars(tensor).get(_NAME)
    if name and identity_of(local_of(values)) != identity_of(local_of(tensor)):
        raise TrainingError(
            f"assigning to {name}.data has no effect on a parameter that is cut over ranks. Change "
            "it in place, as with copy_()."
        )
    _DATA.__set__(tensor, values)
