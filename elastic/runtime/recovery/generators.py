"""The global random generators of one rank."""

import contextlib
import importlib
import random
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from elastic.framework import FRAMEWORKS

_PYTHON = struct.Struct("<625I?d")
_NUMPY = struct.Struct("<2496si?d")


class Generator(NamedTuple):
    get: Callable[[], bytes]
    set: Callable[[bytes], object]
    seed: Callable[[int], object]


class Generators:
    def __init__(self, device: Any) -> None:
        self._all = {"random": Generator(_get_python, _set_python, random.seed)}
        # Another kind, which a script may have put in its place, has another state.
        if np.random.get_state(legacy=False)["bit_generator"] == "MT19937":
            self._all["numpy"] = Generator(_get_numpy, _set_numpy, np.random.seed)
        for name in FRAMEWORKS:
            if name in sys.modules:
                module = importlib.import_module(f"elastic.frameworks.{name}.generators")
                self._all |= module.generators(device)

    def dump(self) -> bytes:
        states = ((name, generator.get()) for name, generator in self._all.items())
        return b"".join(b"%s %d %s" % (name.encode(), len(it), it) for name, it in states)

    def digests(self) -> dict[str, int]:
        return {name: xxh3_64_intdigest(it.get()) for name, it in self._all.items()}

    def load(self, data: bytes) -> None:
        for name, state in _states_in(data).items():
            # Another release of a framework may keep another state.
            with contextlib.suppress(KeyError, RuntimeError):
                self._all[name].set(state)

    def adopt(self, data: bytes, first_digests: dict[str, int], step: int) -> None:
        """For a rank with no state of its own: `data` is another rank's.

        A generator that the script has left as rank 0's stays like the others. Any other starts
        anew, so that it does not repeat what it gave at step 0.
        """
        digests = self.digests()
        self.load(data)
        for name, digest in digests.items():
            if digest != first_digests.get(name):
                self._all[name].seed(xxh3_64_intdigest(b"%d" % step, digest) % 2**32)


def _states_in(data: bytes) -> dict[str, bytes]:
    states = {}
    while data:
        name, length, data = data.split(b" ", 2)
        states[name.decode()], data = data[: int(length)], data[int(length) :]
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
