"""Watches for the first use of a Paddle parameter whose initialization is deferred.

Paddle has no hook around its operators. So until the last such parameter has its values, each of
its native functions, tensor methods and collectives is replaced by one that looks at the arguments.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
from paddle import Tensor

from elastic.checkpoint.state import deferred
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.state import tensors

# The methods that neither read nor write the elements, nor give another way to them.
_METADATA = {
    *("is_dist", "is_dense", "is_sparse", "is_selected_rows", "is_contiguous", "is_same_shape"),
    *("element_size", "get_strides", "stride", "clear_gradient", *_compat.PRIVATE_METADATA),
}


def defer(parameter: Tensor, fill: Callable[[Tensor], None]) -> None:
    """Has `fill` called with a parameter that is full of NaN, ahead of its first use."""
    deferred.add(parameter, deferred.Deferred(fill, _is_blank))
    if not deferred.is_patched(Tensor, "data"):
        _patch_native_functions()


def _is_blank(parameter: Tensor) -> bool:
    first = tensors.local_tensor(_compat.window(parameter, 0, [1])).memory.read()
    return bool(np.isnan(first.astype(np.float32)).all())


def _patch_native_functions() -> None:
    watching = functools.cache(deferred.watching)
    # Every module, since a script may have imported an operator by its name.
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            for name, value in list(vars(module).items()):
                if _compat.is_native_function(value):
                    deferred.patch(module, name, watching(value))
    for name, value in list(vars(Tensor).items()):
        if isinstance(value, types.MethodDescriptorType) and name not in _METADATA:
            deferred.patch(Tensor, name, watching(value))
    data = vars(Tensor)["data"]
    deferred.patch(Tensor, "data", property(watching(data.__get__), watching(data.__set__)))
    _patch_collectives(_compat.process_group_class("ProcessGroup"))


def _patch_collectives(group_class: Any) -> None:
    for name in list(vars(group_class)):
        if name.startswith(deferred.COLLECTIVES):
            deferred.patch(group_class, name, deferred.watching(getattr(group_class, name)))
    for subclass in group_class.__subclasses__():
        _patch_collectives(subclass)
