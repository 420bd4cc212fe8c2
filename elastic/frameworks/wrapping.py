"""Wrapping a framework's function for all who hold it, such as a script that has imported it."""

import functools
from collections.abc import Callable
from types import CodeType, FunctionType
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


def wrap_in_place(function: Any, wrapper: Function) -> None:
    """From now on that Python function calls `wrapper`, with a copy of itself as it was in front.

    It is wrapped only the first time.
    """
    if "_elastic_wrapper" in (function.__kwdefaults__ or ()):
        return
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


@functools.cache
def _trampoline(cells: int) -> CodeType:
    scope: dict[str, Any] = {}
    exec(_TRAMPOLINE.format(cells=", ".join(f"cell{index}" for index in range(cells))), scope)
    code: CodeType = scope["outer"](*[None] * cells).__code__
    return code
