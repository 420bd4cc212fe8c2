"""A node that is new to the job gets what its peers have compiled, or all would wait for it.

Each worker leaves a bundle beside its node's cache, where the next generation finds it.
"""

import contextlib
import hashlib
import logging
import re
import zipfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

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
    """Around whatever may compile. Every rank enters it, and the first time they all meet."""
    global _bundle
    if _bundle is None and membership.current().has_launcher:
        cache.remove_unfinished_builds()
        _bundle = _Bundle(mesh, model)
        if mesh.data_size > 1:
            _exchange(mesh, _bundle)
    yield
    if _bundle and _compat.has_unsaved_artifacts():
        with _being_optional():
            _bundle.write(cache.pack(with_kernels=mesh.backend.device.type == "cpu"))


class _Bundle:
    def __init__(self, mesh: JobMesh, model: nn.Module) -> None:
        device = mesh.backend.device
        at = mesh.coordinates
        # Ranks that agree in all of this compile the same graphs, and can run each other's.
        self.kind = _number(
            [(name, tuple(it.shape)) for name, it in model.named_parameters()],
            [(at[axis], getattr(mesh, axis)) for axis in ("pp", "sp", "tp")],
            (torch.__version__, device, _processor() if device.type == "cpu" else None),
        )
        # The job is not in the name, so that each new one does not leave another copy.
        self._path = cache.folder() / "elastic" / f"{self.kind:016x}"
        self._job = b"%016x" % _number(membership.current().job_name)

    def read(self) -> bytes:
        with contextlib.suppress(OSError), open(self._path, "rb") as file:
            if file.read(len(self._job)) == self._job:
                return file.read()
        return b""

    def write(self, packed: bytes) -> None:
        cache.write(self._path, self._job + packed)


def _exchange(mesh: JobMesh, bundle: _Bundle) -> None:
    group = mesh.group()
    device = mesh.backend.device
    packed = bundle.read()
    table = torch.zeros(group.size, 2, dtype=torch.int64, device=device)
    group.all_gather(list(table), table.new_tensor([bundle.kind, len(packed)]))
    offers = table.tolist()
    donors = _donors(offers)
    if takers := [taker for taker, donor in donors.items() if donor == group.rank]:
        content = torch.frombuffer(bytearray(packed), dtype=torch.uint8).to(device)
        for taker in takers:
            group.send(content, taker)
    elif (donor := donors.get(group.rank)) is not None:
        content = torch.empty(offers[donor][1], dtype=torch.uint8, device=device)
        group.receive(content, donor)
        with _being_optional():
            cache.unpack(packed := content.cpu().numpy().tobytes())
            bundle.write(packed)


def _donors(offers: Sequence[Sequence[int]]) -> dict[int, int]:
    """From each rank's kind and its bundle's size: for each that has none, one to give it."""
    holders = defaultdict(list)
    for rank, (kind, size) in enumerate(offers):
        if size:
            holders[kind].append(rank)
    return {
        rank: holders[kind][rank % len(holders[kind])]
        for rank, (kind, size) in enumerate(offers)
        if not size and kind in holders
    }


@contextlib.contextmanager
def _being_optional() -> Iterator[None]:
    try:
        yield
    except (OSError, zipfile.BadZipFile) as error:
        log.warning("a node that joins may have to compile afresh: %s", error)


def _processor() -> list[str]:
    """Kernels are built with -march=native."""
    return re.findall(r"(?m)^(?:flags|Features)\s*:.*", Path("/proc/cpuinfo").read_text())[:1]


def _number(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7], "big")
