"""Saves and restores the global random generators of one rank."""

import json
import logging
import random
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from xxhash import xxh3_64_intdigest

from elastic.framework import imported_plugins
from elastic.runtime.data.loaders import state as positions

log = logging.getLogger(__name__)

_LOADERS = "loaders"
_SEEDS = 2**32
# The Mersenne Twister's words and position, and a cached Gaussian. Checkpoints hold these layouts.
_PYTHON = struct.Struct("<625I?d")
_NUMPY = struct.Struct("<2496si?d")


class Generator(NamedTuple):
    """Reads, writes and seeds one random generator."""

    get: Callable[[], bytes]
    set: Callable[[bytes], object]
    seed: Callable[[int], object]
    # Whether only the model draws from it. A loader's process may have no way to reach it.
    is_of_model: bool = False
    # Takes the place of `seed` if ranks that were seeded alike must stay so. It is given the step.
    seed_at_step: Callable[[int], object] | None = None


class RngPlugin(Protocol):
    """What the random state asks of a framework's plugin."""

    def global_generators(self, device: Any) -> dict[str, Generator]:
        """Returns the framework's generators for the host and that device, by name."""


def global_generators(device: Any) -> dict[str, Generator]:
    """Returns those of Python, NumPy and the imported frameworks, by name."""
    found = {"random": Generator(_get_python, _set_python, random.seed)}
    # A script may have put another kind in its place, which has another state.
    kind = np.random.get_state(legacy=False)["bit_generator"]
    if kind == "MT19937":
        found["numpy"] = Generator(_get_numpy, _set_numpy, np.random.seed)
    else:
        found[f"numpy/{kind}"] = Generator(_get_any_numpy, _set_any_numpy, np.random.seed)
    for plugin in imported_plugins():
        found |= cast(RngPlugin, plugin).global_generators(device)
    return found


class RngState:
    """The global generators, and the positions of the loaders whose shuffles draw from them."""

    def __init__(self, device: Any) -> None:
        self._generators = global_generators(device)

    def dump(self) -> bytes:
        """Returns all their states, each after its name and length."""
        states = [(name, generator.get()) for name, generator in self._generators.items()]
        states.append((_LOADERS, positions.dump()))
        return b"".join(b"%s %d %s" % (name.encode(), len(state), state) for name, state in states)

    def digests(self) -> dict[str, int]:
        """Returns a hash of each generator's state, by which ranks compare their seeds."""
        return {
            name: xxh3_64_intdigest(generator.get()) for name, generator in self._generators.items()
        }

    def load(self, data: bytes, step: int = 0) -> None:
        """Restores a `dump`. A generator that cannot be gets a new seed, not to repeat step 0."""
        states = _states_in(data)
        loaders = states.pop(_LOADERS, None)
        if loaders:
            positions.load(loaders)
        failures = {name: "none was saved" for name in self._generators if name not in states}
        for name, state in states.items():
            if name not in self._generators:
                log.warning("the saved generator %s is left out: this process has none", name)
                continue
            try:
                self._generators[name].set(state)
            except (RuntimeError, ValueError, TypeError, struct.error) as error:
                # Another release of a framework may keep another state.
                failures[name] = str(error)
        for name, why in failures.items():
            generator = self._generators[name]
            if generator.seed_at_step:
                generator.seed_at_step(step)
                continue
            generator.seed(xxh3_64_intdigest(name.encode() + data) % _SEEDS)
            log.warning("the generator %s cannot be restored, so it gets a new seed: %s", name, why)

    def adopt(self, data: bytes, own_digests: dict[str, int], step: int) -> None:
        """Restores another rank's `dump`, on a rank that has none of its own.

        `own_digests` has the generators that the script had seeded unlike rank 0's. Those start
        anew, so that they do not repeat what they gave at step 0. The rest stay like the others.
        """
        self.load(data, step)
        for name, digest in own_digests.items():
            self._generators[name].seed(xxh3_64_intdigest(b"%d" % step, digest) % _SEEDS)


def _states_in(data: bytes) -> dict[str, bytes]:
    states = {}
    while data:
        name, length, data = data.split(b" ", 2)
        states[name.decode()] = data[: int(length)]
        data = data[int(length) :]
    return states


def _get_python() -> bytes:
    _, words, gauss = random.getstate()
    return _PYTHON.pack(*words, gauss is not None, gauss or 0.0)


def _set_python(data: bytes) -> None:
    *words, has_gauss, gauss = _PYTHON.unpack(data)
    random.setstate((3, tuple(words), gauss if has_gauss else None))


def _get_numpy() -> bytes:
    state: Any = np.random.get_state()
    return _NUMPY.pack(state[1].tobytes(), *state[2:])


def _set_numpy(data: bytes) -> None:
    key, position, has_gauss, gauss = _NUMPY.unpack(data)
    np.random.set_state(("MT19937", np.frombuffer(key, np.uint32), position, has_gauss, gauss))


def _get_any_numpy() -> bytes:
    return json.dumps(np.random.get_state(legacy=False), default=np.ndarray.tolist).encode()


def _set_any_numpy(data: bytes) -> None:
    np.random.set_state(json.loads(data))
