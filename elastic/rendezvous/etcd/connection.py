"""Connects to one member of etcd, and explains its failures."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeVar
from urllib.parse import quote

import grpc
from pyetcd import etcdrpc

from elastic.net.address import host_and_port
from elastic.net.security import SettingsError, Tls
from elastic.rendezvous.etcd.login import Login, Metadata
from elastic.rendezvous.options import EtcdSettings

# For each endpoint. A lease of 5 s that is renewed every second outlives two silent ones.
DEADLINE = 1.5
# etcd checks about ten passwords a second on each core.
LOGIN_DEADLINE = 120.0

_CHANNEL_OPTIONS: list[tuple[str, int | str]] = [
    # gRPC would send even loopback traffic to http_proxy.
    ("grpc.enable_http_proxy", 0),
    # A shared subchannel would bring its reconnect back-off along.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 128 << 20),
    # etcd hangs up on a client that pings more often than every 5 s, or with no call open.
    ("grpc.keepalive_time_ms", 6000),
    ("grpc.keepalive_permit_without_calls", 0),
    ("grpc.http2.max_pings_without_data", 0),
    # Which of these two applies depends on the version of gRPC.
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
]

# A member without a leader then fails at once, and ends its watches, where it would fall silent.
_REQUIRE_LEADER = ("hasleader", "true")

# etcd's codes for these differ between its versions. Its words do not.
_STALE_TOKEN = ("invalid auth token", "revision of auth store is old", "revision in header is old")
# What etcd says to a client that logged in while authentication was still off.
_NO_TOKEN = ("user name is empty", "permission denied")

# Words of gRPC or etcd, and ours. The first match counts.
_REASONS = [
    ("no leader", "no leader"),
    ("leader changed", "the leader changed"),
    ("space exceeded", "out of space; compact it, and start it with --auto-compaction-retention"),
    ("too many requests", "overloaded"),
    *((words, "login expired") for words in _STALE_TOKEN),
    ("connection refused", "connection refused"),
    ("no route to host", "no route to host"),
    ("network is unreachable", "network unreachable"),
    ("resolving", "host name not found"),
    ("resolution failed", "host name not found"),
    ("lookup failed", "host name not found"),
    ("timed out", "timed out"),
    ("deadline exceeded", "timed out"),
    ("wrong_version_number", "the server does not use TLS"),
    ("alert", "the TLS handshake failed; check --etcd-cert and --etcd-key"),
]

CONNECTION_LOST = "connection lost"
# Of the token, within one call.
_MOST_RENEWALS = 2

Result = TypeVar("Result")


class EtcdUnavailableError(Exception):
    """No endpoint answered, or there is no quorum. It may pass. The message is a short reason."""


class EtcdRefusedError(Exception):
    """Waiting will not help. The message says what will."""


class WrongServerError(EtcdRefusedError):
    """A refusal that is about one endpoint, so that another may still do."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class GoneError(Exception):
    """The lease or the revision that a request names does not exist."""


class Connection:
    """A channel that is never reused after a failure: a new one has no back-off to wait out."""

    def __init__(self, settings: EtcdSettings, endpoint: tuple[str, int], login: Login) -> None:
        self._settings = settings
        self._login = login
        self._address = host_and_port(*endpoint)
        self._channel = _open_channel(self._address, settings.tls)
        self.kv = etcdrpc.KVStub(self._channel)
        self.lease = etcdrpc.LeaseStub(self._channel)
        self._auth = etcdrpc.AuthStub(self._channel)
        # etcd declares these as streams both ways. We send one request, and when grpc.aio fails
        # to write to a stream, it reports "internal error" in place of the cause.
        self.keep_alive = self._stream("Lease/LeaseKeepAlive", etcdrpc.LeaseKeepAliveResponse)
        self.watch = self._stream("Watch/Watch", etcdrpc.WatchResponse)
        self.has_answered = False
        self.retired = asyncio.Event()
        self._users = 0

    def _stream(self, method: str, response: Any) -> "grpc.aio.UnaryStreamMultiCallable[Any, Any]":
        return self._channel.unary_stream(
            f"/etcdserverpb.{method}",
            request_serializer=lambda request: request.SerializeToString(),
            response_deserializer=response.FromString,
        )

    async def call(self, request: Callable[["Connection", Metadata], Awaitable[Result]]) -> Result:
        """Makes a request, logging in as needed, and turns gRPC's errors into ours."""
        async with self._in_use():
            try:
                result = await self._call_logged_in(request)
            except grpc.aio.AioRpcError as failure:
                error = self._explain(failure)
            except TimeoutError:
                error = EtcdUnavailableError("timed out")
            else:
                self.has_answered = True
                return result
            if isinstance(error, EtcdUnavailableError | WrongServerError):
                self.retired.set()
            raise error

    async def retire(self) -> None:
        """Closes the channel once its last call has ended."""
        async with self._in_use():
            self.retired.set()

    @contextlib.asynccontextmanager
    async def _in_use(self) -> AsyncIterator[None]:
        # Closing a channel cancels its calls, so that is left to the last of them.
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            if self.retired.is_set() and not self._users:
                await self._channel.close(None)

    async def _call_logged_in(
        self, request: Callable[["Connection", Metadata], Awaitable[Result]]
    ) -> Result:
        if not self._settings.user:
            return await request(self, (_REQUIRE_LEADER,))
        renewals = _MOST_RENEWALS
        while True:
            metadata = await self._login.metadata(self._address, self._log_in)
            try:
                return await request(self, metadata)
            except grpc.aio.AioRpcError as failure:
                has_token = len(metadata) > 1
                curable = _STALE_TOKEN if has_token else _NO_TOKEN
                if not renewals or not _mentions(failure, *curable):
                    raise
            renewals -= 1
            self._login.expired(metadata)

    async def _log_in(self) -> Metadata:
        settings = self._settings
        request = etcdrpc.AuthenticateRequest(name=settings.user, password=settings.password)
        async with self._in_use():
            reply = asyncio.ensure_future(
                self._auth.Authenticate(
                    request, metadata=(_REQUIRE_LEADER,), timeout=LOGIN_DEADLINE
                )
            )
            try:
                await asyncio.wait([reply], timeout=DEADLINE)
                # Only a member that has the request is worth the long wait.
                if not reply.done() and self._channel.get_state() != grpc.ChannelConnectivity.READY:
                    raise TimeoutError
                answer = await reply
                return (_REQUIRE_LEADER, ("token", answer.token))
            except grpc.aio.AioRpcError as failure:
                if not _mentions(failure, "authentication is not enabled"):
                    raise
                return (_REQUIRE_LEADER,)
            finally:
                reply.cancel()

    def _explain(self, failure: grpc.aio.AioRpcError) -> Exception:
        """Returns our error for one of gRPC's, with advice if waiting will not help."""
        code = failure.code()
        etcd = f"etcd at {self._address}"
        user = self._settings.user
        if _mentions(failure, "lease not found", "required revision"):
            return GoneError()
        if _mentions(failure, "authentication failed", "user name not found"):
            return EtcdRefusedError(
                f"{etcd} does not accept the user {user!r} with this password. "
                "Check --etcd-user and --etcd-password-file."
            )
        if _mentions(failure, "user name is empty"):
            return EtcdRefusedError(
                f"{etcd} wants a user and a password. Give --etcd-user and --etcd-password-file."
            )
        if _mentions(failure, "etcdserver: permission denied"):
            who = f"the user {user!r}" if user else "the user that --etcd-cert names"
            return EtcdRefusedError(
                f"{etcd} does not let {who} use the keys under {self._settings.prefix}. "
                "Grant it readwrite on that prefix, or choose another with --etcd-prefix."
            )
        if _mentions(failure, "request is too large", "larger than max"):
            return EtcdRefusedError(
                f"{etcd} refused a request as too large. "
                "Raise its --max-request-bytes, which is 1.5 MiB by default."
            )
        if _mentions(failure, "certificate_verify_failed"):
            return WrongServerError(
                "certificate not trusted",
                f"the certificate of {etcd} is not trusted, or has expired. "
                "Give the authority that signed it with --etcd-ca.",
            )
        if _mentions(failure, "hostname verification", "not in peer certificate"):
            return WrongServerError(
                "certificate is for another name",
                f"the certificate of {etcd} is for another name. "
                "Write the endpoint with a name or an address that the certificate lists.",
            )
        if code == grpc.StatusCode.UNIMPLEMENTED or _mentions(
            failure, "http1.x", "expected settings"
        ):
            return WrongServerError(
                "not an etcd v3 server",
                f"{self._address} is not an etcd v3 server. "
                "Give the client port of etcd 3.4 or later, which is usually 2379.",
            )
        if code == grpc.StatusCode.INVALID_ARGUMENT and not _mentions(failure, *_STALE_TOKEN):
            return EtcdRefusedError(
                f"{etcd} refused a request ({failure.details()}). Check its limits and its log."
            )
        return EtcdUnavailableError(self._reason(failure))

    def _reason(self, failure: grpc.aio.AioRpcError) -> str:
        for words, reason in _REASONS:
            if _mentions(failure, words):
                return reason
        if self.has_answered:
            return CONNECTION_LOST
        # A server that wants TLS, or a client certificate, often just hangs up.
        if self._settings.tls is None:
            return "connection closed; if it uses TLS, give --etcd-ca"
        if _mentions(failure, "handshake"):
            return "the TLS handshake failed; check that the server uses TLS"
        return "connection closed; check --etcd-cert and --etcd-key"


def _mentions(failure: grpc.aio.AioRpcError, *phrases: str) -> bool:
    details = (failure.details() or "").lower()
    return any(phrase in details for phrase in phrases)


def _open_channel(address: str, tls: Tls | None) -> grpc.aio.Channel:
    # With no scheme, a host named "unix" or "xds" would be taken for one.
    target = "dns:///" + quote(address, safe="[]:")
    if tls is None:
        return grpc.aio.insecure_channel(target, options=_CHANNEL_OPTIONS)
    try:
        tls.server_context()
        ca, key, cert = tls.read()
    except SettingsError as error:
        raise EtcdRefusedError(str(error)) from None
    # A certificate's file may hold its key too.
    private_key = (key or cert) if cert else None
    credentials = grpc.ssl_channel_credentials(ca, private_key, cert)
    name = [("grpc.ssl_target_name_override", tls.server_name)] if tls.server_name else []
    return grpc.aio.secure_channel(target, credentials, options=[*_CHANNEL_OPTIONS, *name])
