"""Order on a device. `torch.cpu` has streams and events that do nothing, so gloo runs this too."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch

from elastic.collectives.library.kit import Check, Event, Stream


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
        event = self._module.Event()
        event.record(self.current())
        return event

    def follow(self, event: Event) -> None:
        event.wait(self.current())

    def follow_task(self, task: Any, check: Check) -> None:
        task.wait()

    def unrecorded(self) -> contextlib.AbstractContextManager[object]:
        return torch.inference_mode()

    def drain(self, check: Check) -> None:
        """Polls, since nothing could end a `synchronize`."""
        event, began = self.mark(), time.monotonic()
        while not event.query():
            check()
            time.sleep(min((time.monotonic() - began) / 10, 0.01))

    @contextlib.contextmanager
    def back_on(self, stream: Stream) -> Iterator[None]:
        with self._module.stream(stream), torch.inference_mode():
            yield
        if stream != self.current():
            self.current().wait_stream(stream)

    @contextlib.contextmanager
    def aside(self, stream: Stream | None) -> Iterator[Stream]:
        self._module.set_device(self.device)
        stream = self._module.Stream() if stream is None else stream
        with self._module.stream(stream), torch.inference_mode():
            yield stream
