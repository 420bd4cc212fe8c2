"""Inductor's cache on this node's disk: mending it, and packing what this process has used."""

import contextlib
import getpass
import io
import os
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

import filelock
import torch

from elastic.frameworks.torch import _compat

_GRAPHS = "graphs"
_KERNEL = re.compile(r"\w{2}/\w[\w.]*\.so")


def folder() -> Path:
    """Not by asking inductor, which would have to be imported, and would make the folder."""
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or _usual_folder()).absolute()


def _usual_folder() -> Path:
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")


def remove_unfinished_builds() -> None:
    """Inductor builds in place, and would trust for ever what a killed compiler left half done."""
    for root, depth in ((folder(), "??/"), (_usual_folder() / "precompiled_headers", "")):
        with contextlib.suppress(OSError):
            for mark in list(root.glob(f"{depth}*{_compat.BUILD_FOLDER_SUFFIX}")):
                _discard(mark, root / "locks")


def _discard(mark: Path, locks: Path) -> None:
    name = mark.name.removesuffix(_compat.BUILD_FOLDER_SUFFIX)
    # A build that is still alive holds it.
    lock = filelock.FileLock(locks / f"{name.partition('.')[0]}.lock", timeout=0)
    with contextlib.suppress(OSError), lock:
        if mark.exists():
            for suffix in (".so", ".o", ".gch", ".pch"):
                mark.with_name(name + suffix).unlink(missing_ok=True)
            shutil.rmtree(mark)


def pack(with_kernels: bool) -> bytes:
    """torch's own bundle has Triton's kernels, and lacks those that a C++ compiler builds."""
    graphs = torch.compiler.save_cache_artifacts()
    root = folder().resolve()
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        if graphs:
            archive.writestr(_GRAPHS, graphs[0])
        for name in _loaded_kernels(root) if with_kernels else ():
            archive.writestr(name, (root / name).read_bytes())
    return packed.getvalue()


def unpack(packed: bytes) -> None:
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        for name in archive.namelist():
            if name == _GRAPHS:
                torch.compiler.load_cache_artifacts(archive.read(name))
            elif _KERNEL.fullmatch(name) and not (folder() / name).exists():
                write(folder() / name, archive.read(name))


def write(path: Path, content: bytes) -> None:
    """Whole or not at all, since the node's other workers may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        draft.write_bytes(content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _loaded_kernels(root: Path) -> set[str]:
    mapped = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    return set(filter(_KERNEL.fullmatch, (line.partition(f" {root}/")[2] for line in mapped)))
