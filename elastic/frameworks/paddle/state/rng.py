"""Gives snapshots access to Paddle's global random generators, and to those of fleet."""

import json
from typing import Any
from urllib.parse import quote

import paddle
from xxhash import xxh32_intdigest

from elastic.frameworks.paddle import _compat, devices
from elastic.frameworks.paddle.training import seeds
from elastic.runtime.recovery.state.rng import Generator

# For each seed that a restart has given a state of fleet's tracker, the one that the script gave.
_scripts_seeds: dict[int, int] = {}


def generators(device: object) -> dict[str, Generator]:
    """Returns the generators of the CPU and of that device, by name."""
    if not _compat.has(_compat.CPU_GENERATOR):
        # The job is another framework's, or `elastic.init` would have refused.
        return {}
    # What is no string is the device of another framework's job.
    device = device if isinstance(device, str) else "cpu"
    by_kind = seeds.generators(device)
    found = {f"paddle/{kind}": _wrapped(generator) for kind, generator in by_kind.items()}
    # Fleet's tracker switches the current device's generator between several states.
    tracked = _tracker().states_
    if tracked and paddle.device.get_device() == device:
        kind, _ = devices.parse(device)
        for name in tracked:
            found[f"paddle/fleet/{quote(name)}"] = _tracked(name, by_kind[kind])
    return found


def _tracker() -> Any:
    fleet: Any = paddle.distributed.fleet
    return fleet.meta_parallel.get_rng_state_tracker()


def _tracked(name: str, generator: Any) -> Generator:
    """Wraps a state of fleet's tracker, whose seed says which ranks must draw the same numbers.

    So it is restored only on the same seed and `mp` degree, and any new seed follows from that one.
    """
    tracker = _tracker()
    degree = len(_compat.model_parallel_ranks() or ())

    def scripts_seed() -> int:
        seed: int = generator.initial_seed()
        return _scripts_seeds.get(seed, seed)

    def origin() -> bytes:
        return b"%d/%d" % (scripts_seed(), degree)

    def get_state() -> bytes:
        with tracker.rng_state(name):
            return origin() + b" " + _dump(generator.get_state())

    def set_state(data: bytes) -> None:
        saved_origin, state = data.split(b" ", 1)
        with tracker.rng_state(name):
            if saved_origin != origin():
                raise ValueError("it is of another seed or mp degree")
            seed = scripts_seed()
            generator.set_state(_load(state))
            _scripts_seeds[generator.initial_seed()] = seed

    def seed_at_step(step: int) -> None:
        with tracker.rng_state(name):
            seed = scripts_seed()
            generator.manual_seed(xxh32_intdigest(b"%d %d" % (seed, step)))
            _scripts_seeds[generator.initial_seed()] = seed

    return Generator(
        get_state, set_state, seed=lambda _: None, is_of_model=True, seed_at_step=seed_at_step
    )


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
