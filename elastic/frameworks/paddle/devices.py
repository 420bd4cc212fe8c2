"""Paddle's devices by name: `cpu`, `gpu:0`, `xpu:0` (Kunlunxin), or a plug-in's, as `npu:0`."""

import os
import re
from collections.abc import Sequence
from typing import Any

import paddle
from paddle import Tensor
from paddle.version import full_version

from elastic import membership
from elastic.errors import DeviceError
from elastic.runtime import devices as faults

INSTALL = "Install {}, as https://www.paddlepaddle.org.cn/en/install/quick shows."
BUILDS = {"gpu": "a CUDA build of Paddle", "xpu": "an XPU build of Paddle"}
_FRAMEWORK = f"Paddle {full_version}"
# The back ends that run only on a device. A plug-in's may be of any kind.
_KIND_OF_LIBRARY = {"nccl": "gpu", "bkcl": "xpu", "xccl": None}


def take(given: object, backend: str) -> str:
    """Chooses this worker's device, checks that it works, and makes it the current one."""
    device = choose(given, backend)
    kind, _ = parse(device)
    if kind != "cpu":
        if not count(kind):
            raise _missing(f"the script asks for {kind}", kind)
        _use(device)
        return device
    if given is None and backend in _KIND_OF_LIBRARY:
        raise _missing(f"the back end is {backend}", _KIND_OF_LIBRARY[backend])
    if given is None and backend != "gloo" and (reason := faults.why_expected(_built_for())):
        raise _missing(reason)
    paddle.device.set_device(device)
    return device


def check_devices(indices: Sequence[int], is_required: bool) -> None:
    """Raises `DeviceError` if a device is expected and none is listed, or one of these fails."""
    kind, _ = parse(choose(None, "auto"))
    if kind != "cpu":
        for index in indices:
            _use(f"{kind}:{index}")
        return
    reason = faults.why_expected(_built_for())
    if reason or is_required:
        raise _missing(reason or "the job needs one")


def why_no_device(kind: str | None = None) -> str:
    """Returns the driver's own error, or "" if there is a device, of that kind if one is given."""
    kinds = [built for built in accelerators() if kind in (None, built)]
    if not kinds:
        return f"it is not built for {kind or 'any'}, and has loaded no plug-in"
    if any(map(count, kinds)):
        return ""
    try:
        _compute_on(f"{kinds[0]}:0")
    except Exception as error:
        return _message_of(error)
    return "the driver lists none"


def model_of(device: str) -> str:
    """Returns the product's name, if Paddle knows it."""
    kind, index = parse(device)
    return paddle.device.cuda.get_device_name(index) if kind == "gpu" else ""


def choose(device: object, backend: str) -> str:
    """Returns the full name of this worker's device, from a kind, a name, a place or None."""
    if device is None:
        kinds = [kind for kind in accelerators() if count(kind) and backend != "gloo"]
        device = kinds[0] if kinds else "cpu"
    kind, index = parse(device if isinstance(device, str) else _name_of_place(device))
    if kind == "cpu":
        return kind
    return f"{kind}:{_own_index(kind) if index is None else index}"


def parse(device: str) -> tuple[str, int | None]:
    """Splits a device's name into its kind and its index. `cuda` stands for `gpu`."""
    found = re.fullmatch(r"(\w+)(?::(\d+))?", device)
    kind = found[1].replace("cuda", "gpu") if found else ""
    known = dict.fromkeys(["cpu", *BUILDS, *custom_kinds()])
    if not found or kind not in known:
        raise ValueError(
            f"Paddle knows no device {device!r}. Use {', '.join(known)}, or install the device's "
            "plug-in."
        )
    return kind, None if found[2] is None else int(found[2])


def check_present(device: str) -> None:
    """Raises a `ValueError` that says what to do, unless this node has the device."""
    kind, index = parse(device)
    if kind == "cpu":
        return
    found = count(kind)
    if not found:
        needed = "the device's driver"
        if kind in BUILDS:
            needed += f" and {BUILDS[kind]}"
        raise ValueError(f"Paddle {full_version} finds no {kind} device. {INSTALL.format(needed)}")
    if (index or 0) >= found:
        raise ValueError(
            f"there is no device {device}, since Paddle finds only {found}. "
            "Start no more workers on a node than it has devices."
        )


def accelerators() -> list[str]:
    """Returns the kinds that this build can use, in the order in which Paddle prefers them."""
    kinds = []
    if paddle.device.is_compiled_with_cuda():
        kinds.append("gpu")
    if paddle.device.is_compiled_with_xpu():
        kinds.append("xpu")
    return kinds + custom_kinds()


def custom_kinds() -> list[str]:
    """Returns the kinds of device that plug-ins add."""
    return list(paddle.device.get_all_custom_device_type() or ())


def count(kind: str) -> int:
    """Returns how many devices of a kind this process can see."""
    if kind not in accelerators():
        return 0
    if kind == "gpu":
        return paddle.device.cuda.device_count()
    if kind == "xpu":
        return paddle.device.xpu.device_count()
    # As `npu:1`, or just `npu` if there is only one.
    names = paddle.device.get_available_custom_device() or ()
    return sum(name.partition(":")[0] == kind for name in names)


def place_of(device: str) -> Any:
    """Returns Paddle's `Place` for a device's name."""
    kind, index = parse(device)
    if kind == "cpu":
        return paddle.CPUPlace()
    if kind == "gpu":
        return paddle.CUDAPlace(index or 0)
    if kind == "xpu":
        return paddle.device.XPUPlace(index or 0)
    return paddle.CustomPlace(kind, index or 0)  # type: ignore[attr-defined]


def device_of(tensor: Tensor) -> str:
    """Returns the name of a tensor's device."""
    return _name_of_place(tensor.place)


def _built_for() -> str | None:
    """Names the vendor as `why_expected` does."""
    if paddle.device.is_compiled_with_rocm():
        return "rocm"
    kind = next(iter(accelerators()), None)
    return {"gpu": "cuda", "xpu": "kunlunxin"}.get(kind or "", kind)


def _missing(reason: str, kind: str | None = None) -> DeviceError:
    return faults.missing_device(reason, framework=_FRAMEWORK, cause=why_no_device(kind))


def _use(device: str) -> None:
    kind, index = parse(device)
    if (index or 0) >= count(kind):
        raise faults.too_few_devices(device, framework=_FRAMEWORK, found=count(kind))
    try:
        _compute_on(device)
    # Paddle's C++ errors arrive as several types.
    except Exception as error:
        raise faults.broken_device(device, framework=_FRAMEWORK, cause=_message_of(error)) from None


def _compute_on(device: str) -> None:
    """Makes the device current, and has it allocate, run a kernel and answer."""
    paddle.device.set_device(device)
    paddle.ones([1]).item()


def _message_of(error: Exception) -> str:
    """Returns an error in one line, without the C++ stack that may come first."""
    message = re.split(r"Error Message Summary:\s*-+", str(error))[-1]
    return " ".join(message.split()) or type(error).__name__


def _name_of_place(place: object) -> str:
    return str(place).removeprefix("Place(").removesuffix(")")


def _own_index(kind: str) -> int:
    """Returns the index of the device that the launcher has given this worker."""
    selected = os.environ.get(f"FLAGS_selected_{kind}s", "").partition(",")[0]
    local_rank = membership.current("paddle").local_rank
    return int(selected or local_rank or 0)
