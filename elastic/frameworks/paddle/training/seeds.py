"""Random state that follows the data and the mesh, and not the process."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from elastic.frameworks.paddle import _compat, devices


@functools.cache
def generators(device: str) -> dict[str, Any]:
    """By the kind of device. Not through `paddle.seed`, which would wake every device."""
    kind, index = devices.parse(device)
    found = {"cpu": _compat.cpu_generator()}
    if kind != "cpu":
        found[kind] = _compat.device_generator(kind, index or 0)
    return found


@contextlib.contextmanager
def seeded(seed: int, device: str) -> Iterator[None]:
    """The script's own stream goes on afterwards as if nothing had been drawn."""
    before = [(generator, generator.get_state()) for generator in generators(device).values()]
    reseed(seed, device)
    try:
        yield
    finally:
        for generator, state in before:
            generator.set_state(state)


def reseed(seed: int, device: str) -> None:
    for generator in generators(device).values():
        generator.manual_seed(seed)
