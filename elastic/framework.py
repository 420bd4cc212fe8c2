"""What the core asks of a training framework, which it never imports itself."""

import importlib
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass

FRAMEWORKS = ("torch", "paddle")


@dataclass(frozen=True)
class Adapter:
    # Give the framework's global generators the fresh seeds that a new process would have.
    reseed: Callable[[], None]
    # The state of those generators, to tell whether something has seeded or used them.
    generator_state: Callable[[], bytes]
    # Serve the store at which workers meet, on a listening socket, until killed.
    serve_store: Callable[[socket.socket, str], None] | None
    # Called in a warm worker, before the script.
    prepare_worker: Callable[[], None] = lambda: None
    # Why workers cannot be forked with this release, if they cannot.
    warm_start_problem: str | None = None


def loaded_adapters() -> list[Adapter]:
    """The adapter of each framework that this process has already imported."""
    return [adapter_of(name) for name in FRAMEWORKS if name in sys.modules]


def adapter_of(framework: str) -> Adapter:
    adapter: Adapter = importlib.import_module(f"elastic.frameworks.{framework}.adapter").ADAPTER
    return adapter
