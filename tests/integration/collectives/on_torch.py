"""torch's part of the conformance suite."""

import dataclasses
import functools
import itertools

import numpy as np
import torch
import torch.distributed as dist

from elastic import dtypes
from elastic.frameworks.torch.distributed.vendor import LIBRARIES

NAME = "torch"
DTYPES = list(dtypes.BY_NAME.values())
UNSIGNED = "uint16"
_REAL = dict(LIBRARIES)
_worlds = itertools.count()


@functools.cache
def _store():
    return next(dist.rendezvous("env://"))[0]


def job_store():
    return dist.PrefixStore(f"world-{next(_worlds)}", _store())


def imitate(backend, model):
    if backend in LIBRARIES:
        LIBRARIES[backend] = dataclasses.replace(
            _REAL[backend], capabilities=_REAL[model].capabilities
        )


def tensor(array, device, layout):
    shape = array.shape
    dtype = getattr(torch, dtypes.BY_NUMPY[array.dtype].name)
    room = torch.empty(2 * array.size + 3, dtype=dtype, device=device)
    if layout == "transposed" and len(shape) > 1:
        tensor = room[: array.size].view(shape[::-1]).permute(*reversed(range(len(shape))))
    elif layout == "strided":
        tensor = room[::2][: array.size].view(shape)
    else:
        tensor = room[3 * (layout == "offset") :][: array.size].view(shape)
    if array.size:
        source = torch.from_numpy(array.flatten().view(np.uint8))
        tensor.copy_(source.view(dtype).view(shape))
    return tensor


def split(whole, shapes):
    parts = whole.split_with_sizes([int(np.prod(shape)) for shape in shapes])
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]


def numbers(tensor):
    dtype = dtypes.BY_NAME[str(tensor.dtype).removeprefix("torch.")]
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype)
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().view(dtype.numpy).reshape(tensor.shape)


def sparse():
    return torch.ones(2).to_sparse()


def unusual_tensors(world, device):
    group = world.along()
    rank = world.rank
    size = world.mesh.world_size
    whole = torch.zeros([size, 3], device=device)
    total = size * (size + 1) // 2
    weight = torch.nn.Parameter(torch.full([2], rank + 1.0, device=device))
    group.all_reduce(weight)
    assert weight.tolist() == [total] * 2
    lazy = torch.full([2], (rank + 1) * 1j, device=device).conj()
    group.all_reduce(lazy)
    assert lazy.resolve_conj().tolist() == [total * -1j] * 2
    group.all_gather(whole.unbind(), torch.tensor(7.0 + rank, device=device).expand(3))
    assert whole[:, 2].tolist() == list(range(7, 7 + size))
    with torch.inference_mode():
        frozen = torch.full([2, 2], rank + 1.0, dtype=torch.float16, device=device).t()
        work = group.all_reduce(frozen, blocking=False)
    work.result()
    assert frozen.tolist() == [[total] * 2] * 2
