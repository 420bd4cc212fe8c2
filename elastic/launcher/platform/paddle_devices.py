"""Finds the devices that Paddle would use here, and gives each worker its own."""

import importlib.util
import logging
import re
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from elastic.concurrency.exits import run_probe
from elastic.formatting import count
from elastic.launcher.errors import UsageError
from elastic.launcher.platform import devices

_log = logging.getLogger(__name__)

PLUGIN_SECONDS = 120.0

_PROBE = Path(__file__).parents[2] / "frameworks" / "paddle" / "device_probe.py"
_CUDA = "CUDA_VISIBLE_DEVICES"
_XPU_MASKS = ("XPULINK_VISIBLE_DEVICES", "XPU_VISIBLE_DEVICES")
# The first that is set counts. Kunlunxin's runtime reads CUDA's too.
_MASKS = {"gpu": (_CUDA,), "xpu": (*_XPU_MASKS, _CUDA)}


@dataclass(frozen=True)
class Selection:
    """The devices of this node's workers."""

    # As Paddle names it: cpu, gpu, xpu, or a plug-in's own name.
    kind: str = "cpu"
    # For each local rank, its index or indices among the visible devices.
    by_worker: tuple[str, ...] = ()
    # What Paddle must be told, since it does not find it by itself.
    backend: str = ""


def installed_paddle() -> Path | None:
    """Returns the folder of this interpreter's Paddle, without importing it."""
    spec = importlib.util.find_spec("paddle")
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return folder if folder and (folder / "version").is_dir() else None


class _Plugin(NamedTuple):
    kind: str
    devices: int


class PaddleDevices:
    """Looks at the machine, once for each question, as Paddle would."""

    def __init__(
        self,
        package: Path | None,
        python: str,
        environ: Mapping[str, str],
        root: Path = Path("/"),
        *,
        is_needed: bool = True,
    ) -> None:
        """`package` is the workers' Paddle, if we know where it is.

        Unless Paddle `is_needed`, a plug-in that cannot be loaded is no error.
        """
        self._is_needed = is_needed
        self._package = package
        self._python = python
        self._environ = environ
        self._root = root

    def count(self, kind: str | None = None) -> int:
        """Counts the devices that Paddle would use, or the `xpu` or `custom` ones."""
        if kind == "custom":
            return len(self._visible(self._plugin.kind)) if self._plugin else 0
        return len(self._visible(kind or self._kind))

    def select(self, flag: str, named: list[str], workers: int) -> Selection:
        """Deals out the `named` devices, which `flag` lists by number, or else all."""
        kind = self._kind
        on_cpu = kind == "cpu"
        # Paddle knows the back end of its own GPUs and XPUs.
        backend = {"cpu": "gloo", "gpu": "", "xpu": ""}.get(kind, "xccl")
        if on_cpu and not named:
            return Selection(backend=backend)
        if on_cpu and self._build not in (None, "cpu"):
            raise UsageError(
                f"{flag} names devices, but Paddle can use no {self._build.upper()} here. "
                "Check the driver and the variables that hide devices, or leave it out."
            )
        if on_cpu:
            # There is nothing to check them against, and the script may still read its variable.
            masked = any(name in self._environ for name in _XPU_MASKS)
            kind = "xpu" if masked or flag == "--xpus" else "gpu"
            visible = self._mask(kind)
        else:
            visible = self._visible(kind)

        indices = [_index_of(name, visible, flag=flag, kind=kind) for name in named]
        if named and len(named) < workers:
            raise UsageError(
                f"{flag} names {count(len(named), 'device')}, but --nproc_per_node is {workers}. "
                "Name one for each worker, or leave --nproc_per_node out."
            )
        if not indices:
            indices = [str(index) for index in range(max(workers, len(visible or ())))]
        # A lone worker gets them all.
        by_worker = [",".join(indices)] if workers == 1 else indices[:workers]
        return Selection(kind, tuple(by_worker), backend)

    @cached_property
    def _kind(self) -> str:
        if self._plugin:
            return self._plugin.kind
        candidates = ["xpu", "gpu"] if self._build is None else [self._build]
        return next((kind for kind in candidates if self._visible(kind)), "cpu")

    @cached_property
    def _build(self) -> str | None:
        """What the installed Paddle is compiled for."""
        if self._package is None:
            return None
        text = devices.read(self._package / "version" / "__init__.py")
        has = set(re.findall(r"^(\w+)_version\s*=\s*'[1-9]", text, re.MULTILINE))
        lacks = set(re.findall(r"^(\w+)_version\s*=\s*'False'", text, re.MULTILINE))
        if has & {"cuda", "hip"}:
            return "gpu"
        return "cpu" if lacks & {"xpu", "xpu_xre"} else "xpu"

    @cached_property
    def _plugin(self) -> _Plugin | None:
        """Asks Paddle, in another process, since only it can tell what a plug-in has."""
        beside = str(self._package.with_name("paddle_custom_device")) if self._package else ""
        folder = self._environ.get("CUSTOM_DEVICE_ROOT", beside)
        if not (folder and any(Path(folder).glob("*.so"))):
            return None
        command = [self._python, "-P", "-X", "faulthandler", str(_PROBE)]
        try:
            report = run_probe(command, PLUGIN_SECONDS, self._environ)
        except subprocess.TimeoutExpired:
            why = f"took over {PLUGIN_SECONDS:g} s"
        else:
            match = re.search(r"^custom device: (\S+) ([0-9]+)$", report.stdout, re.MULTILINE)
            if match:
                plugin = _Plugin(kind=match[1], devices=int(match[2]))
                return plugin if plugin.devices else None
            if report.ending.code == 0:
                return None
            why = report.ending.summary()
        # A job that may never import Paddle is not stopped for it.
        if not self._is_needed:
            _log.debug("ignoring the plug-ins in %s: the process that tried them %s", folder, why)
            return None
        raise UsageError(
            f"Paddle could not load the device plug-ins in {folder}: the process that tried {why}. "
            "Check the device's driver, or set CUSTOM_DEVICE_ROOT= to do without them."
        )

    def _visible(self, kind: str) -> list[str]:
        """Returns the machine's name for each device that workers will see."""
        mask = self._mask(kind)
        if kind == "cpu":
            return []
        if kind == "gpu":
            present = self._gpus
        elif kind == "xpu":
            present = sum(map(devices.may_open, self._root.glob("dev/xpu[0-9]*")))
        else:
            present = self._plugin.devices if self._plugin else 0
        return [str(index) for index in range(present)] if mask is None else mask[:present]

    @cached_property
    def _gpus(self) -> int:
        return devices.count_gpus(self._environ, self._root)

    def _mask(self, kind: str) -> list[str] | None:
        """Returns the devices that the variables leave visible, or None if they hide none."""
        names = _MASKS.get(kind, (f"{kind.upper()}_VISIBLE_DEVICES",))
        mask = next((self._environ[name] for name in names if name in self._environ), "all")
        entries = (entry.strip() for entry in mask.split(","))
        return None if mask == "all" else [entry for entry in entries if entry not in ("", "-1")]


def _index_of(name: str, visible: list[str] | None, *, flag: str, kind: str) -> str:
    """Converts the machine's number of a device to its index among the visible ones."""
    if visible is None:
        if not name.isdecimal():
            raise UsageError(f"{flag} must list the numbers of devices, as in 0,1, not {name!r}.")
        return name
    if name not in visible:
        raise UsageError(
            f"{flag} names device {name}, but the visible {kind} devices are "
            f"{','.join(visible) or 'none'}. Choose among those."
        )
    return str(visible.index(name))
