"""Opens the framework's store, which has no authentication, on the node's address alone."""

import logging
import os
import socket

from elastic.net.address import is_loopback

_log = logging.getLogger(__name__)

_ANY_PORT = 9


def address_to_bind(host: str) -> str | None:
    """Returns the local address at which other nodes reach `host`, or None if none is known.

    That is so behind NAT, and for a name that resolves to loopback only here. May block.
    """
    if is_loopback(host):
        return "127.0.0.1" if host == "localhost" else host
    try:
        found = socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM)
        # IPv4 first.
        family, *_, target = min(found, key=lambda info: info[0])
        # Connecting a datagram socket picks a route, and sends nothing.
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)
            own = str(probe.getsockname()[0])
    except (OSError, UnicodeError) as error:
        _log.debug("cannot tell whether %s is local: %s", host, error)
        return None
    # A link-local address cannot be bound without its interface.
    is_usable = own == target[0] and not is_loopback(own) and not own.startswith("fe80:")
    return own if is_usable else None


def bound_socket(address: str | None, port: int) -> socket.socket:
    """Binds a socket to the address or, with none, to all of them."""
    is_ipv6 = socket.has_dualstack_ipv6() if address is None else ":" in address
    listener = socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if is_ipv6:
            listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        listener.bind((address or "", port))
    except OSError:
        listener.close()
        raise
    return listener


def listen_as_worker(host: str, port: int) -> socket.socket | None:
    """Listens for the store that rank 0 is about to serve. None leaves that to the framework.

    A script that names another host than the launcher has, such as localhost, may expect to be
    reached at any.
    """
    address = address_to_bind(host) if host == os.environ.get("ELASTIC_NODE_ADDRESS") else None
    if address is None or not port:
        return None
    try:
        listener = bound_socket(address, port)
    except OSError as error:
        # This process may serve it already. If not, the framework says what is wrong.
        _log.debug("cannot listen on port %d: %s", port, error)
        return None
    listener.listen(socket.SOMAXCONN)
    return listener
