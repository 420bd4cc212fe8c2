"""Watches for the first use of a Paddle parameter whose initialization is deferred.

Paddle has no hook around its operators. So until the last such parameter has its values, each of
its native functions and tensor methods is replaced by one that looks at the arguments first.
"""

import contextlib
import functools
import sys
import types
from collections.abc import Callable, Iterable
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

# Closing it puts Paddle's own functions back. None while they are in place.
_patches: contextlib.ExitStack | None = None


def defer(parameter: Tensor, fill: Callable[[Tensor], None]) -> None:
    """Has `fill` called with a parameter that is full of NaN, ahead of its first use."""
    deferred.add(parameter, deferred.Deferred(fill, _is_blank, _stop_if_done))
    _start()


def _is_blank(parameter: Tensor) -> bool:
    first = tensors.local_tensor(_compat.window(parameter, 0, [1])).memory.read()
    return bool(np.isnan(first.astype(np.float32)).all())


def _start() -> None:
    global _patches
    if _patches is not None:
        return
    _patches = contextlib.ExitStack()
    watching = functools.cache(_watching)
    # Every module, since a script may have imported an operator by its name.
    for module in list(sys.modules.values()):
        if issubclass(type(module), types.ModuleType):
            for name, value in list(vars(module).items()):
                if _compat.is_native_function(value):
                    _patch(module, name, watching(value))
    for name, value in list(vars(Tensor).items()):
        if isinstance(value, types.MethodDescriptorType) and name not in _METADATA:
            _patch(Tensor, name, _watching(value))
    data = vars(Tensor)["data"]
    _patch(Tensor, "data", property(_watching(data.__get__), _watching(data.__set__)))


def _patch(owner: object, name: str, replacement: object) -> None:
    assert _patches is not None
    original = vars(owner)[name]

    def undo() -> None:
        # Unless something else has replaced it since. What it then calls goes on working.
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original)

    setattr(owner, name, replacement)
    _patches.callback(undo)


def _stop_if_done(*_: object) -> None:
    global _patches
    patches = _patches
    if patches is not None and not deferred.has_any():
        _patches = None
        patches.close()


def _watching(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        _initialize_in(arguments)
        _initialize_in(keywords.values())
        # The last may have been collected.
        _stop_if_done()
        return function(*arguments, **keywords)

    return watched


def _initialize_in(values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, list | tuple):
            _initialize_in(value)
        else:
            deferred.initialize(value)
