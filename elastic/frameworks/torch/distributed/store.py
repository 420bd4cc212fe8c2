"""Serves torch's store on the node's address. Left to itself, torch listens on every address."""

import functools
import logging
import socket
from typing import Any

import torch.distributed

from elastic.net.listening import listen_as_worker

log = logging.getLogger(__name__)


def serve_on(listener: socket.socket, address: str) -> Any:
    """Serves on a socket, for as long as the result lives, or another store that shares it."""
    open_server = functools.partial(
        torch.distributed.TCPStore,  # type: ignore[attr-defined]
        address,
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=listener.detach(),
    )
    try:
        return open_server()
    except RuntimeError as error:
        # The libuv server takes no open socket before torch 2.8, and some builds lack it.
        # The older server speaks the same protocol.
        log.debug("serving the store without libuv: %s", error)
        return open_server(use_libuv=False)


def open_store(
    host_name: str,
    port: int,
    world_size: int | None = None,
    is_master: bool = False,
    *arguments: Any,
    **options: Any,
) -> Any:
    """Takes the place of `TCPStore` in `init_process_group`, whose store then shares our server."""
    shares_server = is_master and options.get("multi_tenant")
    listener = listen_as_worker(host_name, port) if shares_server else None
    _server = serve_on(listener, host_name) if listener else None
    store_class: Any = torch.distributed.TCPStore  # type: ignore[attr-defined]
    return store_class(host_name, port, world_size, is_master, *arguments, **options)
