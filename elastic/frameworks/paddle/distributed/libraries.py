"""Paddle's communication libraries: NCCL, BKCL, a plug-in's XCCL, and gloo."""

from dataclasses import dataclass
from typing import Any

from elastic.collectives.vendor.backend import Capabilities, CommInitArgs
from elastic.frameworks.paddle import _compat

_ON_A_DEVICE = Capabilities(abort=False)
_MAX_TIMEOUT_MS = 2**31 - 1
_WIDE = ("float32", "float64", "int32", "int64")
# What every vendor's library can be trusted with.
_NARROW = ("float32", "int32")


@dataclass(frozen=True)
class Library:
    """All that differs between the libraries."""

    name: str
    # The kind of device, or None for any that a plug-in adds.
    device: str | None
    paddle_class: str
    # What to install in order to get it.
    comes_with: str
    capabilities: Capabilities
    # The dtypes that it reduces.
    dtypes: tuple[str, ...]
    has_all_to_all: bool = True
    # If not, its calls share one stream with the device's other work.
    has_streams: bool = True

    @property
    def is_installed(self) -> bool:
        return _compat.process_group_class(self.paddle_class) is not None

    def construct(self, store: object, arguments: CommInitArgs, *, kind: str, number: int) -> Any:
        """Makes a group. gloo waits for the members here, and the others in their first call."""
        create = _compat.process_group_class(self.paddle_class).create
        rank = arguments.rank
        size = len(arguments.ranks)
        if self.device is None:
            return create(store, kind, rank, size, number)
        if self.name == "nccl":
            timeout_ms = min(int(arguments.timeout * 1000), _MAX_TIMEOUT_MS)
            return create(store, rank, size, number, timeout_ms)
        return create(store, rank, size, number)


LIBRARIES = {
    "nccl": Library(
        name="nccl",
        device="gpu",
        paddle_class="ProcessGroupNCCL",
        comes_with="a CUDA build of Paddle",
        capabilities=_ON_A_DEVICE,
        dtypes=_WIDE,
    ),
    "bkcl": Library(
        name="bkcl",
        device="xpu",
        paddle_class="ProcessGroupBKCL",
        comes_with="an XPU build of Paddle",
        capabilities=_ON_A_DEVICE,
        dtypes=_NARROW,
        has_streams=False,
    ),
    "xccl": Library(
        name="xccl",
        device=None,
        paddle_class="ProcessGroupCustom",
        comes_with="a build for custom devices",
        capabilities=_ON_A_DEVICE,
        dtypes=_NARROW,
    ),
    "gloo": Library(
        name="gloo",
        device="cpu",
        paddle_class="ProcessGroupGloo",
        comes_with="a build with gloo",
        capabilities=Capabilities(reduce_scatter=False, async_calls=False, abort=False),
        dtypes=_WIDE,
        has_all_to_all=False,
    ),
}
