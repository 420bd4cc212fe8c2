"""Runs callbacks at the end of a script's `backward`.

Paddle's own final hooks do not serve. They also run after each inner pass of `recompute`, and an
exception in one reaches the script as a `SystemError`.
"""

import functools
from collections.abc import Callable
from typing import Any

from elastic.frameworks.paddle import _compat


class BackwardEnd:
    """Wraps Paddle's backward pass, and holds the callbacks for the one that is running."""

    def __init__(self) -> None:
        self._depth = 0
        self._calls: list[Callable[[], None]] = []
        self._last_calls: list[Callable[[], None]] = []
        self._on_failure: list[Callable[[], None]] = []
        self._failure: BaseException | None = None

    @property
    def is_running(self) -> bool:
        """Whether `backward` is running. `paddle.grad` does not count: it adds to no gradient."""
        return self._depth > 0

    def queue(self, call: Callable[[], None], *, is_last: bool = False) -> None:
        """Has it called once after the outermost backward pass, if one is running."""
        calls = self._last_calls if is_last else self._calls
        if self._depth and call not in calls:
            calls.append(call)

    def on_failure(self, call: Callable[[], None]) -> None:
        """Has it called if the running pass, or a call at its end, raises."""
        self._on_failure.append(call)

    def run_in_hook(self, call: Callable[[], None]) -> None:
        """Calls it, and raises its exception when the pass ends, since Paddle would go on."""
        if self._failure is None:
            try:
                call()
            except BaseException as error:
                self._failure = error

    def run_backward(self, original: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        """Stands in for Paddle's function of that name."""
        if self._depth:
            return self._run_pass(original, arguments, keywords)
        try:
            result = self._run_pass(original, arguments, keywords)
            if self._failure is not None:
                raise self._failure
            for call in self._take_calls():
                call()
        except BaseException:
            self._take_calls()
            for call in self._on_failure:
                call()
            raise
        finally:
            self._failure = None
            self._on_failure.clear()
        return result

    def _run_pass(self, original: Callable[..., Any], arguments: Any, keywords: Any) -> Any:
        self._depth += 1
        try:
            return original(*arguments, **keywords)
        finally:
            self._depth -= 1

    def _take_calls(self) -> list[Callable[[], None]]:
        calls = [*self._calls, *self._last_calls]
        self._calls.clear()
        self._last_calls.clear()
        return calls


BACKWARD_END = BackwardEnd()


@functools.cache
def watch_backward() -> None:
    """Installs `BACKWARD_END`, once."""
    _compat.around_backward(BACKWARD_END.run_backward)
