"""Paddle's global random generators, as a snapshot sees them."""

import json
from typing import Any

from paddle.base import core

from elastic.frameworks.paddle.training import seeds
from elastic.runtime.recovery.generators import Generator

_core: Any = core


def generators(device: object) -> dict[str, Generator]:
    # What is no string is the device of another framework's job.
    found = seeds.generators(device if isinstance(device, str) else "cpu")
    return {f"paddle/{kind}": _wrapped(generator) for kind, generator in found.items()}


def _wrapped(generator: Any) -> Generator:
    return Generator(
        lambda: _dump(generator.get_state()),
        lambda data: generator.set_state(_load(data)),
        generator.manual_seed,
    )


def _dump(state: Any) -> bytes:
    """Not a pickle, which a checkpoint from elsewhere could make run any code."""
    return json.dumps(state.__getstate__()).encode()


def _load(data: bytes) -> Any:
    state = _core.GeneratorState.__new__(_core.GeneratorState)
    state.__setstate__(tuple(json.loads(data)))
    return state
