"""Calls at the end of a script's `backward`.

Paddle's own final hooks do not serve. They also run after each inner pass of `recompute`, and an
exception in one reaches the script as a `SystemError`.
"""

from collections.abc import Callable
from typing import Any


class BackwardEnd:
    def __init__(self) -> None:
        self._depth = 0
        self._calls: list[Callable[[], None]] = []
        self._last_calls: list[Callable[[], None]] = []

    def queue(self, call: Callable[[], None], *, is_last: bool = False) -> None:
        """Has it called once after the outermost backward pass, if one is running."""
        calls = self._last_calls if is_last else self._calls
        if self._depth and call not in calls:
            calls.append(call)

    def run_backward(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Stands in for Paddle's function of that name."""
        self._depth += 1
        try:
            result = original(*arguments, **keywords)
        finally:
            self._depth -= 1
            due = [] if self._depth else self._take_calls()
        for call in due:
            call()
        return result

    def _take_calls(self) -> list[Callable[[], None]]:
        calls = [*self._calls, *self._last_calls]
        self._calls.clear()
        self._last_calls.clear()
        return calls


BACKWARD_END = BackwardEnd()
