"""Wraps a library's function for all who hold it, such as a script that has imported it."""

import functools
import sys
from collections.abc import Callable
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]

# A function takes only code with as many free variables as its own has.
_TRAMPOLINE = """
def outer({cells}):
    def trampoline(*arguments, _elastic_wrapper, **keywords):
        if False:
            [{cells}]
        return _elastic_wrapper(*arguments, **keywords)
    return trampoline
"""
_TRAMPOLINE_FILE = "<wrapped by elastic>"

# Each function that has been wrapped, with the wrapper.
_wrapped: set[tuple[Function, Function]] = set()


def wrap_in_place(function: Any, wrapper: Function) -> None:
    """Makes the function call `wrapper(original, ...)`, where `original` is a copy of it.

    Several wrappers may be put on one function. Each counts once, whatever `partial` has bound.
    """
    if not isinstance(function, FunctionType):
        function = _replace_in_all_modules(function)
    unbound = wrapper.func if isinstance(wrapper, functools.partial) else wrapper
    pair = function, unbound
    if pair in _wrapped:
        return
    _wrapped.add(pair)
    code = function.__code__
    original = FunctionType(
        code, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    original.__annotations__ = function.__annotations__
    vars(original).update(vars(function))
    # For `inspect.signature`.
    function.__wrapped__ = original
    function.__kwdefaults__ = {"_elastic_wrapper": functools.partial(wrapper, original)}
    function.__code__ = _trampoline(len(code.co_freevars)).replace(co_name=code.co_name)


def is_wrapping(frame: FrameType) -> bool:
    """Returns whether the frame is only there because a function has been wrapped."""
    return frame.f_code.co_filename in (_TRAMPOLINE_FILE, __file__)


def _replace_in_all_modules(native: Function) -> Function:
    """Puts a Python function in the place of a native one, whose code cannot be changed."""

    @functools.wraps(native)
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        return native(*arguments, **keywords)

    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            # Not `vars`, which would make a lazy module load itself.
            namespace = object.__getattribute__(module, "__dict__")
            for key, value in list(namespace.items()):
                if value is native:
                    namespace[key] = replacement
    return replacement


@functools.cache
def _trampoline(cells: int) -> CodeType:
    """Returns code with that many free variables, which only calls the wrapper."""
    scope: dict[str, Any] = {}
    source = _TRAMPOLINE.format(cells=", ".join(f"cell{index}" for index in range(cells)))
    exec(compile(source, _TRAMPOLINE_FILE, "exec"), scope)
    code: CodeType = scope["outer"](*[None] * cells).__code__
    return code
