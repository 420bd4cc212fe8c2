"""Weights that get their initial values at their first use, unless a load replaces them before.

Such a tensor has its memory, full of NaN. Its framework watches it, and calls `initialize` ahead
of any use. That needs no other rank, so ranks may use different tensors, or none.
"""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from elastic.checkpoint.errors import CheckpointError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

# How the names of a process group's methods begin that take tensors, in torch and in Paddle.
COLLECTIVES = ("all", "_all", "broadcast", "gather", "reduce", "_reduce", "scatter", "send", "recv")

# The tensor holds its `Deferred`, so that both go when the script drops the model.
_ATTRIBUTE = "_elastic_deferred"

# By id, in the order in which they are cheapest to initialize.
_tensors: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_lock = threading.RLock()
# By owner and name, what `patch` has replaced, and with what.
_patches: dict[tuple[object, str], tuple[object, object]] = {}
_ignores_uses = ContextVar("ignores_uses", default=False)
_refuses_uses = ContextVar("refuses_uses", default=False)


@dataclass(eq=False)
class Deferred:
    """What a framework does for one tensor. Each function takes that tensor."""

    # Writes the initial values into the memory that the tensor has by then.
    fill: Callable[[Any], None]
    # Whether it still has its NaN. Native code may have written to it unseen.
    is_blank: Callable[[Any], bool]
    stop_watching: Callable[[Any], None] = lambda _: None
    # After a write that has failed, it holds some of one thing and some of another.
    is_half_written: bool = False

    def __reduce__(self) -> tuple[type[None], tuple[()]]:
        return type(None), ()


def add(tensor: object, deferred: Deferred) -> None:
    """Puts off the initialization of a tensor, or of this rank's shard of one."""
    vars(tensor)[_ATTRIBUTE] = deferred
    _tensors[id(tensor)] = tensor


def has_any() -> bool:
    """Whether any tensor is still without its values."""
    return bool(_tensors)


def initialize(tensor: object) -> None:
    """Gives a tensor its initial values, if it still needs them."""
    if _ignores_uses.get() or id(tensor) not in _tensors:
        return
    if _refuses_uses.get():
        raise CheckpointError("the model's weights have been neither restored nor used yet.")
    with _lock:
        if id(tensor) not in _tensors:
            return
        deferred: Deferred = vars(tensor)[_ATTRIBUTE]
        with ignoring_uses():
            needs_values = deferred.is_half_written or deferred.is_blank(tensor)
        with replacing(tensor):
            if needs_values:
                deferred.fill(tensor)


def initialize_all(*_: object) -> None:
    """Initializes every tensor that no load has replaced."""
    for tensor in list(_tensors.values()):
        initialize(tensor)


@contextlib.contextmanager
def replacing(tensor: object) -> Iterator[None]:
    """Wraps a write of all of a tensor's elements, after which it needs no initial values."""
    if id(tensor) not in _tensors:
        yield
        return
    deferred: Deferred = vars(tensor)[_ATTRIBUTE]
    deferred.is_half_written = True
    with ignoring_uses():
        yield
    # A `fill` may have come here already, through a write of its own.
    if _tensors.pop(id(tensor), None) is not None:
        del vars(tensor)[_ATTRIBUTE]
        deferred.stop_watching(tensor)
        _unpatch_if_done()


@contextlib.contextmanager
def ignoring_uses() -> Iterator[None]:
    """Lets this thread take the tensors' addresses, or move their memory, as if it did nothing."""
    token = _ignores_uses.set(True)
    try:
        yield
    finally:
        _ignores_uses.reset(token)


def refuse_uses_on_this_thread() -> None:
    """Is for a thread that runs beside the script, whose generators a draw would disturb."""
    _refuses_uses.set(True)


def needs_no_values(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Runs a function in `ignoring_uses`, and costs it almost nothing once no tensor is left."""

    @functools.wraps(function)
    def run(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        if not _tensors:
            return function(*arguments, **keywords)
        with ignoring_uses():
            return function(*arguments, **keywords)

    return run


def watching(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a native function, so that it initializes the tensors among its arguments first."""

    @functools.wraps(function)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        _initialize_in(arguments)
        _initialize_in(keywords.values())
        # The last may have been collected.
        _unpatch_if_done()
        return function(*arguments, **keywords)

    return watched


def patch(owner: object, name: str, replacement: object) -> None:
    """Replaces an attribute of a module or a class, until every tensor has its values."""
    _patches[owner, name] = vars(owner)[name], replacement
    setattr(owner, name, replacement)


def is_patched(owner: object, name: str) -> bool:
    """Whether `patch` has replaced that attribute."""
    return (owner, name) in _patches


def _unpatch_if_done() -> None:
    if _tensors or not _patches:
        return
    with _lock:
        while _patches:
            (owner, name), (original, replacement) = _patches.popitem()
            # Unless something else has replaced it since. What it then calls goes on working.
            if vars(owner).get(name) is replacement:
                setattr(owner, name, original)


def _initialize_in(values: Iterable[object]) -> None:
    for value in values:
        if isinstance(value, list | tuple):
            _initialize_in(value)
        else:
            initialize(value)
