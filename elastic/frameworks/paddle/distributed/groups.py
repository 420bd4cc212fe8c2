"""Groups that carry Paddle's tensors, on any back end."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from paddle.version import full_version

from elastic.collectives.group import Group
from elastic.collectives.grpc.group import GrpcGroup
from elastic.collectives.vendor.backend import VendorBackend
from elastic.collectives.vendor.group import VendorGroup
from elastic.frameworks.paddle import _compat, devices
from elastic.frameworks.paddle.distributed.device_ops import Arithmetic, Memory, Streams
from elastic.frameworks.paddle.distributed.host import PaddleStager
from elastic.frameworks.paddle.distributed.libraries import LIBRARIES
from elastic.frameworks.paddle.distributed.vendor import Alone, Connection, OneStreamGroup


def check_backend(backend: str, device: str) -> None:
    kind, _ = devices.parse(device)
    if library := LIBRARIES.get(backend):
        if not library.is_installed:
            raise ValueError(
                f"the back end {backend} is not in Paddle {full_version}. "
                + devices.INSTALL.format(library.comes_with)
            )
        if problem := _compat.problem("a back end other than grpc"):
            raise ValueError(problem)
        wanted = None if kind in devices.custom_kinds() else kind
        if library.device != wanted:
            suited = [it.name for it in LIBRARIES.values() if it.device == wanted]
            raise ValueError(
                f"the back end {backend} is for {library.device or 'custom'} devices, not "
                f"{device}. Use such a device, or the back end {' or '.join([*suited, 'grpc'])}."
            )
    devices.check_present(device)


def make_group(
    backend: str,
    device: str,
    name: str,
    ranks: Sequence[int],
    rank: int,
    store: Any,
    timeout: float,
) -> Group:
    if backend == "grpc":
        return GrpcGroup(name, ranks, rank, store, timeout, PaddleStager())
    library = LIBRARIES[backend]
    memory = Memory(devices.choose(device, backend))
    kit = VendorBackend(
        library.name,
        library.lacks,
        memory,
        Streams(memory.device, library.has_streams),
        partial(Arithmetic, library, memory),
        partial(Connection, library, memory, store) if len(ranks) > 1 else lambda _: Alone(memory),
    )
    kind = VendorGroup if library.has_streams else OneStreamGroup
    return kind(kit, name, ranks, rank, store, timeout)
