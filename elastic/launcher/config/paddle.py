"""Decides whether a job may be Paddle's, and so how many workers it has and on which devices."""

import argparse
import logging
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from elastic import options
from elastic.launcher.config.command import WorkerCommand
from elastic.launcher.config.paddle_flags import DEVICE_FLAGS, text_of
from elastic.launcher.errors import UsageError
from elastic.launcher.forkserver.sources import find_levels, import_path
from elastic.launcher.platform import devices
from elastic.launcher.platform.paddle_devices import PaddleDevices, Selection, installed_paddle
from elastic.rendezvous.coordinator.membership import MAX_WORKERS_PER_NODE

_log = logging.getLogger(__name__)

_SEARCHED_BYTES = 1 << 20


@dataclass(frozen=True)
class PaddleConfig:
    """What workers need if they may use Paddle."""

    # The command or the script says so. Otherwise Paddle is only installed.
    is_certain: bool
    devices: Selection
    overwrites_logs: bool


def read_workers(
    typed: argparse.Namespace,
    command: WorkerCommand,
    *,
    has_paddle_flags: bool,
    environ: Mapping[str, str],
) -> tuple[int, PaddleConfig | None]:
    """Returns how many workers this node has, and what they need if they may use Paddle."""
    package = installed_paddle()
    is_certain = has_paddle_flags or script_imports(command, "paddle")
    wants_plugin = (typed.nproc_per_node or "").strip().lower() == "custom"
    paddle_devices = PaddleDevices(
        # Another interpreter may have another Paddle.
        package if command.python == sys.executable else None,
        command.python,
        environ,
        is_needed=is_certain or wants_plugin,
    )
    flag, named = _named_devices(typed)
    if typed.nproc_per_node is not None:
        workers = devices.count_workers(
            typed.nproc_per_node, environ, of_paddle=paddle_devices.count
        )
    elif named:
        workers = len(named)
    elif is_certain:
        workers = paddle_devices.count() or 1
    else:
        workers = 1
    if workers > MAX_WORKERS_PER_NODE:
        raise UsageError(f"--nproc-per-node can be at most {MAX_WORKERS_PER_NODE}, not {workers}.")
    if not (is_certain or package):
        return workers, None
    overwrites_logs = options.boolean("--log_overwrite", typed.log_overwrite or "0")
    selection = paddle_devices.select(flag, named, workers)
    return workers, PaddleConfig(is_certain, selection, overwrites_logs)


def _named_devices(typed: argparse.Namespace) -> tuple[str, list[str]]:
    """Returns the flag that lists devices, if one does, and the devices."""
    used = [flag for flag in DEVICE_FLAGS if text_of(typed, flag)]
    if not used:
        return "", []
    flag, *others = used
    if typed.virtual_local_rank:
        others.append("--virtual-local-rank")
    if others:
        raise UsageError(f"{flag} and {others[0]} both choose devices. Give only one.")
    text = text_of(typed, flag) or ""
    named = [name.strip() for name in text.split(",")]
    if not all(named):
        raise UsageError(f"{flag} must list devices between commas, as in 0,1, not {text!r}.")
    return flag, named


def script_imports(command: WorkerCommand, prefixes: str) -> bool:
    """Whether the script's own file imports a package whose name starts with that pattern."""
    statement = re.compile(rf"^[ \t]*(from|import) +(\w+, *)*({prefixes})".encode(), re.MULTILINE)
    path = command.target if command.kind == "script" else None
    if command.kind == "module":
        _, spec = find_levels(command.target, import_path(command.first_import_folder))[-1]
        path = spec.origin if spec else None
    # Not a pipe, which could be read only once.
    if not (path and os.path.isfile(path)):
        return False
    try:
        with open(path, "rb") as file:
            return bool(statement.search(file.read(_SEARCHED_BYTES)))
    except OSError as error:
        _log.debug("cannot tell whether %s imports %s: %s", path, prefixes, error)
        return False
