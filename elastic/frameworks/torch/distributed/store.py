"""Serves torch's store on the node's address. Left to itself, torch listens on every address."""

import functools
import inspect
import logging
import socket
import traceback
from typing import Any

import torch.distributed

from elastic import membership
from elastic.collectives.store import MEETING_KEY
from elastic.concurrency.backoff import Backoff, wait_until
from elastic.net.listening import listen_as_worker

log = logging.getLogger(__name__)

_GLOO_RANKS_KEY = "elastic-meeting/gloo"
# After that the wait is left to gloo: a rank whose Python lacks us is never counted.
_GLOO_TIMEOUT = 60.0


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
    store = store_class(host_name, port, world_size, is_master, *arguments, **options)
    if world_size and world_size == membership.current().world_size > 1:
        _wait_for_gloo_ranks(store, world_size)
    return store


def _wait_for_gloo_ranks(store: Any, world_size: int) -> None:
    """Holds back a script's own gloo group until all ranks make one, as gloo itself would.

    gloo's wait cannot be ended, and a rank on another back end never joins it. That rank goes on to
    `elastic.init`, where this one then meets it, so that the difference is named.
    """
    backend = _backend_being_made()
    if "gloo" not in backend and backend != "undefined":
        return
    store.add(_GLOO_RANKS_KEY, 1)
    if backend != "gloo":
        return

    def have_all_come() -> bool:
        return bool(store.add(_GLOO_RANKS_KEY, 0) >= world_size)

    backoff = Backoff(first=0.0002, pollers=2 * world_size)
    wait_until(lambda: have_all_come() or store.check([MEETING_KEY]), _GLOO_TIMEOUT, backoff)
    if store.check([MEETING_KEY]) and not have_all_come():
        # Late, since most scripts never get here.
        from elastic.frameworks.torch.backend import meet_before_gloo

        meet_before_gloo(store)


def _backend_being_made() -> str:
    """Returns the `backend=` of the `init_process_group` that has called us, if one has."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        is_torchs = frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d"
        if is_torchs and frame.f_code.co_name == "init_process_group":
            return str(frame.f_locals.get("backend", ""))
    return ""
