"""The job's store. It is Paddle's own, so a script may call `init_parallel_env` before or after."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Any

import paddle.distributed

from elastic import descriptors, membership
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, ByteGather, StoreByteGather
from elastic.concurrency import backoff
from elastic.errors import TrainingError
from elastic.formatting import name_ranks, seconds
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.distributed.store_client import StoreClient, StoreError

# By process, since a forked child cannot share a connection.
_stores: dict[int, "StoreClient | _OwnStore"] = {}
_joined: set[int] = set()
_opening = threading.Lock()


def rank_and_size() -> tuple[int, int]:
    member = membership.current("paddle")
    return member.rank, member.world_size


def connect(timeout: float) -> Any:
    """Every rank calls it, and waits for the others. A second call returns the same store."""
    store = _open(timeout)
    if os.getpid() not in _joined:
        try:
            _wait_for_all(store, timeout)
        except StoreError as error:
            raise ConnectionError(f"rank 0 has gone before all ranks met ({error}).") from None
        _joined.add(os.getpid())
    return store


def ranks() -> ByteGather | None:
    """For a checkpoint, if this program has joined others, by `connect` or by Paddle's means."""
    rank, size = rank_and_size()
    if size == 1 or not (os.getpid() in _stores or paddle.distributed.is_initialized()):
        return None
    if problem := _compat.problem("a checkpoint over Paddle's ranks"):
        raise CheckpointError(problem)
    try:
        return StoreByteGather(_open(DEFAULT_TIMEOUT), rank, size)
    except TimeoutError as error:
        raise CheckpointError(str(error)) from None


def _open(timeout: float) -> "StoreClient | _OwnStore":
    with _opening:
        if os.getpid() not in _stores:
            rank, size = rank_and_size()
            _stores[os.getpid()] = _reach(rank, timeout) if size > 1 else _OwnStore()
        return _stores[os.getpid()]


def _reach(rank: int, timeout: float) -> StoreClient:
    host, port = _address()
    if rank == 0:
        _serve(port)
    try:
        return StoreClient((host, port), timeout)
    except StoreError as error:
        raise TimeoutError(
            f"rank {rank} has not reached the store of rank 0, at {host}:{port}, within "
            f"{seconds(timeout)} ({error}). Every rank must call elastic.init()."
        ) from None


def _address() -> tuple[str, int]:
    """Where Paddle would look, or else where torch would."""
    get = os.environ.get
    endpoint = get("PADDLE_MASTER") or get("PADDLE_TRAINER_ENDPOINTS", "").partition(",")[0]
    host, _, port = (endpoint or f"{get('MASTER_ADDR', '')}:{get('MASTER_PORT')}").rpartition(":")
    if not (host and port.isdigit()):
        raise TrainingError(
            f"this is one of {rank_and_size()[1]} workers, but PADDLE_MASTER does not say at which "
            "HOST:PORT they meet. Start it with elastic-run or paddle.distributed.launch."
        )
    return host.strip("[]"), int(port)


def _serve(port: int) -> None:
    """Told of the other ranks, Paddle would wait for them, holding the interpreter's lock."""
    descriptors.make_room_for(rank_and_size()[1])
    alone = {"PADDLE_MASTER": f"127.0.0.1:{port}", "PADDLE_TRAINER_ID": "0"}
    with _variables(**alone, PADDLE_TRAINERS_NUM="0"):
        try:
            _compat.open_global_store()
        except Exception as error:
            why = " ".join(str(error).split())
            raise ConnectionError(
                f"rank 0 cannot open Paddle's store on port {port}: {why}"
            ) from None


def _wait_for_all(store: "StoreClient | _OwnStore", timeout: float) -> None:
    (rank, size) = rank_and_size()
    began = time.monotonic()
    # Rank 0 may be in `init_parallel_env`, which counts those who have come.
    store.add("init/", 1)
    # Counted first, so that a rank that dies in between is never awaited past the deadline.
    store.add("elastic/came", 1)
    store.set(f"elastic/came/{rank}", "")
    while store.add("elastic/came", 0) < size:
        if (waited := time.monotonic() - began) > timeout:
            absent = [other for other in range(size) if not store.check([f"elastic/came/{other}"])]
            if absent:
                raise TimeoutError(
                    f"{name_ranks(absent)} did not come within {seconds(timeout)}. Every rank must "
                    "call elastic.init()."
                )
        backoff.pause(min(max(waited / 20, 0.001), 0.05), size)
    # Or rank 0 might exit, and take the store along, while others still ask it.
    store.add("elastic/met", 1)
    while rank == 0 and store.add("elastic/met", 0) < size and time.monotonic() - began < timeout:
        time.sleep(0.001)


@contextlib.contextmanager
def _variables(**values: str) -> Iterator[None]:
    earlier = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values.keys() - earlier.keys():
            del os.environ[name]
        os.environ.update(earlier)


class _OwnStore:
    """For a job of one, which needs no port."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value

    def get(self, key: str) -> bytes:
        return self._values[key]

    def add(self, key: str, amount: int) -> int:
        with self._lock:
            self.set(key, str(total := int(self._values.get(key, 0)) + amount))
        return total

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None
