"""Processes that each run a generator ahead of the worker."""

import multiprocessing
import os
import pickle
import queue
import signal
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Any, TypeVar

from elastic.errors import TrainingError
from elastic.runtime.recovery import sigterm

_Item = TypeVar("_Item")
# A loader reads a whole window at once, and these cover for it meanwhile.
_STEPS_AHEAD = 8


def ahead(
    generators: Sequence[Iterator[_Item]], prepare: Callable[[], None]
) -> Generator[list[_Item], None, None]:
    """The next item of each, until it is closed. None of them may have been started."""
    context = multiprocessing.get_context("fork")
    loaders: list[tuple[BaseProcess, Connection]] = []
    try:
        for generator in generators:
            ours, theirs = context.Pipe(duplex=False)
            with theirs:
                loader = context.Process(
                    target=_run, args=(generator, prepare, theirs), daemon=True
                )
                loader.start()
            loaders.append((loader, ours))
        while True:
            yield [_receive(pipe) for _, pipe in loaders]
    finally:
        # One that is stuck in the stream would hold up the exit for good.
        for process, pipe in loaders:
            process.kill()
            process.join()
            pipe.close()


def _receive(pipe: Connection) -> Any:
    try:
        item = pickle.loads(pipe.recv_bytes())
    except (EOFError, OSError):
        raise RuntimeError(
            "a loader's process has died. If it ran out of memory, use fewer loaders."
        ) from None
    if isinstance(item, Exception):
        raise item
    return item


def _run(generator: Iterator[object], prepare: Callable[[], None], pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sigterm.ignore_unless_from_parent()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    ready = queue.Queue[bytes](_STEPS_AHEAD)

    def send() -> None:
        while True:
            pipe.send_bytes(ready.get())

    sender = threading.Thread(target=send, daemon=True)
    sender.start()
    try:
        prepare()
        for item in generator:
            ready.put(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
    except TrainingError as error:
        ready.put(pickle.dumps(error))
    except Exception:
        ready.put(pickle.dumps(RuntimeError(f"a loader has failed.\n{traceback.format_exc()}")))
    sender.join()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
