"""The registry of training frameworks, through which the core reaches one without importing it.

Each framework has a plugin, `frameworks/NAME/plugin.py`, which `elastic/__init__.py` registers and
which is imported on first use. A layer declares the part of a plugin that it calls as a protocol,
in its own types. `elastic.frameworks.plugin.Plugin` joins those parts into the whole interface.
"""

from __future__ import annotations

import sys

# Every process of ours imports this module, and the launcher's helpers must not wait for `typing`.
TYPE_CHECKING = False
if TYPE_CHECKING:
    import socket
    from collections.abc import Callable
    from typing import Protocol
else:
    Protocol = object

# As their packages are named. `elastic.init` prefers the first.
FRAMEWORKS = ("torch", "paddle")

_loaders: dict[str, Callable[[], ProcessPlugin]] = {}


class ProcessPlugin(Protocol):
    """What the launcher's helper processes ask of a framework."""

    @property
    def warm_start_problem(self) -> str | None:
        """Why workers cannot be forked with this release, if they cannot."""

    @property
    def serve_store(self) -> Callable[[socket.socket, str], None] | None:
        """Serves the job's store on a listening socket, until killed. None if rank 0 serves it."""

    def reseed(self) -> None:
        """Gives the global generators the fresh seeds that a new process would have."""

    def generator_state(self) -> bytes:
        """Returns the state of those generators, which shows whether they have been used."""

    def prepare_worker(self) -> None:
        """Prepares a forked worker, before its script runs."""

    def check_devices(self, indices: list[int], is_required: bool) -> None:
        """Raises `DeviceError` if an expected device is not listed, or one of these fails."""


def register(framework: str, load: Callable[[], ProcessPlugin]) -> None:
    """Registers the function that imports a framework's plugin."""
    _loaders[framework] = load


def plugin_of(framework: str) -> ProcessPlugin:
    """Returns a framework's plugin, which imports the framework. Cast it to the part you need."""
    return _loaders[framework]()


def imported_frameworks() -> list[str]:
    """Returns the frameworks that this process has already imported."""
    return [name for name in FRAMEWORKS if name in sys.modules]


def imported_plugins() -> list[ProcessPlugin]:
    """Returns the plugin of each framework that this process has already imported."""
    return [plugin_of(name) for name in imported_frameworks()]
