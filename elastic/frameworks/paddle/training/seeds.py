"""Seeds Paddle's generators, so that random numbers follow the data and not the process."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from elastic.frameworks.paddle import _compat, devices


@functools.cache
def generators(device: str) -> dict[str, Any]:
    """Returns the generators of the host and of that device, by the kind of device.

    `paddle.seed` would not do, since it wakes every device.
    """
    kind, index = devices.parse(device)
    found = {"cpu": _compat.cpu_generator()}
    if kind != "cpu":
        found[kind] = _compat.device_generator(kind, index or 0)
    return found


@contextlib.contextmanager
def seeded(seed: int, device: str) -> Iterator[None]:
    """Seeds the generators, and restores them afterwards, as if nothing had been drawn."""
    before = [(generator, generator.get_state()) for generator in generators(device).values()]
    reseed(seed, device)
    try:
        yield
    finally:
        for generator, state in before:
            generator.set_state(state)


def reseed(seed: int, device: str) -> None:
    """Seeds the generators of the host and of that device."""
    for generator in generators(device).values():
        generator.manual_seed(seed)
