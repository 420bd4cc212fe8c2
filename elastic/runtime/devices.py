"""Decides whether this node should have a device, so that a broken one is not taken for none.

A framework that finds no device says the same on a laptop as on a server whose driver has failed.
"""

import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

from elastic.errors import DeviceError

# The values of `--nproc-per-node` that count devices, and the variable that tells a worker of one.
DEVICE_KINDS = ("gpu", "xpu", "custom")
DEVICE_FLAG_VARIABLE = "ELASTIC_DEVICE_FLAG"
# By the vendor that a framework is built for. Intel's also stand for integrated graphics.
DEVICE_FILES = {"cuda": "dev/nvidia[0-9]*", "rocm": "dev/kfd", "kunlunxin": "dev/xpu[0-9]*"}

_CUDA_MASK = "CUDA_VISIBLE_DEVICES"
_MASKS = (_CUDA_MASK, "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES")
# Anything else hides all devices: nothing, `-1`, or Slurm's `NoDevFiles`.
_NAMES_A_DEVICE = re.compile(r"\s*\+?([0-9]|GPU-|MIG-|all$)")
_UUID_PREFIXES = ("GPU-", "MIG-")
_NVIDIA_VENDOR_ID = "0x10de"
_DISPLAY_CLASS = "0x03"


def why_expected(
    build: str | None, environ: Mapping[str, str] = os.environ, root: Path = Path("/")
) -> str:
    """Says why this node should have a device, or returns "" if it may train on the CPU.

    `build` is what the framework is compiled for, or None. `root` stands in for `/` in tests.
    """
    flag = environ.get(DEVICE_FLAG_VARIABLE)
    if flag:
        return f"it was started with --nproc-per-node {flag}"
    is_hidden = any(not _NAMES_A_DEVICE.match(environ[name]) for name in _MASKS if name in environ)
    if build is None or is_hidden:
        return ""
    if slurm_gpus(environ):
        return f"Slurm has given it GPUs (SLURM_GPUS_ON_NODE={slurm_gpus(environ)})"
    files = sorted(root.glob(DEVICE_FILES[build])) if build in DEVICE_FILES else []
    for path in files:
        if _is_ours(path):
            return f"it has /{path.relative_to(root)}"
    if build != "cuda":
        return ""
    # Kubernetes names the GPUs that it allots so. Every CUDA image says `all`.
    for name in (_CUDA_MASK, "NVIDIA_VISIBLE_DEVICES"):
        if environ.get(name, "").startswith(_UUID_PREFIXES):
            return f"{name} names one"
    # Numbers alone prove nothing, since scripts set them wherever they run.
    if _CUDA_MASK in environ and not files and _has_nvidia_card(root):
        return f"{_CUDA_MASK} names one, and the machine has an NVIDIA card"
    return ""


def slurm_gpus(environ: Mapping[str, str]) -> int:
    """Returns how many GPUs Slurm has given the job on this machine."""
    text = environ.get("SLURM_GPUS_ON_NODE", "")
    return int(text) if text.isdecimal() else 0


def missing_device(reason: str, *, framework: str, cause: str) -> DeviceError:
    """Returns the error for a node with no device. `framework` is like `torch 2.7.1`."""
    return DeviceError(
        f"{socket.gethostname()} should have a device, since {reason}, but {framework} finds "
        f"none: {_sentence(cause)} Repair the driver, or install a build that fits it. To train "
        'on the CPU, give --nproc-per-node a number, set CUDA_VISIBLE_DEVICES="", and ask for no '
        "device."
    )


def broken_device(device: str, *, framework: str, cause: str) -> DeviceError:
    """Returns the error for a device that is listed, and fails when it is first used."""
    return DeviceError(
        f"{framework} cannot use {device} on {socket.gethostname()}: {_sentence(cause)} Stop "
        "what else is using it, reset or replace it, or install a build that supports it."
    )


def too_few_devices(device: str, *, framework: str, found: int) -> DeviceError:
    """Returns the error for a device beyond the last."""
    kind = device.partition(":")[0]
    return DeviceError(
        f"there is no device {device}, since {framework} finds only {found} on "
        f"{socket.gethostname()}. Check that none has failed, and start no more workers on a node "
        f'than it has devices. To share one, call elastic.init(backend="grpc", device="{kind}:0").'
    )


def _sentence(cause: str) -> str:
    """Returns a driver's message without the general advice that follows it."""
    return cause.strip().partition("\n")[0].rstrip(". ") + "."


def _is_ours(device_file: Path) -> bool:
    """Whether this process is allowed the file. A device cgroup refuses it only when opened."""
    try:
        os.close(os.open(device_file, os.O_RDWR | os.O_NONBLOCK))
    except PermissionError:
        return False
    except OSError:
        # A device that has failed, or whose driver is not loaded.
        return True
    return True


def _has_nvidia_card(root: Path) -> bool:
    for card in root.glob("sys/bus/pci/devices/*"):
        is_nvidia = (card / "vendor").read_text().startswith(_NVIDIA_VENDOR_ID)
        if is_nvidia and (card / "class").read_text().startswith(_DISPLAY_CLASS):
            return True
    return False
