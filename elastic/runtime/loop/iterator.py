"""The iterator that a script gets, which tells a `break` from other ways of leaving a loop."""

import dis
import inspect
import weakref
from collections.abc import Callable, Generator
from types import CodeType, FrameType
from typing import Any, Generic, TypeVar

# What `break` and `return` run to drop a for-loop's iterator. Neither can raise.
_DROPS_ITERATOR = ("POP_TOP", "POP_ITER")
# Where a generator around ours stands while it is being closed, such as a progress bar's.
_CLOSES_GENERATOR = ("YIELD_VALUE", "RESUME", "RERAISE")

_Item = TypeVar("_Item")


class LoopIterator(Generic[_Item]):
    """Notices the end of each `for`, even if something such as a progress bar still holds it."""

    def __init__(
        self, items: Generator[_Item | None, None, None], on_leave: Callable[[bool], None]
    ) -> None:
        """An item of None ends one `for`. `on_leave` hears whether a `break` has ended one."""
        self._items = items
        self._on_leave = on_leave
        # A global progress bar would hold them until Python has emptied the modules that they need.
        weakref.finalize(self, _close_if_alive, weakref.ref(items))

    def __next__(self) -> _Item:
        item = next(self._items)
        if item is None:
            raise StopIteration
        return item

    def __iter__(self) -> Generator[_Item, None, None]:
        consumers = _consumers_of(inspect.currentframe())
        # Not `yield from`, which would end the items too. A later `for` may go on with them.
        for item in self._items:
            if item is None:
                return
            try:
                yield item
            except GeneratorExit:
                self._on_leave(_is_closed_by_break(inspect.currentframe(), consumers))
                raise

    def close(self) -> None:
        self._items.close()


def _close_if_alive(reference: "weakref.ref[Generator[Any, None, None]]") -> None:
    if items := reference():
        items.close()


def _consumers_of(frame: FrameType | None) -> list[CodeType]:
    """Returns the code of the generators around that one, and of the function that runs them."""
    consumers = []
    while frame and is_generator(frame) and frame.f_back:
        frame = frame.f_back
        consumers.append(frame.f_code)
    return consumers


def _is_closed_by_break(frame: FrameType | None, consumers: list[CodeType]) -> bool:
    """Returns whether `break` or `return` is closing the generator of that frame.

    A generator gets no word of why it is closed, but its consumer's instruction shows it.
    """
    frame = frame.f_back if frame else None
    while frame and frame.f_code in consumers:
        instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
        if not (is_generator(frame) and instruction in _CLOSES_GENERATOR):
            return instruction in _DROPS_ITERATOR
        frame = frame.f_back
    return False


def is_generator(frame: FrameType) -> bool:
    """Returns whether the frame is a generator's."""
    return bool(frame.f_code.co_flags & inspect.CO_GENERATOR)
