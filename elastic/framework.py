"""What the core asks of a training framework, which it never imports itself."""

import importlib
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass

_FRAMEWORKS = ("torch",)


@dataclass(frozen=True)
class Adapter:
    # Give the framework's global generators the fresh seeds that a new process would have.
    reseed: Callable[[], None]
    # Serve the store at which workers meet, on a listening socket, until killed.
    serve_store: Callable[[socket.socket, str], None] | None


def loaded_adapters() -> list[Adapter]:
    """The adapter of each framework that this process has already imported."""
    return [
        importlib.import_module(f"elastic.frameworks.{name}.adapter").ADAPTER
        for name in _FRAMEWORKS
        if name in sys.modules
    ]
