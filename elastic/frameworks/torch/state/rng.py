"""Gives snapshots access to torch's global random generators."""

import torch

from elastic.frameworks.torch.training import seeds
from elastic.runtime.recovery.state.rng import Generator


def generators(device: str | torch.device) -> dict[str, Generator]:
    """Returns the generators of the CPU and of that device, by name."""
    # A string names the device of another framework's job.
    found = seeds.generators(device if isinstance(device, torch.device) else torch.device("cpu"))
    return {f"torch/{generator.device.type}": wrap(generator) for generator in found}


def wrap(generator: torch.Generator) -> Generator:
    """Returns access to the generator's state as bytes."""
    return Generator(
        lambda: generator.get_state().numpy().tobytes(),
        lambda data: generator.set_state(torch.frombuffer(bytearray(data), dtype=torch.uint8)),
        generator.manual_seed,
    )
