"""A rank's groups, on the back end that suits its device.

Over a framework's library, groups of the same ranks and purpose are one, with one communicator, and
a fault in any ends them all: NCCL's abort of one communicator can wait for the others.
"""

import itertools
import logging
import threading
from collections.abc import Sequence
from typing import Protocol, cast

from elastic.collectives.errors import AbortedError, CollectiveError
from elastic.collectives.faults import Fault
from elastic.collectives.group import Group
from elastic.collectives.grpc.group import DEFAULT_TIMEOUT, GrpcGroup
from elastic.collectives.store import Store
from elastic.collectives.vendor.group import VendorGroup
from elastic.framework import plugin_of
from elastic.mesh import Mesh

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "grpc", "gloo", "nccl", "xccl", "bkcl")
_FOR_DEVICE = {"cpu": "grpc", "cuda": "nccl", "xpu": "xccl"}
# Paddle's XPU is Kunlunxin's, not Intel's.
_FOR_PADDLE_DEVICE = {"cpu": "grpc", "gpu": "nccl", "xpu": "bkcl"}


class GroupFactory(Protocol):
    """Makes groups that carry a framework's tensors."""

    def default_backend(self, kind: str) -> str | None:
        """Returns the back end that a plug-in has added for that kind of device, if one has."""

    def check_backend(self, backend: str, device: str) -> None:
        """Raises `ValueError` if that back end cannot serve that device here."""

    def make_group(
        self,
        backend: str,
        device: str,
        *,
        name: str,
        purpose: str,
        ranks: Sequence[int],
        rank: int,
        store: Store,
        timeout: float,
    ) -> Group: ...


class GroupPlugin(Protocol):
    """What collectives ask of a framework's plugin."""

    def group_factory(self) -> GroupFactory: ...


class World:
    """Makes one rank's groups on demand, and keeps them."""

    def __init__(
        self,
        store: Store,
        rank: int,
        mesh: Mesh,
        backend: str = "auto",
        device: str = "cpu",
        framework: str | None = None,
        timeout: float = DEFAULT_TIMEOUT,
    ) -> None:
        """With no framework, groups carry NumPy arrays. Nothing here waits for another rank."""
        self.rank = rank
        self.mesh = mesh
        self.backend = choose_backend(backend, device, framework)
        self._store = store
        self._device = device
        self._timeout = timeout
        # By the back end, the name or purpose, and the ranks.
        self._groups: dict[tuple[str, str, tuple[int, ...]], Group] = {}
        self._ranks_along: dict[tuple[str, ...], tuple[int, ...]] = {}
        self._lock = threading.Lock()
        self._factory = _factory_of(framework)
        if self._factory:
            self._factory.check_backend(self.backend, device)
        elif self.backend != "grpc":
            raise ValueError(f"the back end {self.backend} needs a framework. NumPy has only grpc.")

    def along(self, *axes: str) -> Group:
        """Returns the group of `ranks_along` those axes."""
        return self.group(self.ranks_along(*axes), "+".join(axes) or "world")

    def ranks_along(self, *axes: str) -> tuple[int, ...]:
        """Returns the ranks that differ from this one only on those axes. With none, all ranks."""
        if axes in self._ranks_along:
            return self._ranks_along[axes]
        ranks = {self.rank} if axes else set(range(self.mesh.world_size))
        # Twice, since ep runs across dp and sharding.
        for axis in itertools.chain(axes, axes):
            reached: set[int] = set()
            for rank in ranks:
                if rank not in reached:
                    reached.update(self.mesh.group(axis, rank))
            ranks = reached
        return self._ranks_along.setdefault(axes, tuple(sorted(ranks)))

    def group(self, ranks: Sequence[int], name: str, purpose: str = "") -> Group:
        """Returns a group of those ranks. Only its members call this.

        Give a `purpose` for calls that are not in one order with the ranks' others.
        """
        return self._find_group(self.backend, tuple(ranks), name=name, purpose=purpose)

    def host_group(self, ranks: Sequence[int], name: str) -> Group:
        """Returns a group for shapes, flags and the like, which launches nothing on a device.

        With NumPy arrays or tensors on the CPU, it does not wait for a device either.
        """
        return self._find_group("grpc", tuple(ranks), name=name, purpose="")

    def abort(self, reason: str = "", kind: type[CollectiveError] = AbortedError) -> None:
        """Ends every call of every group with that error, from any thread. It waits for no rank."""
        for group in list(self._groups.values()):
            if isinstance(group, GrpcGroup | VendorGroup):
                group.faults.abort(reason, kind)

    def close(self) -> None:
        """Closes every group, the newest first."""
        while self._groups:
            _, group = self._groups.popitem()
            group.close()

    def _find_group(self, backend: str, ranks: tuple[int, ...], name: str, purpose: str) -> Group:
        key = (backend, name if backend == "grpc" else purpose, ranks)
        with self._lock:
            if key not in self._groups:
                self._groups[key] = self._make_group(backend, ranks, name=name, purpose=purpose)
            return self._groups[key]

    def _make_group(self, backend: str, ranks: tuple[int, ...], name: str, purpose: str) -> Group:
        if self.rank not in ranks or len(set(ranks)) < len(ranks):
            raise ValueError(f"a group needs this rank, {self.rank}, and no rank twice: {ranks}.")
        logger.debug("making the %s group %s, of %d ranks", backend, name, len(ranks))
        rank = ranks.index(self.rank)
        if self._factory is None:
            return GrpcGroup(name, ranks, rank, store=self._store, timeout=self._timeout)
        group = self._factory.make_group(
            backend,
            self._device,
            name=name,
            purpose=purpose,
            ranks=ranks,
            rank=rank,
            store=self._store,
            timeout=self._timeout,
        )
        if isinstance(group, VendorGroup):
            group.faults.on_fault.append(self._fail_vendor_groups)
        return group

    def _fail_vendor_groups(self, fault: Fault) -> None:
        for group in list(self._groups.values()):
            if isinstance(group, VendorGroup):
                group.faults.share(fault)


def choose_backend(backend: str, device: str, framework: str | None = None) -> str:
    """Checks a back end's name, and resolves `auto` by the device."""
    kind = device.partition(":")[0]
    default = (_FOR_PADDLE_DEVICE if framework == "paddle" else _FOR_DEVICE).get(kind)
    if default is None and (factory := _factory_of(framework)):
        default = factory.default_backend(kind)
    if backend not in BACKENDS and not (default and backend == default):
        raise ValueError(f"there is no back end {backend!r}. Use {', '.join(BACKENDS)}.")
    if backend != "auto":
        return backend
    if default is None:
        raise ValueError(f"no back end is known for the device {device}. Name one, such as grpc.")
    return default


def _factory_of(framework: str | None) -> GroupFactory | None:
    return cast(GroupPlugin, plugin_of(framework)).group_factory() if framework else None
