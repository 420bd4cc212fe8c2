"""Builds `device.cc` once for each environment, with an entry point by which torch loads it."""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import subprocess
import sys
from pathlib import Path

SOURCE = Path(__file__).with_name("device.cc")
LIBRARY = "libstrict_device.so"
# torch changes these C++ interfaces in most releases.
WRITTEN_FOR = "2.13."
BUILD_TIMEOUT = 900


def torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent


@functools.cache
def built_folder():
    """Returns the folder with the library. Skips the test on a torch that it does not fit."""
    version = importlib.metadata.version("torch")
    digest = hashlib.sha256(SOURCE.read_bytes() + version.encode()).hexdigest()[:16]
    folder = Path(sys.prefix, "share", "strict-device", digest)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / LIBRARY).exists() and not (folder / "unfit").exists():
            _write_entry_point(folder)
            _compile(folder, may_fail=not version.startswith(WRITTEN_FOR))
    if (folder / "unfit").exists():
        import pytest

        pytest.skip(f"the strict device does not build with torch {version}: see {folder}/unfit")
    return folder


def _write_entry_point(folder):
    metadata = folder / "strict_device-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: strict-device\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(
        f"[torch.backends]\nstrict = {__package__}:install\n"
    )


def _compile(folder, may_fail):
    torch = torch_folder()
    partial = folder / "partial.so"
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]
    command += [f"-isystem{torch}/include", f"-L{torch}/lib", "-Wl,-z,nodelete"]
    command += [SOURCE, "-lc10", "-ltorch_cpu", "-o", partial]
    result = subprocess.run(command, capture_output=True, text=True, timeout=BUILD_TIMEOUT)
    if result.returncode == 0:
        partial.rename(folder / LIBRARY)
    elif may_fail:
        (folder / "unfit").write_text(result.stderr)
    else:
        raise RuntimeError(f"cannot build {SOURCE}:\n{result.stderr}")
