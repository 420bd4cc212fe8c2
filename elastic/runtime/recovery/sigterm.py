"""Lets a worker finish its step after a SIGTERM, which a scheduler sends to every process."""

import os
import signal
import threading
from typing import Self


class DeferredSigterm:
    """Only notes a SIGTERM while it is entered, and raises it again on the way out."""

    def __init__(self) -> None:
        self.is_received = False
        self._pid = os.getpid()

    def __enter__(self) -> Self:
        is_main = threading.current_thread() is threading.main_thread()
        handler = signal.getsignal(signal.SIGTERM)
        # A script's own handler stays, unlike that of a loop which was left and is still held.
        earlier = getattr(handler, "__self__", None)
        if is_main and (handler is signal.SIG_DFL or isinstance(earlier, DeferredSigterm)):
            signal.signal(signal.SIGTERM, self._handle)
            self.is_received |= isinstance(earlier, DeferredSigterm) and earlier.is_received
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGTERM) == self._handle:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            if self.is_received and kind is not SystemExit:
                signal.raise_signal(signal.SIGTERM)

    def _handle(self, number: int, _: object) -> None:
        self.is_received = True
        # A forked child has inherited the handler, and has no step to finish.
        if os.getpid() != self._pid:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def ignore_unless_from_parent(_: object = None) -> None:
    """Keeps a loader's process, which the step needs, alive until its worker sends SIGTERM."""

    def wait() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    threading.Thread(target=wait, daemon=True).start()
