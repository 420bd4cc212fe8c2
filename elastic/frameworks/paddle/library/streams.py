"""Order on a device, where all of a process's threads share one current stream.

That stream is put behind a call only once the call is done. Or a message that another thread has
yet to launch would wait behind it, while the call's peers wait for the message.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import paddle

from elastic.collectives.library.kit import Check, Event, Stream
from elastic.frameworks.paddle import devices


class Streams:
    def __init__(self, device: str, has_streams: bool) -> None:
        self._device, self._has_streams = device, has_streams

    def current(self) -> Stream:
        return None

    def mark(self) -> Event:
        return None

    def follow(self, event: Event) -> None:
        pass

    def follow_task(self, task: Any, check: Check) -> None:
        began = time.monotonic()
        while not task.is_completed():
            check()
            time.sleep(min((time.monotonic() - began) / 10, 0.01))
        task.wait()

    def drain(self, check: Check) -> None:
        # A library with streams of its own has been waited for already.
        if not self._has_streams:
            paddle.device.current_stream(devices.place_of(self._device)).synchronize()

    @contextlib.contextmanager
    def unrecorded(self) -> Iterator[None]:
        is_mixed = paddle.amp.is_autocast_enabled()
        with paddle.amp.auto_cast(False) if is_mixed else contextlib.nullcontext():
            yield

    def back_on(self, stream: Stream) -> contextlib.AbstractContextManager[None]:
        return self.unrecorded()

    def aside(self, stream: Stream | None) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()
