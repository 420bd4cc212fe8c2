"""One rank of a timed all-reduce. It is run by its path, and with torch needs nothing of ours."""

import importlib
import json
import os
import sys
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

# It begins small and grows, so that a slow link is soon done, and a fast one is filled.
_FIRST_BYTES = 256 << 10
_MOST_BYTES = 16 << 20
_MOST_ON_A_DEVICE = 256 << 20
_LONG_ENOUGH = 0.15
_TRIES = 3
_DEVICES = {"nccl": "cuda", "xccl": "xpu", "gloo": "cpu"}


class Library(NamedTuple):
    # A float32 tensor of that length and value.
    full: Callable[[int, float], Any]
    # With "sum" or "max". It has finished when it returns.
    all_reduce: Callable[[Any, str], None]
    most_bytes: int


def measure(library: Library, size: int) -> float:
    """The bus bandwidth, which is what each link carries and so does not depend on the size."""

    def slowest(seconds: float) -> float:
        library.all_reduce(value := library.full(1, seconds), "max")
        return float(value[0])

    def timed(nbytes: int) -> float:
        tensor = library.full(nbytes // 4, 1.0)
        slowest(0.0)
        began = time.perf_counter()
        library.all_reduce(tensor, "sum")
        took = time.perf_counter() - began
        if not bool((tensor == size).all()):
            raise ArithmeticError("the sum is wrong, so a device or a link corrupts data")
        return slowest(took)

    # The first call connects.
    timed(nbytes := _FIRST_BYTES)
    while timed(nbytes) < _LONG_ENOUGH and nbytes < library.most_bytes:
        nbytes *= 4
    return nbytes * 2 * (size - 1) / size / min(timed(nbytes) for _ in range(_TRIES))


def with_torch(backend: str, timeout: float) -> Library:
    torch, dist = map(importlib.import_module, ("torch", "torch.distributed"))
    kind = _DEVICES[backend]
    device = torch.device(kind) if kind == "cpu" else torch.device(kind, _number("LOCAL_RANK"))
    module = getattr(torch, kind)
    module.set_device(device)
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))

    def all_reduce(tensor: Any, op: str) -> None:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()))
        module.synchronize()

    return Library(
        lambda length, value: torch.full((length,), value, dtype=torch.float32, device=device),
        all_reduce,
        _MOST_BYTES if kind == "cpu" else _MOST_ON_A_DEVICE,
    )


def with_grpc(name: str, store: Any, timeout: float) -> Library:
    import numpy as np

    from elastic.collectives.grpc.group import GrpcGroup
    from elastic.collectives.grpc.settings import read_security
    from elastic.net.rpc import AgentAddress, dial_peer

    line = dial_peer(AgentAddress(*store), read_security(os.environ))

    class Store:
        def set(self, key: str, value: str) -> None:
            line.ask("set", key=key, value=value)

        def check(self, keys: list[str]) -> bool:
            return line.ask("get", key=keys[0])["value"] is not None

        def get(self, key: str) -> bytes:
            return str(line.ask("get", key=key)["value"]).encode()

    group = GrpcGroup(name, range(_number("WORLD_SIZE")), _number("RANK"), Store(), timeout)

    def all_reduce(tensor: Any, op: Any) -> None:
        group.all_reduce(tensor, op=op)

    return Library(
        lambda length, value: np.full(length, value, np.float32), all_reduce, _MOST_BYTES
    )


def _number(variable: str) -> int:
    return int(os.environ[variable])


def main(backend: str, name: str, store: Any, timeout: float) -> None:
    try:
        is_ours = backend == "grpc"
        library = with_grpc(name, store, timeout) if is_ours else with_torch(backend, timeout)
        print(json.dumps({"speed": measure(library, _number("WORLD_SIZE"))}), flush=True)
    except Exception as error:
        words = " ".join(str(error).split())[:300].rstrip(".")
        print(json.dumps({"trouble": f"{type(error).__name__}: {words}"}), flush=True)
        os._exit(1)
    if not is_ours:
        importlib.import_module("torch.distributed").destroy_process_group()


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
