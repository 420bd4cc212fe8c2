"""A rank's groups, on the back end that suits its device."""

import itertools
import logging
import threading
from collections.abc import Sequence
from typing import Protocol, cast

from elastic.collectives.group import Group
from elastic.collectives.grpc.group import DEFAULT_TIMEOUT, GrpcGroup
from elastic.collectives.store import Store
from elastic.framework import plugin_of
from elastic.mesh import Mesh

logger = logging.getLogger(__name__)

BACKENDS = ("auto", "grpc", "gloo", "nccl", "xccl", "bkcl")
_FOR_DEVICE = {"cpu": "grpc", "cuda": "nccl", "xpu": "xccl"}
# Paddle's XPU is Kunlunxin's, not Intel's, and its xccl serves every device that a plug-in adds.
_FOR_PADDLE_DEVICE = {"cpu": "grpc", "gpu": "nccl", "xpu": "bkcl"}


class GroupFactory(Protocol):
    """Makes groups that carry a framework's tensors."""

    def check_backend(self, backend: str, device: str) -> None:
        """Raises `ValueError` if that back end cannot serve that device here."""

    def make_group(
        self,
        backend: str,
        device: str,
        *,
        name: str,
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
        self._groups: dict[tuple[str, tuple[int, ...]], Group] = {}
        self._ranks_along: dict[tuple[str, ...], tuple[int, ...]] = {}
        self._lock = threading.Lock()
        self._factory = (
            cast(GroupPlugin, plugin_of(framework)).group_factory() if framework else None
        )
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

    def group(self, ranks: Sequence[int], name: str) -> Group:
        """Returns the group with that name and those ranks. Only its members call this."""
        members = tuple(ranks)
        if self.rank not in members or len(set(members)) < len(members):
            raise ValueError(f"a group needs this rank, {self.rank}, and no rank twice: {members}.")
        with self._lock:
            if (name, members) not in self._groups:
                self._groups[name, members] = self._make_group(name, members)
            return self._groups[name, members]

    def close(self) -> None:
        """Closes every group, the newest first."""
        while self._groups:
            _, group = self._groups.popitem()
            group.close()

    def _make_group(self, name: str, ranks: tuple[int, ...]) -> Group:
        logger.debug("making the %s group %s, of %d ranks", self.backend, name, len(ranks))
        rank = ranks.index(self.rank)
        if self._factory is None:
            return GrpcGroup(name, ranks, rank, store=self._store, timeout=self._timeout)
        return self._factory.make_group(
            self.backend,
            self._device,
            name=name,
            ranks=ranks,
            rank=rank,
            store=self._store,
            timeout=self._timeout,
        )


def choose_backend(backend: str, device: str, framework: str | None = None) -> str:
    """Checks a back end's name, and resolves `auto` by the device."""
    if backend not in BACKENDS:
        raise ValueError(f"there is no back end {backend!r}. Use {', '.join(BACKENDS)}.")
    if backend != "auto":
        return backend
    kind = device.partition(":")[0]
    if framework == "paddle":
        return _FOR_PADDLE_DEVICE.get(kind, "xccl")
    if kind not in _FOR_DEVICE:
        raise ValueError(f"no back end is known for the device {device}. Name one, such as grpc.")
    return _FOR_DEVICE[kind]
