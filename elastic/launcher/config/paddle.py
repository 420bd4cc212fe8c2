"""Whether a job may be Paddle's, and what its workers then need."""

import argparse
import contextlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from elastic.launcher.config import values
from elastic.launcher.config.command import WorkerCommand
from elastic.launcher.config.paddle_flags import DEVICE_FLAGS, given
from elastic.launcher.errors import UsageError
from elastic.launcher.forkserver.sources import find_levels, import_path
from elastic.launcher.platform import devices
from elastic.launcher.platform.paddle_devices import PaddleDevices, Selection, installed_paddle
from elastic.rendezvous.coordinator.membership import MAX_WORKERS_PER_NODE

_IMPORTS_PADDLE = re.compile(rb"^[ \t]*(from|import) +(\w+, *)*paddle", re.MULTILINE)


@dataclass(frozen=True)
class PaddleConfig:
    # The command or the script says so. Otherwise Paddle is only installed.
    is_certain: bool
    devices: Selection
    overwrites_logs: bool


def read_workers(
    flags: argparse.Namespace,
    command: WorkerCommand,
    has_paddles_flags: bool,
    environ: Mapping[str, str],
) -> tuple[int, PaddleConfig | None]:
    """How many this node has, and what they need if they may use Paddle."""
    package = installed_paddle()
    is_certain = has_paddles_flags or _imports_paddle(command)
    is_ours = command.python == sys.executable
    needed = is_certain or (flags.nproc_per_node or "").strip().lower() == "custom"
    found = PaddleDevices(package if is_ours else None, command.python, environ, is_needed=needed)
    flag, named = _named_devices(flags)
    if flags.nproc_per_node is not None:
        workers = devices.count_workers(flags.nproc_per_node, environ, of_paddle=found.count)
    else:
        workers = len(named) or (found.count() if is_certain else 0) or 1
    if workers > MAX_WORKERS_PER_NODE:
        raise UsageError(f"--nproc-per-node can be at most {MAX_WORKERS_PER_NODE}, not {workers}.")
    if not (is_certain or package):
        return workers, None
    overwrites = values.truth("--log_overwrite", flags.log_overwrite or "0")
    return workers, PaddleConfig(is_certain, found.select(flag, named, workers), overwrites)


def _named_devices(flags: argparse.Namespace) -> tuple[str, list[str]]:
    used = [flag for flag in DEVICE_FLAGS if given(flags, flag)]
    if not used:
        return "", []
    if others := used[1:] + ["--virtual-local-rank"] * flags.virtual_local_rank:
        raise UsageError(f"{used[0]} and {others[0]} both choose devices. Give only one.")
    text = given(flags, used[0]) or ""
    named = [name.strip() for name in text.split(",")]
    if not all(named):
        raise UsageError(f"{used[0]} must list devices between commas, as in 0,1, not {text!r}.")
    return used[0], named


def _imports_paddle(command: WorkerCommand) -> bool:
    path = command.target if command.kind == "script" else None
    if command.kind == "module":
        spec = find_levels(command.target, import_path(command.first_import_folder))[-1][1]
        path = spec.origin if spec else None
    # Not a pipe, which could be read only once.
    if path and os.path.isfile(path):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            return bool(_IMPORTS_PADDLE.search(file.read(1 << 20)))
    return False
