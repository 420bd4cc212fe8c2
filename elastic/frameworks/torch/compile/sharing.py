"""Gives a node that is new to the job what its peers have compiled, or all would wait for it.

Each worker leaves a bundle beside its node's cache, where the next generation finds it.
"""

import contextlib
import hashlib
import logging
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from elastic import membership
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.compile import cache
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.monitor.heartbeat import progress_reporter

log = logging.getLogger(__name__)

_bundle: "_Bundle | None" = None


def report_compilations() -> None:
    """Tells hang detection of each compilation, since a new shape may compile in any step.

    It may be called again: dynamo is imported late, and its `reset` drops callbacks.
    """
    _compat.call_before_compiling(_on_compile)


def _on_compile(*_: object) -> None:
    progress_reporter().note_compiling()


@contextlib.contextmanager
def shared(mesh: JobMesh, model: nn.Module) -> Iterator[None]:
    """Shares what is compiled inside it. Every rank enters, and the first time is a collective."""
    global _bundle
    if _bundle is None and membership.current().has_launcher:
        cache.remove_unfinished_builds()
        _bundle = _Bundle(mesh, model)
        if mesh.data_size > 1:
            _exchange(mesh, _bundle)
    yield
    if _bundle and _compat.has_unsaved_artifacts():
        with _warn_on_failure():
            _bundle.write(cache.pack(with_kernels=mesh.backend.device.type == "cpu"))


class _Bundle:
    """The file with what this rank has compiled, which begins with a hash of its job's name."""

    def __init__(self, mesh: JobMesh, model: nn.Module) -> None:
        device = mesh.backend.device
        # Ranks that agree in all of this compile the same graphs, and can run each other's.
        self.key = _hash(
            [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()],
            [(mesh.coordinates[axis], getattr(mesh, axis)) for axis in ("pp", "sp", "tp")],
            (torch.__version__, device, _cpu_features() if device.type == "cpu" else None),
        )
        # The job is not in the name, so that each new one does not leave another copy.
        self._path = cache.folder() / "elastic" / f"{self.key:016x}"
        self._header = b"%016x" % _hash(membership.current().job_name)

    def read(self) -> bytes:
        """Returns what this job has left here, which may be nothing."""
        try:
            with open(self._path, "rb") as file:
                is_of_this_job = file.read(len(self._header)) == self._header
                return file.read() if is_of_this_job else b""
        except OSError as error:
            log.debug("this node has nothing compiled: %s", error)
            return b""

    def write(self, packed: bytes) -> None:
        cache.write_atomically(self._path, self._header + packed)


class _Offer(NamedTuple):
    """What a rank has: the key of its bundle, and that one's size, which may be 0."""

    key: int
    size: int


def _exchange(mesh: JobMesh, bundle: _Bundle) -> None:
    group = mesh.host_group()
    packed = bundle.read()
    table = torch.zeros(group.size, 2, dtype=torch.int64, device="cpu")
    group.all_gather(list(table), table.new_tensor([bundle.key, len(packed)]))
    offers = [_Offer(*row) for row in table.tolist()]
    senders = _choose_senders(offers)
    receivers = [receiver for receiver, sender in senders.items() if sender == group.rank]
    if receivers:
        content = torch.frombuffer(bytearray(packed), dtype=torch.uint8)
        for receiver in receivers:
            group.send(content, receiver)
    elif group.rank in senders:
        sender = senders[group.rank]
        log.debug("taking %d compiled bytes from rank %d", offers[sender].size, sender)
        content = torch.empty(offers[sender].size, dtype=torch.uint8, device="cpu")
        group.receive(content, sender)
        packed = content.numpy().tobytes()
        with _warn_on_failure():
            cache.unpack(packed)
            bundle.write(packed)


def _choose_senders(offers: list[_Offer]) -> dict[int, int]:
    """Returns, for each rank that has no bundle, a rank that can give it one."""
    holders = defaultdict(list)
    for rank, offer in enumerate(offers):
        if offer.size:
            holders[offer.key].append(rank)
    senders = {}
    for rank, offer in enumerate(offers):
        candidates = holders[offer.key]
        if candidates and not offer.size:
            senders[rank] = candidates[rank % len(candidates)]
    return senders


@contextlib.contextmanager
def _warn_on_failure() -> Iterator[None]:
    try:
        yield
    except (OSError, zipfile.BadZipFile) as error:
        log.warning("a node that joins may have to compile afresh: %s", error)


def _cpu_features() -> list[str]:
    """Returns the processor's flags, since kernels are built with -march=native."""
    return re.findall(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())[:1]


def _hash(*parts: object) -> int:
    """Returns a hash that fits an int64."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")
