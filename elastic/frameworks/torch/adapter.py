"""torch, as the core sees it."""

import functools
import signal
import socket
import sys

import torch
import torch.distributed

from elastic import versions
from elastic.framework import Adapter


def _reseed() -> None:
    # Not torch.seed(), which would also queue a seed for every device.
    torch.default_generator.seed()


def _generator_state() -> bytes:
    return bytes(torch.default_generator.get_state().tolist())


def _serve_store(listener: socket.socket, address: str) -> None:
    port = listener.getsockname()[1]
    open_store = functools.partial(
        torch.distributed.TCPStore,  # type: ignore[attr-defined]
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    try:
        _store = open_store()
    except RuntimeError:
        # The libuv server takes no open socket before torch 2.8, and some builds lack it.
        # The older server speaks the same protocol.
        _store = open_store(use_libuv=False)
    while True:
        signal.pause()


def _prepare_worker() -> None:
    # So only for a script that may compile.
    if "elastic.frameworks.torch.compile.preloaded" in sys.modules:
        sys.modules["elastic.frameworks.torch.compile.cache"].mend()


ADAPTER = Adapter(
    reseed=_reseed,
    generator_state=_generator_state,
    serve_store=_serve_store if torch.distributed.is_available() else None,
    prepare_worker=_prepare_worker,
    warm_start_problem=versions.TORCH_FOR_WARM_STARTS.problem(torch.__version__, "a warm start"),
)
