"""SIGTERM to a worker in its loop, as a scheduler sends to every process, lets the step finish."""

import os
import signal
import threading
from typing import Self


class DeferredSigterm:
    def __init__(self) -> None:
        self.has_come = False
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()
        handler = signal.getsignal(signal.SIGTERM)
        # A script's own handler stays, unlike that of a loop which was left and is still held.
        earlier = getattr(handler, "__self__", None)
        if is_main and (handler is signal.SIG_DFL or isinstance(earlier, DeferredSigterm)):
            signal.signal(signal.SIGTERM, self._handle)
            self.has_come |= isinstance(earlier, DeferredSigterm) and earlier.has_come
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if self.has_come and kind is not SystemExit:
                signal.raise_signal(signal.SIGTERM)

    def _handle(self, number: int, _: object) -> None:
        self.has_come = True
        if os.getpid() != self._pid:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def ignore_unless_from_parent(_: object = None) -> None:
    """In a loader's process, which the step needs: only its worker's SIGTERM ends it."""

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
