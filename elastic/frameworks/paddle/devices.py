"""Paddle's devices by name: `cpu`, `gpu:0`, `xpu:0` (Kunlunxin), or a plug-in's, as `npu:0`."""

import os
import re
from typing import Any

import paddle
from paddle import Tensor
from paddle.version import full_version

from elastic import membership

INSTALL = "Install {}, as https://www.paddlepaddle.org.cn/en/install/quick shows."
BUILDS = {"gpu": "a CUDA build of Paddle", "xpu": "an XPU build of Paddle"}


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


def _name_of_place(place: object) -> str:
    return str(place).removeprefix("Place(").removesuffix(")")


def _own_index(kind: str) -> int:
    """Returns the index of the device that the launcher has given this worker."""
    selected = os.environ.get(f"FLAGS_selected_{kind}s", "").partition(",")[0]
    local_rank = membership.current("paddle").local_rank
    return int(selected or local_rank or 0)
