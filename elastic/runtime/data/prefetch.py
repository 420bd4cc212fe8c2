"""Runs generators in forked processes, ahead of the worker that consumes their items.

The processes inherit the dataset, which therefore need not pickle. Only the items must. It serves
streams, and Paddle's indexed datasets. Those of torch go through torch's own `DataLoader`.
"""

import contextlib
import itertools
import logging
import multiprocessing
import os
import pickle
import queue
import signal
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import TypeVar

from elastic.concurrency.threads import in_thread
from elastic.errors import TrainingError
from elastic.runtime.recovery import sigterm

log = logging.getLogger(__name__)

_Item = TypeVar("_Item")


class _End:
    """Sent after a generator's last item."""


def prefetch(
    generators: Sequence[Iterator[_Item]],
    prepare: Callable[[], None],
    *,
    depth: int,
    keeps_error_type: bool = False,
    timeout: float | None = None,
) -> Generator[_Item, None, None]:
    """Yields an item of each generator in turn, until one ends. None may have been started.

    Each runs in a process of its own, which calls `prepare` first and stays `depth` items ahead.
    An error there is raised here as a `RuntimeError`, or with `keeps_error_type` as it is.
    """
    context = multiprocessing.get_context("fork")
    loaders: list[tuple[BaseProcess, Connection]] = []
    try:
        for generator in generators:
            ours, theirs = context.Pipe(duplex=False)
            arguments = (generator, prepare, theirs, depth, keeps_error_type)
            with theirs:
                started = context.Process(target=_produce, args=arguments, daemon=True)
                started.start()
            loaders.append((started, ours))
        for _, pipe in itertools.cycle(loaders):
            if not pipe.poll(timeout):
                raise TimeoutError(f"a loader's process has given nothing in {timeout} s.")
            try:
                item = pickle.loads(pipe.recv_bytes())
            except (EOFError, OSError):
                raise RuntimeError(
                    "a loader's process has died. If it ran out of memory, use fewer loaders."
                ) from None
            if isinstance(item, _End):
                return
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        # One that is stuck in the dataset would hold up the exit for good.
        for process, pipe in loaders:
            process.kill()
            process.join()
            pipe.close()


def try_in_child(
    trial: Callable[[], _Item], prepare: Callable[[], None], timeout: float | None = None
) -> _Item | None:
    """Runs a trial where it can change nothing of this process's. Returns None if it fails."""

    def once() -> Iterator[_Item]:
        yield trial()

    try:
        with contextlib.closing(prefetch([once()], prepare, depth=1, timeout=timeout)) as results:
            return next(results)
    except (RuntimeError, OSError) as error:
        # As for a sampler that uses a device, which a forked process cannot.
        log.debug("a trial in another process has failed: %s", error)
        return None


def _produce(
    generator: Iterator[object],
    prepare: Callable[[], None],
    pipe: Connection,
    depth: int,
    keeps_error_type: bool,
) -> None:
    """Runs in a loader's process, until its worker kills it or is gone."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sigterm.ignore_unless_from_parent()
    in_thread(_exit_with_parent)
    # A pipe holds only 64 KiB, so the items wait here for a thread to send them.
    ready = queue.Queue[bytes](depth)

    def send() -> None:
        while True:
            pipe.send_bytes(ready.get())

    sender = in_thread(send)
    try:
        prepare()
        for item in generator:
            ready.put(pickle.dumps(item, pickle.HIGHEST_PROTOCOL))
        ready.put(pickle.dumps(_End()))
    except Exception as error:
        ready.put(_pickle_error(error, keeps_error_type))
    sender.result()


def _pickle_error(error: Exception, keeps_type: bool) -> bytes:
    if isinstance(error, TrainingError):
        return pickle.dumps(error)
    report = f"a loader has failed.\n{traceback.format_exc()}"
    if keeps_type:
        error.add_note(report)
        # An exception that the script has defined need not survive pickling.
        with contextlib.suppress(pickle.PickleError, TypeError, AttributeError):
            pickled = pickle.dumps(error)
            pickle.loads(pickled)
            return pickled
    return pickle.dumps(RuntimeError(report))


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
