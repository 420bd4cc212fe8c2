"""Ranks as threads, for tests that need many worlds, and comparing states bit for bit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from elastic.checkpoint.loading import load_on
from elastic.checkpoint.saving import SaveOperation
from elastic.checkpoint.state.tensors import Sharded
from elastic.checkpoint.storage.filesystem import storage_path
from tests.support.cluster import DEADLINE


class _ThreadRanks:
    def __init__(self, rank, board, barrier):
        self.rank = rank
        self.size = len(board)
        self._board = board
        self._barrier = barrier

    def all_gather(self, data, timeout):
        self._board[self.rank] = data
        self._barrier.wait(DEADLINE)
        gathered = list(self._board)
        self._barrier.wait(DEADLINE)
        return gathered


def on_ranks(size, work):
    """Each rank's result, or its exception."""
    board = [b""] * size
    barrier = threading.Barrier(size)
    with ThreadPoolExecutor(size) as pool:
        runs = [pool.submit(work, _ThreadRanks(rank, board, barrier)) for rank in range(size)]
    return [run.exception() or run.result() for run in runs]


def try_saving(states, path):
    return on_ranks(
        len(states), lambda r: SaveOperation(states[r.rank], storage_path(path), r).finish()
    )


def save_all(states, path):
    for error in filter(None, try_saving(states, path)):
        raise error


def load_all(path, states, **options):
    results = on_ranks(
        len(states), lambda r: load_on(r, storage_path(path), states[r.rank], **options)
    )
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def fingerprint(value):
    """Equal only for the same types, dtypes, shapes and bits."""
    if isinstance(value, Sharded):
        return fingerprint(value.local)
    if isinstance(value, np.ndarray | np.generic):
        return type(value), str(value.dtype), value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), {repr(key): fingerprint(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return type(value), [fingerprint(item) for item in value]
    return type(value), value if isinstance(value, set) else repr(value)


def random_array(rng, shape, dtype):
    """Of random bits, so with NaNs of every payload."""
    dtype = np.dtype(dtype)
    count = int(np.prod(shape))
    data = np.frombuffer(bytearray(rng.randbytes(count * dtype.itemsize)), np.uint8)
    return (data % 2 if dtype == np.bool_ else data).view(dtype).reshape(shape)


def flip_a_bit(file, offset, bit=0):
    data = bytearray(file.read_bytes())
    data[offset] ^= 1 << bit
    file.write_bytes(data)
