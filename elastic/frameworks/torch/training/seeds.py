"""Seeds torch's generators, so that random numbers follow the data and not the process."""

import contextlib
from collections.abc import Iterator

import torch

from elastic.runtime.parallel import rng


def generators(device: torch.device) -> list[torch.Generator]:
    """Returns the generators of the host and of that device."""
    if device.type == "cpu":
        return [torch.default_generator]
    own = torch.get_device_module(device).default_generators[device.index]
    return [torch.default_generator, own]


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds the generators, and restores them afterwards, as if nothing had been drawn."""
    before = [(generator, generator.get_state()) for generator in generators(device)]
    reseed(seed, device)
    try:
        yield
    finally:
        for generator, state in before:
            generator.set_state(state)


def reseed(seed: int, device: torch.device) -> None:
    """Seeds the generators of the host and of that device."""
    for generator in generators(device):
        generator.manual_seed(seed)


def diverge(rank: int, device: torch.device) -> bool:
    """Gives each rank its own random numbers for sharded activations. False if it has them."""
    seed = rng.diverged(torch.default_generator.initial_seed(), rank)
    if seed is not None:
        reseed(seed, device)
    return seed is not None


def converge(device: torch.device) -> None:
    """Gives them all the same numbers again, where activations are replicated again."""
    seed = rng.converged(torch.default_generator.initial_seed())
    if seed is not None:
        reseed(seed, device)
