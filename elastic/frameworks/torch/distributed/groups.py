"""Groups that carry torch's tensors, on any back end."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from elastic.collectives.group import Group
from elastic.collectives.grpc.group import GrpcGroup
from elastic.collectives.vendor.backend import VendorBackend
from elastic.collectives.vendor.group import VendorGroup
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.distributed.device_ops import Arithmetic, Memory, Streams
from elastic.frameworks.torch.distributed.host import TorchStager
from elastic.frameworks.torch.distributed.vendor import LIBRARIES, Connection

_INSTALL = "Install {}, as https://pytorch.org/get-started/locally/ shows."


def check_backend(backend: str, device: str) -> None:
    try:
        found = torch.device(device)
    except RuntimeError:
        raise ValueError(f"torch knows no device {device!r}. Use cpu, cuda:N or xpu:N.") from None
    if backend == "bkcl":
        raise ValueError("the back end bkcl is Paddle's. With torch, use nccl, xccl, gloo or grpc.")
    if library := LIBRARIES.get(backend):
        if problem := _compat.problem("a back end other than grpc"):
            raise ValueError(problem)
        if not library.is_installed:
            raise ValueError(
                f"the back end {backend} is not in torch {torch.__version__}. "
                + _INSTALL.format(library.comes_with)
            )
        if found.type != library.device:
            suited = [it.name for it in LIBRARIES.values() if it.device == found.type]
            raise ValueError(
                f"the back end {backend} is for {library.device} devices, not {device}. "
                f"Use such a device, or the back end {' or '.join([*suited, 'grpc'])}."
            )
    if found.type != "cpu":
        _check_present(found)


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
        return GrpcGroup(name, ranks, rank, store, timeout, TorchStager())
    library = LIBRARIES[backend]
    streams = Streams(torch.device(device))
    arithmetic = partial(Arithmetic, library.lacks)
    connect = partial(Connection, library)
    kit = VendorBackend(
        library.name, library.lacks, Memory(streams.device), streams, arithmetic, connect
    )
    return VendorGroup(kit, name, ranks, rank, store, timeout)


def _check_present(device: torch.device) -> None:
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and hasattr(module, "device_count") else 0
    if not count:
        builds = (it.comes_with for it in LIBRARIES.values() if it.device == device.type)
        build = next(builds, "a build of torch for it")
        raise ValueError(
            f"torch {torch.__version__} finds no {device.type} device. "
            + _INSTALL.format(f"the device's driver and {build}")
        )
    if (device.index or 0) >= count:
        raise ValueError(
            f"there is no device {device}, since torch finds only {count}. "
            "Start no more workers on a node than it has devices."
        )
