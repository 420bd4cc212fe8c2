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


class Backend(NamedTuple):
    """What `measure` needs of torch or of our own collectives, whatever their tensors are."""

    # A float32 tensor of that length and value.
    full: Callable[[int, float], Any]
    # With "sum" or "max". It has finished when it returns.
    all_reduce: Callable[[Any, str], None]
    most_bytes: int


def measure(collectives: Backend, size: int) -> float:
    """Measures the bus bandwidth: what each link carries, which does not depend on the size."""

    def slowest(seconds: float) -> float:
        value = collectives.full(1, seconds)
        collectives.all_reduce(value, "max")
        return float(value[0])

    def timed(nbytes: int) -> float:
        tensor = collectives.full(nbytes // 4, 1.0)
        slowest(0.0)
        began = time.perf_counter()
        collectives.all_reduce(tensor, "sum")
        took = time.perf_counter() - began
        if not bool((tensor == size).all()):
            raise ArithmeticError("the sum is wrong, so a device or a link corrupts data")
        return slowest(took)

    nbytes = _FIRST_BYTES
    # The first call connects.
    timed(nbytes)
    while timed(nbytes) < _LONG_ENOUGH and nbytes < collectives.most_bytes:
        nbytes *= 4
    return nbytes * 2 * (size - 1) / size / min(timed(nbytes) for _ in range(_TRIES))


def _init_torch(backend: str, timeout: float) -> Backend:
    torch, dist = map(importlib.import_module, ("torch", "torch.distributed"))
    kind = _DEVICES[backend]
    device = torch.device(kind if kind == "cpu" else f"{kind}:{os.environ['LOCAL_RANK']}")
    module = getattr(torch, kind)
    module.set_device(device)
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout))

    def all_reduce(tensor: Any, op: str) -> None:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op.upper()))
        module.synchronize()

    return Backend(
        lambda length, value: torch.full((length,), value, dtype=torch.float32, device=device),
        all_reduce,
        _MOST_BYTES if kind == "cpu" else _MOST_ON_A_DEVICE,
    )


def _init_grpc(name: str, size: int, *, store: tuple[str, str, int], timeout: float) -> Backend:
    import numpy as np

    from elastic import logs
    from elastic.collectives.grpc.group import GrpcGroup
    from elastic.collectives.grpc.settings import read_security
    from elastic.net.address import AgentAddress
    from elastic.net.rpc import dial_peer

    logs.configure()
    host = dial_peer(AgentAddress(*store), read_security(os.environ))

    class Store:
        def set(self, key: str, value: str) -> None:
            host.ask("set", key=key, value=value)

        def check(self, keys: list[str]) -> bool:
            return host.ask("get", key=keys[0])["value"] is not None

        def get(self, key: str) -> bytes:
            return str(host.ask("get", key=key)["value"]).encode()

    group = GrpcGroup(name, range(size), int(os.environ["RANK"]), Store(), timeout)

    def all_reduce(tensor: Any, op: Any) -> None:
        group.all_reduce(tensor, op=op)

    return Backend(
        lambda length, value: np.full(length, value, np.float32), all_reduce, _MOST_BYTES
    )


def main() -> None:
    """Prints one line of JSON, with the `speed` or the `failure`."""
    backend, name, store, timeout = json.loads(sys.argv[1])
    size = int(os.environ["WORLD_SIZE"])
    try:
        if backend == "grpc":
            collectives = _init_grpc(name, size, store=store, timeout=timeout)
        else:
            collectives = _init_torch(backend, timeout)
        print(json.dumps({"speed": measure(collectives, size)}), flush=True)
    except Exception as error:
        # Whatever it is, it is what the check has found.
        words = " ".join(str(error).split())[:300].rstrip(".")
        print(json.dumps({"failure": f"{type(error).__name__}: {words}"}), flush=True)
        os._exit(1)
    if backend != "grpc":
        importlib.import_module("torch.distributed").destroy_process_group()


if __name__ == "__main__":
    main()
