"""Comparing what we read of other programs' files with what torch holds, and damaging them."""

import random
from contextlib import ExitStack

import numpy as np
import torch

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.dtypes import BY_NAME


def random_tensor(*shape, dtype="float32", seed=0):
    """Of random bits, so with NaNs of every payload."""
    size = int(np.prod(shape)) * BY_NAME[dtype].size
    bound = 2 if dtype == "bool" else 256
    data = np.random.default_rng([seed, *shape]).integers(bound, size=size, dtype=np.uint8)
    if not size:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.from_numpy(data).view(getattr(torch, dtype)).reshape(shape).clone()


def as_array(tensor):
    dense = (
        tensor.detach().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    )
    data = bytes(dense.untyped_storage())
    dtype = BY_NAME[str(tensor.dtype).removeprefix("torch.")]
    return np.frombuffer(data, dtype.numpy).reshape(tuple(tensor.shape))


def lazy(value, seen=None):
    """The same state, with our tensors for torch's."""
    seen = {} if seen is None else seen
    if isinstance(value, torch.Tensor):
        return seen.setdefault(id(value), LazyTensor.of_array(as_array(value)))
    if isinstance(value, dict):
        return type(value)({key: lazy(child, seen) for key, child in value.items()})
    if isinstance(value, list | tuple):
        return type(value)(lazy(child, seen) for child in value)
    return value


def bits(value):
    """Equal only for the same nesting, keys, types, dtypes, shapes and bits."""
    if isinstance(value, torch.Tensor | LazyTensor):
        array = value.array() if isinstance(value, LazyTensor) else as_array(value)
        return str(array.dtype), array.shape, array.tobytes()
    if isinstance(value, dict):
        return {key: bits(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(bits, value))
    return value if isinstance(value, set) else repr(value)


def read_bits(module, source):
    with ExitStack() as opened:
        return bits(module.read(storage_path(source), opened))


def write(module, state, destination):
    return module.write(state, storage_path(destination), lambda _: None)


def truncations(data, count):
    sizes = random.Random(len(data)).sample(range(len(data)), count)
    return (data[:size] for size in [0, 1, len(data) - 1, *sizes])


def flips(data, count, start=0, stop=None):
    rng = random.Random(len(data))
    for _ in range(count):
        changed = bytearray(data)
        changed[rng.randrange(start, stop or len(data))] ^= 1 << rng.randrange(8)
        yield bytes(changed)


def outcomes(module, source, file, versions):
    """What is read, or the error, with each version of one file."""
    sound = file.read_bytes()
    found = []
    for version in versions:
        file.write_bytes(version)
        try:
            found.append(read_bits(module, source))
        except CheckpointError as error:
            found.append(error)
    file.write_bytes(sound)
    return found


def names(outcome, file):
    return isinstance(outcome, CheckpointError) and str(file) in str(outcome)


class Trap:
    """Unpickling it creates a file."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")
