"""Serves the daemon's read-only HTTP port: the status page, its JSON and the metrics."""

import asyncio
import base64
import contextlib
import hashlib
import logging
import socket
from collections.abc import Callable
from importlib import resources

from aiohttp import web

from elastic.net.address import is_loopback, split_host_and_port
from elastic.net.security import Security
from elastic.rendezvous.daemon import metrics
from elastic.rendezvous.daemon.status import as_json
from elastic.rendezvous.protocol.admin import Overview

# Seconds for a new client to make a request that we accept.
FIRST_REQUEST_DEADLINE = 10.0
# Seconds for it then to read the answer and make the next.
NEXT_REQUEST_DEADLINE = 75.0
# The jobs' own connections draw on the same file descriptors.
MOST_CONNECTIONS = 256
_ACCEPT_RETRY = 0.1

_PAGE = resources.files("elastic.rendezvous.daemon") / "page"
_ASSETS = {
    "/": (_PAGE / "index.html", "text/html"),
    "/page.js": (_PAGE / "page.js", "text/javascript"),
    "/mesh.js": (_PAGE / "mesh.js", "text/javascript"),
    "/theme.css": (resources.files("elastic.report") / "templates" / "theme.css", "text/css"),
    "/page.css": (_PAGE / "page.css", "text/css"),
    "/icon.svg": (_PAGE / "icon.svg", "image/svg+xml"),
}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
    "Server": "elastic-rendezvous",
}

_log = logging.getLogger(__name__)
# aiohttp logs a traceback for each malformed request, and quotes it, token and all.
_silent_logger = logging.Logger("silence", logging.CRITICAL + 1)


async def serve_web(
    host: str, port: int, overview: Callable[[], Overview], security: Security
) -> "WebServer":
    """Starts serving. Raises `OSError` if it cannot listen there."""
    found = await asyncio.get_running_loop().getaddrinfo(
        host or None, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
    )
    # IPv4 first: clients of `localhost` all try it, and not all of them try IPv6.
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    everywhere = address[0] == "::" and socket.has_dualstack_ipv6()
    listener = socket.create_server(address, family=family, dualstack_ipv6=everywhere)
    try:
        return WebServer(listener, overview, security)
    except BaseException:
        listener.close()
        raise


class _Routes:
    """Checks who may ask, and answers them."""

    def __init__(self, overview: Callable[[], Overview], security: Security, local: bool) -> None:
        self._overview = overview
        self._security = security
        # Any site that the user visits can point its own name at 127.0.0.1 (DNS rebinding).
        self._checks_host = local and security.token is None
        self._assets = {path: (file.read_bytes(), kind) for path, (file, kind) in _ASSETS.items()}

    def answer(self, request: web.BaseRequest) -> web.Response:
        if self._checks_host and not _names_loopback(request.headers.get("Host", "localhost")):
            return _text(403, "Without a token, this port answers only to localhost.")
        if request.path != "/healthz" and not self._security.accepts(_offered_token(request)):
            return _ask_for_token(request)
        if request.method not in ("GET", "HEAD"):
            return _text(405, "This port is read-only.", {"Allow": "GET, HEAD"})
        if request.path == "/healthz":
            return _text(200, "ok")
        if request.path == "/status.json":
            return self._status(request)
        if request.path == "/metrics":
            body = metrics.render(self._overview())
            return web.Response(body=body, headers={"Content-Type": metrics.CONTENT_TYPE})
        if request.path in self._assets:
            body, kind = self._assets[request.path]
            return web.Response(body=body, content_type=kind, charset="utf-8")
        return _text(404, "There is no such page. Try /, /status.json, /metrics or /healthz.")

    def _status(self, request: web.BaseRequest) -> web.Response:
        body = as_json(self._overview()).encode()
        # The page asks every second, for megabytes that have seldom changed.
        tag = f'"{hashlib.sha256(body).hexdigest()[:32]}"'
        if tag in request.headers.get("If-None-Match", ""):
            return web.Response(status=304, headers={"ETag": tag})
        return web.Response(body=body, content_type="application/json", headers={"ETag": tag})


class _Connection(web.RequestHandler):
    """aiohttp's handler of one client, with a deadline."""

    def __init__(self, server: web.Server) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(
            server,
            loop=loop,
            logger=_silent_logger,
            access_log=_silent_logger,
            auto_decompress=False,
        )
        self.deadline = asyncio.timeout(FIRST_REQUEST_DEADLINE)
        # It has made a request that we accepted.
        self.served = False
        self.lost = asyncio.Event()

    def connection_lost(self, exc: BaseException | None) -> None:
        super().connection_lost(exc)
        self.lost.set()


class WebServer:
    """Accepts clients itself, since aiohttp bounds neither their number nor a request's time."""

    def __init__(
        self, listener: socket.socket, overview: Callable[[], Overview], security: Security
    ) -> None:
        host, port = listener.getsockname()[:2]
        self.port: int = port
        self._listener = listener
        self._tls = security.tls.server_context() if security.tls else None
        self._routes = _Routes(overview, security, local=is_loopback(host))
        self._server = web.Server(self._handle)
        # Oldest first.
        self._clients: dict[asyncio.Task[None], _Connection] = {}
        listener.setblocking(False)
        self._accepting = asyncio.create_task(self._accept())

    async def close(self) -> None:
        tasks = [self._accepting, *self._clients]
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                client, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError as error:
                # Out of descriptors, most likely. Trying again at once would spin.
                _log.debug("cannot accept an HTTP client: %s", error)
                await asyncio.sleep(_ACCEPT_RETRY)
                continue
            # A cancelled task stays listed for a few turns of the loop.
            staying = [task for task in self._clients if not task.cancelling()]
            if len(staying) >= MOST_CONNECTIONS:
                # Turning the newcomer away would let idle clients lock everyone out.
                oldest_unserved = min(staying, key=lambda task: self._clients[task].served)
                oldest_unserved.cancel()
            connection = _Connection(self._server)
            task = asyncio.create_task(self._serve_client(client, connection))
            self._clients[task] = connection
            task.add_done_callback(self._clients.pop)
            # `sock_accept` does not yield while clients queue, and the jobs share this loop.
            await asyncio.sleep(0)

    async def _serve_client(self, client: socket.socket, connection: _Connection) -> None:
        # A failed handshake and a missed deadline are both an OSError.
        with contextlib.suppress(OSError):
            async with connection.deadline:
                transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                    lambda: connection, client, ssl=self._tls
                )
                try:
                    await connection.lost.wait()
                finally:
                    if not connection.lost.is_set():
                        transport.abort()

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        try:
            response = self._routes.answer(request)
        except Exception:
            _log.exception("cannot answer an HTTP request")
            response = _text(500, "The daemon failed to answer. Its log says why.")
        response.headers.update(_HEADERS)

        connection = request.protocol
        assert isinstance(connection, _Connection)
        # /healthz needs no token, so it earns no more time.
        if response.status >= 400 or request.path == "/healthz":
            response.force_close()
        else:
            connection.served = True
            # The deadline may have passed, or the client left, since the request was read.
            with contextlib.suppress(RuntimeError):
                now = asyncio.get_running_loop().time()
                connection.deadline.reschedule(now + NEXT_REQUEST_DEADLINE)
        return response


def _text(status: int, message: str, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(status=status, text=f"{message}\n", headers=headers)


def _ask_for_token(request: web.BaseRequest) -> web.Response:
    message = "Give the token as a Bearer token, or as the password."
    challenge = 'Basic realm="elastic-rendezvous", charset="UTF-8"'
    if _offered_token(request) is not None:
        message = f"The token was refused. {message}"
        if "X-Requested-With" in request.headers:
            # For Basic, a browser would hold the page's poll behind a dialog until it timed out.
            challenge = 'Bearer realm="elastic-rendezvous", error="invalid_token"'
    return _text(401, message, {"WWW-Authenticate": challenge})


def _names_loopback(header: str) -> bool:
    try:
        return is_loopback(split_host_and_port(header.lower(), 0)[0])
    except ValueError:
        return False


def _offered_token(request: web.BaseRequest) -> bytes | None:
    """Returns a Bearer token, or the password of Basic authentication."""
    header = request.headers.get("Authorization", "").encode(errors="surrogateescape")
    scheme, _, value = header.partition(b" ")
    if scheme.lower() == b"bearer":
        return value.strip()
    if scheme.lower() == b"basic":
        with contextlib.suppress(ValueError):
            return base64.b64decode(value.strip(), validate=True).partition(b":")[2]
    return None
