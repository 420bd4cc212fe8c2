"""Groups that carry Paddle's tensors, on any back end."""

from collections.abc import Sequence
from functools import partial

from paddle.version import full_version

from elastic.collectives.group import Group
from elastic.collectives.grpc.group import GrpcGroup
from elastic.collectives.store import Store
from elastic.collectives.vendor.backend import CommInitArgs, VendorBackend
from elastic.collectives.vendor.group import VendorGroup
from elastic.frameworks.paddle import _compat, devices
from elastic.frameworks.paddle.distributed.device_ops import Arithmetic, Memory, Streams
from elastic.frameworks.paddle.distributed.host import PaddleStager
from elastic.frameworks.paddle.distributed.libraries import LIBRARIES, Library
from elastic.frameworks.paddle.distributed.vendor import Connection, SingleRankConnection


def default_backend(kind: str) -> str:
    """Returns the back end that serves every device which a plug-in adds."""
    return "xccl"


def check_backend(backend: str, device: str) -> None:
    """Raises a `ValueError` that says what to do, unless the back end can run on the device."""
    kind, _ = devices.parse(device)
    if backend in LIBRARIES:
        _check_library(LIBRARIES[backend], device, kind)
    devices.check_present(device)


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
        return GrpcGroup(name, ranks, rank, store=store, timeout=timeout, stager=PaddleStager())
    library = LIBRARIES[backend]
    memory = Memory(devices.choose(device, backend))

    def connect(arguments: CommInitArgs) -> Connection | SingleRankConnection:
        if len(ranks) == 1:
            return SingleRankConnection(memory)
        return Connection(library, arguments, memory=memory, job_store=store)

    vendor = VendorBackend(
        name=library.name,
        capabilities=library.capabilities,
        memory=memory,
        streams=Streams(memory.device, library.has_streams),
        stager=PaddleStager(),
        arithmetic=partial(Arithmetic, library, memory),
        connect=connect,
    )
    return VendorGroup(
        name, ranks, rank, purpose=purpose, store=store, timeout=timeout, backend=vendor
    )


def _check_library(library: Library, device: str, kind: str) -> None:
    if not library.is_installed:
        raise ValueError(
            f"the back end {library.name} is not in Paddle {full_version}. "
            + devices.INSTALL.format(library.comes_with)
        )
    problem = _compat.problem("a back end other than grpc")
    if problem:
        raise ValueError(problem)
    wanted = None if kind in devices.custom_kinds() else kind
    if library.device != wanted:
        suitable = [other.name for other in LIBRARIES.values() if other.device == wanted]
        raise ValueError(
            f"the back end {library.name} is for {library.device or 'custom'} devices, not "
            f"{device}. Use such a device, or the back end {' or '.join([*suitable, 'grpc'])}."
        )
