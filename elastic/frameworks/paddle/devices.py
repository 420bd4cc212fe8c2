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


def choose(device: Any, backend: str) -> str:
    """This worker's device, by its full name. `device` may be a kind, a name, a place or None."""
    if device is None:
        kinds = [kind for kind in accelerators() if count(kind) and backend != "gloo"]
        device = kinds[0] if kinds else "cpu"
    kind, index = parse(device if isinstance(device, str) else _name_of_place(device))
    if kind == "cpu":
        return kind
    return f"{kind}:{_own_index(kind) if index is None else index}"


def parse(device: str) -> tuple[str, int | None]:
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
    kind, index = parse(device)
    if kind == "cpu":
        return
    if not (found := count(kind)):
        needed = "the device's driver" + (f" and {BUILDS[kind]}" if kind in BUILDS else "")
        raise ValueError(f"Paddle {full_version} finds no {kind} device. {INSTALL.format(needed)}")
    if (index or 0) >= found:
        raise ValueError(
            f"there is no device {device}, since Paddle finds only {found}. "
            "Start no more workers on a node than it has devices."
        )


def accelerators() -> list[str]:
    """The kinds that this build can use, in the order in which Paddle prefers them."""
    built = {
        "gpu": paddle.device.is_compiled_with_cuda(),
        "xpu": paddle.device.is_compiled_with_xpu(),
    }
    return [*filter(built.get, built), *custom_kinds()]


def custom_kinds() -> list[str]:
    return list(paddle.device.get_all_custom_device_type() or ())


def count(kind: str) -> int:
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
    kind, index = parse(device)
    if kind == "cpu":
        return paddle.CPUPlace()
    if kind in BUILDS:
        return (paddle.CUDAPlace if kind == "gpu" else paddle.device.XPUPlace)(index or 0)
    return paddle.CustomPlace(kind, index or 0)  # type: ignore[attr-defined]


def device_of(tensor: Tensor) -> str:
    return _name_of_place(tensor.place)


def _name_of_place(place: Any) -> str:
    return str(place).removeprefix("Place(").removesuffix(")")


def _own_index(kind: str) -> int:
    selected = os.environ.get(f"FLAGS_selected_{kind}s", "").partition(",")[0]
    local_rank = membership.current("paddle").local_rank
    return int(selected or local_rank or 0)
