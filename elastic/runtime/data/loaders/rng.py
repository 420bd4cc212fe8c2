"""Saves and restores, as text, the random generators that a shuffle may draw from."""

import base64
import contextlib
import json
import random
from collections.abc import Iterator, Sequence

import numpy as np

from elastic.runtime.recovery.state.rng import Generator, global_generators


def host_generators() -> list[Generator]:
    """Returns the global generators of Python, NumPy and the framework's CPU."""
    generators = global_generators("cpu").values()
    return [generator for generator in generators if not generator.is_of_model]


def wrap(value: object) -> Generator | None:
    """Returns access to the state of a generator of Python's or NumPy's, and else None."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return _wrap_python(value)
    if isinstance(value, np.random.RandomState):
        return Generator(
            lambda: _as_json(value.get_state(legacy=False)),
            lambda data: value.set_state(json.loads(data)),
            value.seed,
        )
    if isinstance(value, np.random.Generator):
        return Generator(
            lambda: _as_json(value.bit_generator.state),
            lambda data: setattr(value.bit_generator, "state", json.loads(data)),
            lambda _: None,
        )
    return None


def capture(generators: Sequence[Generator]) -> list[str]:
    """Returns the generators' states."""
    return [base64.b64encode(generator.get()).decode() for generator in generators]


def restore(generators: Sequence[Generator], states: Sequence[str]) -> None:
    """Sets the states, unless they are of other generators, as after an edit of the script."""
    if len(generators) == len(states):
        for generator, state in zip(generators, states, strict=True):
            generator.set(base64.b64decode(state))


@contextlib.contextmanager
def kept(generators: Sequence[Generator]) -> Iterator[None]:
    """Restores the generators afterwards, as if nothing had been drawn."""
    before = capture(generators)
    try:
        yield
    finally:
        restore(generators, before)


@contextlib.contextmanager
def globals_seeded(seed: int) -> Iterator[None]:
    """Seeds all global generators on the host, and restores them afterwards."""
    generators = host_generators()
    with kept(generators):
        for generator in generators:
            generator.seed(seed % 2**32)
        yield


def _wrap_python(generator: random.Random) -> Generator:
    def set_state(data: bytes) -> None:
        version, words, gauss = json.loads(data)
        generator.setstate((version, tuple(words), gauss))

    return Generator(lambda: _as_json(generator.getstate()), set_state, generator.seed)


def _as_json(state: object) -> bytes:
    return json.dumps(state, default=np.ndarray.tolist).encode()
