"""Opens gRPC ports and channels with the job's TLS, and explains their failures."""

import os
import re
import shlex

import grpc

from elastic.net.address import is_loopback
from elastic.net.handshake import HandshakeError, OpenServerError, WrongTokenError
from elastic.net.probe import Route
from elastic.net.security import INSECURE_VARIABLE, TOKEN_VARIABLE, Security

# The status of a server that is ours but does not lead. Its details say who does.
STANDBY = grpc.StatusCode.FAILED_PRECONDITION
_IN_CONFIG_FOLDER = "/elastic/token"
_USUAL_TOKEN_PATH = f".config{_IN_CONFIG_FOLDER}"
_CREATE_SECRET = (
    "openssl rand -hex 32 | "
    "kubectl create secret generic elastic-token --from-file=token=/dev/stdin"
)
# gRPC would follow each heartbeat with pings, to size a window that our messages never fill.
NO_BANDWIDTH_PROBES = ("grpc.http2.bdp_probe", 0)
_OPTIONS: list[tuple[str, object]] = [
    NO_BANDWIDTH_PROBES,
    # gRPC would send even loopback traffic to http_proxy.
    ("grpc.enable_http_proxy", 0),
    # A shared subchannel would bring its reconnect back-off along.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.max_receive_message_length", 256 << 20),
]
# Patterns in the details of gRPC's error, and what each means. The first match counts.
_TLS_FAILURES = [
    ("CERTIFICATE_VERIFY_FAILED", "its certificate is expired or not signed by --tls-ca"),
    ("(?i)peer name|hostname", "its certificate is for another name. Give --tls-server-name"),
    ("WRONG_VERSION_NUMBER", "it does not use TLS. Leave out the --tls flags, or turn it on"),
    ("ALERT_", "it refuses this client's certificate. Check --tls-cert and --tls-key"),
]


def listen(server: grpc.aio.Server | grpc.Server, address: str, security: Security) -> int:
    """Adds a port to a server, and returns its number."""
    # A Unix socket has no wire to listen in on.
    if security.tls is None or address.startswith("unix"):
        return server.add_insecure_port(address)
    ca, key, cert = security.tls.read()
    assert key is not None and cert is not None
    mutual = security.tls.mutual
    credentials = grpc.ssl_server_credentials(
        [(key, cert)], root_certificates=ca if mutual else None, require_client_auth=mutual
    )
    return server.add_secure_port(address, credentials)


def connect(route: Route, security: Security) -> grpc.aio.Channel:
    """Opens a channel. `calls` makes calls on it."""
    if security.tls is None or route.target.startswith("unix"):
        return grpc.aio.insecure_channel(route.target, options=_OPTIONS)
    # The target is an address by now, and the certificate is for the name that was dialled.
    name = security.tls.server_name or route.dialled
    if ":" in name:
        name = f"[{name}]"
    options = [*_OPTIONS, ("grpc.ssl_target_name_override", name)]
    credentials = grpc.ssl_channel_credentials(*security.tls.read())
    return grpc.aio.secure_channel(route.target, credentials, options=options)


def explain_handshake(error: HandshakeError, route: Route, security: Security) -> str:
    """Says why a server is not to be trusted, and what to do if it is the right one."""
    if isinstance(error, OpenServerError):
        return (
            f"{error}, so it cannot prove that it is yours. If it runs with --insecure, "
            "give --insecure here too, and no token"
        )
    if isinstance(error, WrongTokenError):
        return f"{error}. {_advise_on_token(route, security)}"
    return str(error)


def _advise_on_token(route: Route, security: Security) -> str:
    give_it = f"Give the job's token in --token-file or {TOKEN_VARIABLE}"
    if security.token is None:
        return f"Leave out --insecure and {INSECURE_VARIABLE}. {give_it}, unless it has your own"
    if not security.is_default_token:
        return give_it
    if "KUBERNETES_SERVICE_HOST" in os.environ:
        return f"Give every pod {TOKEN_VARIABLE} from one Secret, which `{_CREATE_SECRET}` makes"
    if route.own_address == route.endpoint_address or is_loopback(route.endpoint_address):
        return f"{give_it}. If it is another user's, use another port"
    host = route.dialled or route.endpoint_address
    path = security.token_path
    if path is None or not path.endswith(_IN_CONFIG_FOLDER):
        # A home that cannot keep a token here may be unable to there too.
        read = f"cat {_USUAL_TOKEN_PATH}"
        if path is not None:
            read += f" 2>/dev/null || cat {shlex.quote(path)}"
        fetch = shlex.join(["ssh", host, read])
        command = f"export {TOKEN_VARIABLE}=$({fetch})"
    else:
        # A configuration folder that is set here is most likely set there too.
        theirs = _USUAL_TOKEN_PATH if path == os.path.expanduser(f"~/{_USUAL_TOKEN_PATH}") else path
        source = f"[{host}]:{theirs}" if ":" in host else f"{host}:{theirs}"
        command = shlex.join(["scp", "-p", source, path])
    return f"{give_it} or, if it was given none, copy your own from there with `{command}`"


def explain_rejection(error: grpc.aio.AioRpcError, security: Security) -> str | None:
    """Says why trying again will not help, and what will. Returns None if it may."""
    code = error.code()
    details = error.details() or ""
    if code == grpc.StatusCode.UNIMPLEMENTED:
        return "it is some other gRPC service. For etcd, say so with a flag; else use another port"
    if code == grpc.StatusCode.RESOURCE_EXHAUSTED:
        return f"a message was too large for it ({details})"
    if security.tls is None:
        return None
    for pattern, why in _TLS_FAILURES:
        if re.search(pattern, details):
            return why
    return None


def explain_no_answer(route: Route, security: Security) -> str:
    """Guesses why a port says nothing. A server that refuses a handshake often just hangs up."""
    if route.target.startswith("unix"):
        guess = "the launcher that hosts it may be frozen"
    elif security.tls:
        guess = "it may want another --tls-cert"
    else:
        guess = "if it uses TLS, give --tls-ca"
    return f"it accepts connections, but no coordinator answers ({guess})"
