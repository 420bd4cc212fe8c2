"""Inductor's cache on this node's disk: removes broken builds, and packs what has been used."""

import getpass
import io
import logging
import os
import re
import shutil
import tempfile
import zipfile
from pathlib import Path

import filelock
import torch

from elastic.frameworks.torch import _compat

log = logging.getLogger(__name__)

_GRAPHS = "graphs"
_KERNEL = re.compile(r"\w{2}/\w[\w.]*\.so")


def folder() -> Path:
    """Returns the cache's folder. Asking inductor would import it, and make the folder."""
    return Path(os.environ.get("TORCHINDUCTOR_CACHE_DIR") or _usual_folder()).absolute()


def _usual_folder() -> Path:
    try:
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, OSError):
        user = f"uid_{os.getuid()}"
    return Path(tempfile.gettempdir(), f"torchinductor_{user}")


def remove_unfinished_builds() -> None:
    """Removes what a killed compiler has left half done, which inductor would trust for ever."""
    for root, depth in ((folder(), "??/"), (_usual_folder() / "precompiled_headers", "")):
        try:
            build_folders = list(root.glob(f"{depth}*{_compat.BUILD_FOLDER_SUFFIX}"))
        except OSError as error:
            log.debug("cannot look for unfinished builds in %s: %s", root, error)
            continue
        for build_folder in build_folders:
            _remove_build(build_folder, root / "locks")


def _remove_build(build_folder: Path, locks: Path) -> None:
    name = build_folder.name.removesuffix(_compat.BUILD_FOLDER_SUFFIX)
    # A build that is still alive holds it.
    lock = filelock.FileLock(locks / f"{name.partition('.')[0]}.lock", timeout=0)
    try:
        with lock:
            if build_folder.exists():
                log.debug("removing the unfinished build %s", build_folder)
                for suffix in (".so", ".o", ".gch", ".pch"):
                    build_folder.with_name(name + suffix).unlink(missing_ok=True)
                shutil.rmtree(build_folder)
    except OSError as error:
        log.debug("leaving the build %s: %s", build_folder, error)


def pack(with_kernels: bool) -> bytes:
    """Returns an archive of what this process has compiled or loaded.

    torch's own bundle has Triton's kernels, and lacks those that a C++ compiler builds.
    """
    graphs = torch.compiler.save_cache_artifacts()
    root = folder().resolve()
    kernels = _loaded_kernels(root) if with_kernels else set()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        if graphs:
            archive.writestr(_GRAPHS, graphs[0])
        for name in kernels:
            archive.writestr(name, (root / name).read_bytes())
    return packed.getvalue()


def unpack(packed: bytes) -> None:
    """Adds an archive from `pack` to this node's cache."""
    with zipfile.ZipFile(io.BytesIO(packed)) as archive:
        for name in archive.namelist():
            if name == _GRAPHS:
                torch.compiler.load_cache_artifacts(archive.read(name))
            elif _KERNEL.fullmatch(name) and not (folder() / name).exists():
                write_atomically(folder() / name, archive.read(name))


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file whole or not at all, since the node's other workers may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _loaded_kernels(root: Path) -> set[str]:
    mapped = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
    return set(filter(_KERNEL.fullmatch, (line.partition(f" {root}/")[2] for line in mapped)))
