"""Real text that needs no download: Python's own help topics, as bytes."""

from pydoc_data.topics import topics

import torch


def passages(length: int = 32) -> torch.Tensor:
    """One row for each sample."""
    text = bytearray("".join(topics.values()).encode())
    return torch.frombuffer(text, dtype=torch.uint8).long().unfold(0, length, length)
