"""Watches for the first use of a torch parameter whose initialization is deferred.

Until then it has a subclass of its own class, and so has its shard if it is a DTensor. FSDP2
reads that shard before its first gather.
"""

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from elastic.checkpoint.state import deferred
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.state.tensors import local_of

# What neither reads nor writes the elements, nor gives another way to them.
_METADATA = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "stride", "layout", "nbytes"),
    *("dtype", "element_size", "itemsize", "is_floating_point", "is_complex", "is_contiguous"),
    *("device", "is_cpu", "is_cuda", "is_xpu", "is_meta", "is_nested", "is_sparse", "is_conj"),
    *("is_neg", "is_leaf", "requires_grad", "requires_grad_", "grad", "grad_fn", "retains_grad"),
    *("register_hook", "register_post_accumulate_grad_hook", "__hash__", "__dir__"),
    *("empty_like", "zeros_like", "ones_like", "full_like", *_compat.PRIVATE_METADATA_OF_WEIGHTS),
}


def can_defer(parameter: Tensor) -> bool:
    """Whether it has elements, and a NaN to put in them."""
    local = local_of(parameter)
    return local.is_floating_point() and local.element_size() > 1 and local.numel() > 0


def defer(parameter: Tensor, fill: Callable[[Tensor], None]) -> None:
    """Has `fill` called with its local shard ahead of its first use, unless a load comes first."""
    local = local_of(parameter)
    local.detach().fill_(torch.nan)
    stop_watching = functools.partial(_stop_watching, weakref.ref(parameter))
    deferred.add(local, deferred.Deferred(fill, _is_blank, stop_watching))
    for tensor in (parameter, local):
        if not isinstance(tensor, _Watched):
            tensor.__class__ = _watched_class(type(tensor))
    if not deferred.is_patched(ProcessGroup, "broadcast"):
        _patch_collectives()
    # Tracing runs nothing, so it would show no use.
    _compat.import_dynamo()
    _compat.call_before_compiling(deferred.initialize_all)


def _patch_collectives() -> None:
    """A group's own methods call no `__torch_function__`, and nor do older torches' functions."""
    for name in list(vars(ProcessGroup)):
        if name.startswith(deferred.COLLECTIVES):
            watched = deferred.watching(getattr(ProcessGroup, name))
            # In a subclass, pybind11 would call it again unless its frame has the method's name.
            watched.__code__ = watched.__code__.replace(co_name=name)
            deferred.patch(ProcessGroup, name, watched)


def _is_blank(local: Tensor) -> bool:
    return bool(local.detach()[(0,) * local.ndim].isnan())


def _stop_watching(parameter: Callable[[], Tensor | None], local: Tensor) -> None:
    for tensor in (parameter(), local):
        if isinstance(tensor, _Watched):
            _, plain = type(tensor).__bases__
            tensor.__class__ = plain


class _Watched:
    """Mixed into the class of such a tensor, ahead of `Parameter`, `Tensor` or `DTensor`."""

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        is_attribute = function.__name__ in ("__get__", "__set__")
        name = function.__self__.__name__ if is_attribute else function.__name__
        if name in _METADATA:
            with _compat.without_subclass_functions():
                return function(*arguments, **keywords)
        watched = _watched_in([arguments, list(keywords.values())])
        for tensor in watched:
            deferred.initialize(local_of(tensor))
        if watched and not any(isinstance(tensor, _Watched) for tensor in watched):
            return function(*arguments, **keywords)
        with _compat.without_subclass_functions():
            return function(*arguments, **keywords)

    # These two would give the copy this class.

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        deferred.initialize(local_of(self))
        return copy.deepcopy(self, memo)

    def __reduce_ex__(self: Any, protocol: Any) -> Any:
        deferred.initialize(local_of(self))
        return self.__reduce_ex__(protocol)


@functools.cache
def _watched_class(plain: type) -> type:
    return type(plain.__name__, (_Watched, plain), {"__slots__": ()})


def _watched_in(value: object) -> list[Any]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _watched_in(item)]
    return [value] if isinstance(value, _Watched) else []
