"""Chooses a worker's device, and checks that it works.

The launcher also asks this for unchanged scripts, whose torch may have no `torch.accelerator`.
"""

import threading
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from elastic import membership
from elastic.errors import DeviceError, TrainingError
from elastic.runtime import devices

_FRAMEWORK = f"torch {torch.__version__}"
# The back ends that run only on a device.
_KIND_OF_LIBRARY = {"nccl": "cuda", "xccl": "xpu"}
# torch raises the second for a device that it is not compiled for.
_DRIVER_ERRORS = (RuntimeError, AssertionError)


def choose(given: Any, library: str) -> torch.device:
    """Returns this worker's device, and makes it the current one."""
    if given is None:
        given = "cpu" if library == "gloo" else _default_kind(library)
    try:
        device = torch.device(given)
    except (RuntimeError, TypeError):
        raise TrainingError(f"torch knows no device {given!r}. Use cpu, cuda or xpu.") from None
    if device.type == "cpu":
        return device
    if device.type != _built_for() or not _count():
        raise _missing(f"the script asks for {device}", device.type)
    if device.index is None:
        device = torch.device(device.type, membership.current().local_rank or 0)
    _use(device)
    return device


def check_devices(indices: Sequence[int], is_required: bool) -> None:
    """Raises `DeviceError` if a device is expected and none is listed, or one of these fails."""
    kind = _default_kind("auto")
    if kind != "cpu":
        for index in indices:
            _use(torch.device(kind, index))
    elif is_required:
        raise _missing("the job needs one")


def why_no_device(kind: str | None = None) -> str:
    """Returns the driver's own error, or "" if there is a device, of that kind if one is given."""
    built_for = _built_for()
    if built_for is None or kind not in (None, built_for):
        return f"it is not built for {kind or 'any'}"
    if _count():
        return ""
    try:
        # The count only warns, once in a process.
        torch.empty(1, device=built_for)
    except _DRIVER_ERRORS as error:
        return str(error) or type(error).__name__
    return "the driver lists none"


def model_of(device: torch.device) -> str:
    """Returns the product's name, if torch knows it."""
    get_name = getattr(torch.get_device_module(device.type), "get_device_name", None)
    return str(get_name(device.index)) if get_name else ""


def _default_kind(library: str) -> str:
    kind = _built_for()
    if kind and _count():
        return kind
    if library in _KIND_OF_LIBRARY:
        raise _missing(f"the back end is {library}", _KIND_OF_LIBRARY[library])
    # ROCm's builds call their devices cuda too.
    reason = devices.why_expected("rocm" if torch.version.hip else kind)
    if reason:
        raise _missing(reason)
    return "cpu"


def _built_for() -> str | None:
    if hasattr(torch, "accelerator"):
        accelerator = torch.accelerator.current_accelerator()
        return accelerator.type if accelerator else None
    if torch.version.cuda or torch.version.hip:
        return "cuda"
    return "xpu" if torch.xpu.is_available() else None


def _count() -> int:
    """Counts the devices that the build can use. NVML, which `device_count` asks, lists others."""
    module = getattr(torch, _built_for() or "cpu")
    with warnings.catch_warnings(action="ignore"):
        return int(module.device_count()) if module.is_available() else 0


def use_on_this_thread(device: torch.device) -> None:
    """Makes the device current on a helper thread, for good. The main thread keeps its own.

    A new thread has GPU 0. Streams and events switch back to it after their work, which gives each
    worker of a node a context there, of some hundred MB.
    """
    if threading.current_thread() is not threading.main_thread():
        torch.accelerator.set_device_index(device.index)


def _missing(reason: str, kind: str | None = None) -> DeviceError:
    return devices.missing_device(reason, framework=_FRAMEWORK, cause=why_no_device(kind))


def _use(device: torch.device) -> None:
    """Makes the device current, and has it allocate, run a kernel and answer."""
    if device.index >= _count():
        raise devices.too_few_devices(str(device), framework=_FRAMEWORK, found=_count())
    try:
        if hasattr(torch, "accelerator"):
            torch.accelerator.set_device_index(device.index)
        torch.ones(1, device=device).item()
    except _DRIVER_ERRORS as error:
        raise devices.broken_device(str(device), framework=_FRAMEWORK, cause=str(error)) from None
