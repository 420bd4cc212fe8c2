"""Work on a thread of its own. Not a pool's, which Python would wait for at its exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

_T = TypeVar("_T")


def in_thread(work: Callable[..., _T], *arguments: object) -> Future[_T]:
    future = Future[_T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def off_loop(work: Callable[..., _T], *arguments: object) -> asyncio.Future[_T]:
    """`asyncio.to_thread` for work that may never end, such as on storage that hangs."""
    return asyncio.wrap_future(in_thread(work, *arguments))
