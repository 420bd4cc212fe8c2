"""Order on a device. `torch.cpu` has streams and events that do nothing, so gloo runs this too."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

Stream: TypeAlias = Any
Event: TypeAlias = Any


class Streams:
    def __init__(self, device: torch.device) -> None:
        self._module: Any = getattr(torch, device.type)
        # Without an index it would mean another device on each thread.
        if device.type == "cpu":
            device = torch.device("cpu")
        elif device.index is None:
            device = torch.device(device.type, self._module.current_device())
        self.device = device

    def current(self) -> Stream:
        return self._module.current_stream(self.device)

    def mark(self) -> Event:
        """Behind all that the current stream has been given."""
        event = self._module.Event()
        event.record(self.current())
        return event

    def follow(self, event: Event) -> None:
        event.wait(self.current())

    def drain(self, check: Callable[[], None]) -> None:
        """Polls, since nothing could end a `synchronize`."""
        event, began = self.mark(), time.monotonic()
        while not event.query():
            check()
            time.sleep(min((time.monotonic() - began) / 10, 0.01))

    @contextlib.contextmanager
    def back_on(self, stream: Stream) -> Iterator[None]:
        """A buffer is safe to use and free on the stream that made it. The caller's follows."""
        with self._module.stream(stream), torch.inference_mode():
            yield
        if stream != self.current():
            self.current().wait_stream(stream)

    @contextlib.contextmanager
    def aside(self, stream: Stream | None) -> Iterator[Stream]:
        """For a thread of our own, which must not hold up the caller's stream."""
        self._module.set_device(self.device)
        stream = self._module.Stream() if stream is None else stream
        with self._module.stream(stream), torch.inference_mode():
            yield stream
