"""The job's store. It is Paddle's own, so a script may call `init_parallel_env` before or after."""

import os
import threading
import time

import paddle.distributed

from elastic import descriptors, membership
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, ByteGather, StoreByteGather
from elastic.collectives.store import Store, missing_keys
from elastic.concurrency.backoff import Backoff, wait_until
from elastic.errors import TrainingError
from elastic.formatting import name_ranks, seconds
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.distributed import store_server
from elastic.frameworks.paddle.distributed.store_client import StoreClient, StoreError

# By process, since a forked child cannot share a connection.
_stores: dict[int, Store] = {}
_joined: set[int] = set()
_opening = threading.Lock()


def rank_and_size() -> tuple[int, int]:
    """Returns this worker's rank and the world size, from Paddle's variables or else torch's."""
    member = membership.current("paddle")
    return member.rank, member.world_size


def connect(timeout: float) -> Store:
    """Returns the job's store, once every rank has called this. A second call does not wait."""
    store = _open(timeout)
    if os.getpid() not in _joined:
        try:
            _wait_for_all(store, timeout)
        except StoreError as error:
            raise ConnectionError(f"rank 0 has gone before all ranks met ({error}).") from None
        _joined.add(os.getpid())
    return store


def ranks() -> ByteGather | None:
    """Returns a checkpoint's way to the other ranks, if this program has joined them.

    It may have done so by `connect`, or by Paddle's own means.
    """
    rank, size = rank_and_size()
    if size == 1 or not (os.getpid() in _stores or paddle.distributed.is_initialized()):
        return None
    problem = _compat.problem("a checkpoint over Paddle's ranks")
    if problem:
        raise CheckpointError(problem)
    try:
        return StoreByteGather(_open(DEFAULT_TIMEOUT), rank, size)
    except TimeoutError as error:
        raise CheckpointError(str(error)) from None


def _open(timeout: float) -> Store:
    with _opening:
        if os.getpid() not in _stores:
            rank, size = rank_and_size()
            _stores[os.getpid()] = (
                _connect_to_rank_zero(rank, timeout) if size > 1 else _LocalStore()
            )
        return _stores[os.getpid()]


def _connect_to_rank_zero(rank: int, timeout: float) -> StoreClient:
    host, port = _address()
    if rank == 0:
        _serve(host, port)
    try:
        return StoreClient((host, port), timeout)
    except StoreError as error:
        raise TimeoutError(
            f"rank {rank} has not reached the store of rank 0, at {host}:{port}, within "
            f"{seconds(timeout)} ({error}). Every rank must call elastic.init()."
        ) from None


def _address() -> tuple[str, int]:
    """Returns the store's address: where Paddle would look, or else where torch would."""
    get = os.environ.get
    endpoint = get("PADDLE_MASTER") or get("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]
    if not endpoint:
        endpoint = f"{get('MASTER_ADDR', '')}:{get('MASTER_PORT')}"
    host, _, port = endpoint.rpartition(":")
    if not (host and port.isdigit()):
        raise TrainingError(
            f"this is one of {rank_and_size()[1]} workers, but PADDLE_MASTER does not say at which "
            "HOST:PORT they meet. Start it with elastic-run or paddle.distributed.launch."
        )
    return host.strip("[]"), int(port)


def _serve(host: str, port: int) -> None:
    """Starts Paddle's global store, on rank 0."""
    descriptors.make_room_for(rank_and_size()[1])
    try:
        store_server.serve(host, port, _compat.open_global_store)
    except Exception as error:
        # Paddle's C++ errors arrive as several types.
        reason = " ".join(str(error).split())
        raise ConnectionError(
            f"rank 0 cannot open Paddle's store on port {port}: {reason}"
        ) from None


def _wait_for_all(store: Store, timeout: float) -> None:
    rank, size = rank_and_size()
    deadline = time.monotonic() + timeout
    # Rank 0 may be in `init_parallel_env`, which counts those who have come.
    store.add("init/", 1)
    # Counted first, so that a rank that dies in between is never awaited past the deadline.
    store.add("elastic/came", 1)
    store.set(f"elastic/came/{rank}", "")
    backoff = Backoff(growth=1.05, pollers=size)
    while store.add("elastic/came", 0) < size:
        if time.monotonic() > deadline:
            absent = missing_keys(store.check, [f"elastic/came/{other}" for other in range(size)])
            if absent:
                raise TimeoutError(
                    f"{name_ranks(absent)} did not come within {seconds(timeout)}. Every rank must "
                    "call elastic.init()."
                )
        backoff.sleep()
    # Or rank 0 might exit, and take the store along, while others still ask it.
    store.add("elastic/met", 1)
    if rank == 0:
        wait_until(lambda: store.add("elastic/met", 0) >= size, deadline - time.monotonic())


class _LocalStore:
    """The store of a job of one worker, which needs no port."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        with self._lock:
            total = int(self._values.get(key, 0)) + amount
            self.set(key, str(total))
        return total

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None
