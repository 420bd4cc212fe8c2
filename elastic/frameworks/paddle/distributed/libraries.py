"""All that differs between the libraries. What every one of them lacks is not listed."""

from dataclasses import dataclass
from typing import Any

from elastic.collectives.vendor.backend import Lacks
from elastic.frameworks.paddle import _compat

_ON_A_DEVICE = Lacks(idle_receives=True, stopping=True)
_GLOO = Lacks(reduce_scatter=True, idle_receives=True, launches=True, stopping=True)
_WIDE = ("float32", "float64", "int32", "int64")
# What every vendor's library can be trusted with.
_NARROW = ("float32", "int32")


@dataclass(frozen=True)
class Library:
    name: str
    # The kind of device, or None for any that a plug-in adds.
    device: str | None
    paddle_class: str
    comes_with: str
    lacks: Lacks
    # The dtypes that it reduces.
    dtypes: tuple[str, ...]
    has_all_to_all: bool = True
    # If not, its calls stand in one line with the device's other work.
    has_streams: bool = True

    @property
    def is_installed(self) -> bool:
        return _compat.process_group_class(self.paddle_class) is not None

    def construct(
        self, store: Any, kind: str, rank: int, size: int, number: int, timeout: float
    ) -> Any:
        """gloo waits here for the other members, and the others in their first call."""
        before = [kind] * (self.device is None)
        after = [min(int(timeout * 1000), 2**31 - 1)] * (self.name == "nccl")
        group_class = _compat.process_group_class(self.paddle_class)
        return group_class.create(store, *before, rank, size, number, *after)


LIBRARIES = {
    library.name: library
    for library in (
        Library("nccl", "gpu", "ProcessGroupNCCL", "a CUDA build of Paddle", _ON_A_DEVICE, _WIDE),
        Library(
            "bkcl",
            "xpu",
            "ProcessGroupBKCL",
            "an XPU build of Paddle",
            _ON_A_DEVICE,
            _NARROW,
            has_streams=False,
        ),
        Library(
            "xccl", None, "ProcessGroupCustom", "a build for custom devices", _ON_A_DEVICE, _NARROW
        ),
        Library(
            "gloo",
            "cpu",
            "ProcessGroupGloo",
            "a build with gloo",
            _GLOO,
            _WIDE,
            has_all_to_all=False,
        ),
    )
}
