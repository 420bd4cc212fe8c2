"""Keeps apart the gloo groups that a script makes, as `fleet.init` does.

Paddle has them all meet at the same keys of its store. With over two ranks, one then often finds
the address that its peer had in an earlier group, and fails or hangs.
"""

import functools
import os
import time
from collections.abc import Callable
from typing import Any

from elastic.collectives.vendor.backend import CommInitArgs, PrefixStore
from elastic.frameworks.paddle.distributed import store_relay
from elastic.frameworks.paddle.distributed.store_client import StoreClient

# As long as Paddle's store waits for the ranks of a job.
_TIMEOUT = 900.0


def store_for_group(number: int) -> Any:
    folder = PrefixStore(_client(os.environ["PADDLE_MASTER"], os.getpid()), f"gloo/{number}")
    return store_relay.store_for(
        CommInitArgs(f"gloo {number}", [], 0, _TIMEOUT, folder, _poll, lambda: False)
    )


@functools.cache
def _client(endpoint: str, _pid: int) -> StoreClient:
    host, _, port = endpoint.rpartition(":")
    return StoreClient((host, int(port)), _TIMEOUT)


def _poll(condition: Callable[[], bool]) -> None:
    began = time.monotonic()
    while not condition():
        if (waited := time.monotonic() - began) > _TIMEOUT:
            raise TimeoutError("a member of the group has not come")
        time.sleep(min(max(waited / 10, 0.001), 0.05))
