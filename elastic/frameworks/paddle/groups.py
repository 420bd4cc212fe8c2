"""Groups that carry Paddle's tensors, on any back end."""

from collections.abc import Sequence
from typing import Any

from elastic.collectives.group import Group
from elastic.collectives.native.group import GrpcGroup
from elastic.frameworks.paddle import devices
from elastic.frameworks.paddle.host import PaddleHost


def check_backend(backend: str, device: str) -> None:
    devices.check_present(device)
    if backend != "grpc":
        raise ValueError(f"the back end {backend} cannot carry Paddle's tensors yet. Use grpc.")


def make_group(
    backend: str,
    device: str,
    name: str,
    ranks: Sequence[int],
    rank: int,
    store: Any,
    timeout: float,
) -> Group:
    return GrpcGroup(name, ranks, rank, store, timeout, PaddleHost())
