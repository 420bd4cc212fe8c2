"""Paddle, as the core sees it."""

import pickle

from paddle.base import core

from elastic.framework import Adapter


def _reseed() -> None:
    # Not paddle.seed(), which would also wake every device.
    core.default_cpu_generator().seed()


def _generator_state() -> bytes:
    return pickle.dumps(core.default_cpu_generator().get_state())


# Paddle's rank 0 always serves the store itself.
ADAPTER = Adapter(_reseed, _generator_state, serve_store=None)
