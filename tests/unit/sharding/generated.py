"""Random layouts, and what each rank holds of one, worked out with torch alone."""

import math

import numpy as np
import torch

from elastic.sharding.grid import Grid
from elastic.sharding.layout import Flat, Layout, Split


def random_shape(rng):
    return tuple(rng.choice([0, 1, 1, 2, 3, 5, 8, 13]) for _ in range(rng.choice([0, 1, 2, 2, 3])))


def random_layout(rng, shape, world, partial=True):
    """Over some or all of the ranks, in any order."""
    ranks = rng.sample(range(world), rng.choice([world, world, rng.randint(1, world)]))
    sizes = []
    left = len(ranks)
    while left > 1 or not sizes:
        sizes.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        left //= sizes[-1]
    grid = Grid(tuple(f"a{axis}" for axis in range(len(sizes))), tuple(sizes), tuple(ranks))

    splits = []
    flat = None
    terms = []
    for axis in rng.sample(range(len(sizes)), len(sizes)):
        kind = rng.choice(["split", "split", "parts", "sizes", "flat", "partial", "replica"])
        if kind in ("split", "parts", "sizes") and shape:
            dim = rng.randrange(len(shape))
            given = {}
            if kind != "split" and all(split.dim != dim for split in splits):
                given[kind] = _divide(rng, shape[dim], sizes[axis] if kind == "sizes" else 3)
            splits.append(Split(axis, dim, **given))
        elif kind == "flat" and flat is None:
            start = rng.randrange(10)
            step = (start + math.prod(shape)) // sizes[axis] + rng.randint(1, 4)
            flat = Flat(axis, start, step)
        elif kind == "partial" and partial:
            terms.append(axis)
    return Layout(grid, tuple(splits), flat, tuple(terms))


def local_of(whole, layout, rank):
    """The rank's buffer, if every term of a partial sum were the whole."""
    at = np.unravel_index(layout.grid.ranks.index(rank), layout.grid.shape)
    places = torch.arange(whole.size).reshape(whole.shape)
    for split in layout.splits:
        index = at[split.axis]
        count = layout.grid.shape[split.axis]
        dim = split.dim
        if split.sizes:
            places = places.split(list(split.sizes), dim)[index]
        else:
            parts = places.split(list(split.parts), dim) if split.parts else [places]
            places = torch.cat([_chunk(part, count, dim, index) for part in parts], dim)
    if flat := layout.flat:
        buffer = torch.full([layout.grid.shape[flat.axis] * flat.step], -1)
        buffer[flat.start : flat.start + places.numel()] = places.flatten()
        places = buffer.view(-1, flat.step)[at[flat.axis]]
        places = places[places >= 0]
    return whole.reshape(-1)[places.flatten().numpy()].reshape(tuple(places.shape))


def _chunk(tensor, count, dim, index):
    chunks = tensor.chunk(count, dim)
    return chunks[index] if index < len(chunks) else tensor.narrow(dim, 0, 0)


def _divide(rng, length, count):
    bounds = [0, *sorted(rng.randint(0, length) for _ in range(count - 1)), length]
    return tuple(np.diff(bounds).tolist())
