"""Groups that carry torch's tensors, on any back end."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.distributed as dist

from elastic.collectives.group import Group
from elastic.collectives.grpc.group import GrpcGroup
from elastic.collectives.store import Store
from elastic.collectives.vendor.backend import VendorBackend
from elastic.collectives.vendor.group import VendorGroup
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.distributed.device_ops import Arithmetic, Memory, Streams
from elastic.frameworks.torch.distributed.host import TorchStager
from elastic.frameworks.torch.distributed.vendor import (
    LIBRARIES,
    Connection,
    Library,
    library_named,
)

_INSTALL = "Install {}, as https://pytorch.org/get-started/locally/ shows."


def default_backend(kind: str) -> str | None:
    """Returns the back end that a device's plug-in has registered with torch, if there is one."""
    name = dist.Backend.default_device_backend_map.get(kind)
    return name if name and _compat.is_plugin_backend(name) else None


def check_backend(backend: str, device: str) -> None:
    """Raises a `ValueError` that says what to do, unless the back end can run on the device."""
    try:
        parsed = torch.device(device)
    except RuntimeError:
        raise ValueError(f"torch knows no device {device!r}. Use cpu, cuda:N or xpu:N.") from None
    if backend == "bkcl":
        raise ValueError("the back end bkcl is Paddle's. With torch, use nccl, xccl, gloo or grpc.")
    if backend in LIBRARIES:
        _check_library(LIBRARIES[backend], parsed)
    if parsed.type != "cpu":
        _check_present(parsed)


def make_group(
    backend: str,
    device: str,
    *,
    name: str,
    purpose: str,
    ranks: Sequence[int],
    rank: int,
    store: Store,
    timeout: float,
) -> Group:
    """Makes a group on a back end that `check_backend` has passed."""
    if backend == "grpc":
        return GrpcGroup(name, ranks, rank, store=store, timeout=timeout, stager=TorchStager())
    streams = Streams(torch.device(device))
    library = library_named(backend, streams.device)
    vendor = VendorBackend(
        name=library.name,
        capabilities=library.capabilities,
        memory=Memory(streams.device),
        streams=streams,
        stager=TorchStager(),
        arithmetic=partial(Arithmetic, library.capabilities),
        connect=partial(Connection, library),
    )
    return VendorGroup(
        name, ranks, rank, purpose=purpose, store=store, timeout=timeout, backend=vendor
    )


def _libraries_for(device: torch.device) -> list[Library]:
    return [library for library in LIBRARIES.values() if library.device == device.type]


def _check_library(library: Library, device: torch.device) -> None:
    problem = _compat.problem("a back end other than grpc")
    if problem:
        raise ValueError(problem)
    if not library.is_installed:
        raise ValueError(
            f"the back end {library.name} is not in torch {torch.__version__}. "
            + _INSTALL.format(library.comes_with)
        )
    if device.type != library.device:
        suitable = [other.name for other in _libraries_for(device)]
        raise ValueError(
            f"the back end {library.name} is for {library.device} devices, not {device}. "
            f"Use such a device, or the back end {' or '.join([*suitable, 'grpc'])}."
        )


def _check_present(device: torch.device) -> None:
    module = getattr(torch, device.type, None)
    count = module.device_count() if module and hasattr(module, "device_count") else 0
    if not count:
        libraries = _libraries_for(device)
        build = libraries[0].comes_with if libraries else "a build of torch for it"
        raise ValueError(
            f"torch {torch.__version__} finds no {device.type} device. "
            + _INSTALL.format(f"the device's driver and {build}")
        )
    if (device.index or 0) >= count:
        raise ValueError(
            f"there is no device {device}, since torch finds only {count}. "
            "Start no more workers on a node than it has devices."
        )
