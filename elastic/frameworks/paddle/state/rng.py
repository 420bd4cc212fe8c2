"""Gives snapshots access to Paddle's global random generators."""

import json
from typing import Any

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.training import seeds
from elastic.runtime.recovery.state.rng import Generator


def generators(device: object) -> dict[str, Generator]:
    """Returns the generators of the CPU and of that device, by name."""
    if not _compat.has(_compat.CPU_GENERATOR):
        # The job is another framework's, or `elastic.init` would have refused.
        return {}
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
    """Returns JSON. With a pickle, a checkpoint from elsewhere could run any code."""
    return json.dumps(state.__getstate__()).encode()


def _load(data: bytes) -> Any:
    return _compat.generator_state(json.loads(data))
