"""Draws a large tensor's random values on several threads, where torch would use one.

Each block has a generator of its own, so the values do not depend on the number of threads. A
device would be faster still, but its values depend on its model, and a restart may get another.
"""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

from elastic import membership
from elastic.frameworks.torch import _compat

Result = TypeVar("Result")

# Changing either changes the values.
_LEAST_BLOCK = 1 << 18
_MOST_BLOCKS = 32


def is_large(tensor: Tensor) -> bool:
    """Whether it has several blocks."""
    return tensor.numel() >= 2 * _LEAST_BLOCK


def map_blocks(work: Callable[[int, Tensor], Result], tensor: Tensor) -> list[Result]:
    """Calls `work` with each block's number and elements, on this rank's share of the cores."""
    if not (is_large(tensor) and tensor.is_contiguous()):
        return [work(0, tensor.detach())]
    blocks = tensor.detach().view(-1).chunk(min(tensor.numel() // _LEAST_BLOCK, _MOST_BLOCKS))
    cores = len(os.sched_getaffinity(0)) // (membership.current().local_world_size or 1)
    with ThreadPoolExecutor(max(cores, 1)) as pool:
        return list(pool.map(work, range(len(blocks)), blocks))


def drawing_in_blocks() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which `normal_` and `uniform_` use the threads."""
    return _compat.around_operators(_run)


def _run(operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    draws = operator in (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)
    if not (draws and arguments[0].is_cpu and is_large(arguments[0])):
        return operator(*arguments, **keywords)
    if keywords.get("generator") is not None:
        return operator(*arguments, **keywords)
    tensor, *bounds = arguments
    # The CPU's generator keeps only 32 bits of a seed.
    seed = int(torch.randint(2**31, (), device="cpu"))

    def draw(number: int, block: Tensor) -> None:
        operator(block, *bounds, generator=torch.Generator("cpu").manual_seed(seed + number))

    map_blocks(draw, tensor)
    return tensor
