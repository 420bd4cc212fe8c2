"""Holds the TLS settings and the shared token, for every port that we open or connect to."""

import hashlib
import hmac
import json
import os
import ssl
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

TOKEN_VARIABLE = "ELASTIC_TOKEN"
INSECURE_VARIABLE = "ELASTIC_INSECURE"
# Names a file of the launcher's, in memory, from which a worker reads its `Security`.
SECURITY_VARIABLE = "ELASTIC_SECURITY"
# Names the default token's file, for a worker in a container that hides the launcher's /proc.
TOKEN_PATH_VARIABLE = "ELASTIC_DEFAULT_TOKEN_PATH"
ETCD_PASSWORD_VARIABLE = "ELASTIC_ETCD_PASSWORD"
_LONGEST_SECRET = 1024
# So that a wrong path, such as a device's, is not read for ever.
_MOST_BYTES_READ = 4 << 20


class SettingsError(ValueError):
    """A flag or a file that cannot be used. The message never holds a secret."""


@dataclass(frozen=True)
class Tls:
    """Paths of PEM files. With no `ca`, peers are checked against the usual public roots."""

    ca: str | None = None
    cert: str | None = None
    key: str | None = None
    # As a server, demand a certificate that `ca` has signed.
    mutual: bool = False
    # As a client, expect this name in the server's certificate, and not the one dialled.
    server_name: str | None = None

    def read(self) -> tuple[bytes | None, bytes | None, bytes | None]:
        """Reads the roots, key and certificate. Call it at each use, to pick up renewed files."""
        ca, key, cert = (_read(path) if path else None for path in (self.ca, self.key, self.cert))
        return ca, key, cert

    def server_context(self) -> ssl.SSLContext:
        """Builds a server's context, and so checks the files: gRPC would not say what is wrong."""
        self.read()
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        try:
            if self.ca:
                context.load_verify_locations(self.ca)
        except ssl.SSLError:
            raise SettingsError(f"{self.ca} holds no certificate. Give a PEM file.") from None
        try:
            if self.cert:
                context.load_cert_chain(self.cert, self.key, password="")
        except ssl.SSLError:
            raise SettingsError(
                f"{self.cert} and {self.key} are not a certificate and its key. "
                "Give PEM files that belong together, with no passphrase."
            ) from None
        if self.mutual:
            context.verify_mode = ssl.CERT_REQUIRED
        return context


@dataclass(frozen=True)
class Security:
    """How one job protects its ports."""

    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None
    # Whether the token is the user's own, and not one that was given. Certificates can replace it.
    is_default_token: bool = False
    # Where the default token is kept, if anywhere.
    token_path: str | None = None

    @property
    def token_to_demand(self) -> str | None:
        """The token that a server asks for on a TCP port."""
        is_mutual = self.tls is not None and self.tls.mutual
        return None if is_mutual and self.is_default_token else self.token

    @property
    def authenticates(self) -> bool:
        """Whether a stranger is kept out."""
        return self.token is not None or (self.tls is not None and self.tls.mutual)

    def among_nodes(self) -> "Security":
        """Returns the settings for the ports on which nodes serve each other.

        Every such node has a certificate. It replaces the default token, which a coordinator with
        mutual TLS has not compared, and which may differ between nodes.
        """
        if self.is_default_token and self.tls and self.tls.ca and self.tls.cert:
            return Security(None, replace(self.tls, mutual=True))
        return self

    def dump(self) -> bytes:
        """Serializes to one line, with the token in it, for a process of our own."""
        return json.dumps(asdict(self)).encode()

    @classmethod
    def load(cls, data: bytes) -> "Security":
        fields = json.loads(data)
        tls = Tls(**fields["tls"]) if fields["tls"] else None
        return cls(**fields | {"tls": tls})

    def accepts(self, offered: bytes | None) -> bool:
        """Checks the token of a browser or `curl`, which has no handshake, in constant time."""
        token = self.token_to_demand
        if token is None:
            return True
        # Digests, so that the time taken does not tell the token's length either.
        ours = hashlib.sha256(token.encode()).digest()
        theirs = hashlib.sha256(offered or b"").digest()
        return hmac.compare_digest(ours, theirs)


def read_secret(path: str | None, from_environment: str | None, name: str) -> str | None:
    """Reads a file, or else the variable `name`, less the white space that editors add."""
    if path is not None:
        data = _read(path)
    elif from_environment:
        data = os.fsencode(from_environment)
    else:
        return None
    source = path or name
    # Bytes that are not UTF-8 become characters that are not printable.
    secret = data.decode("utf-8-sig", errors="surrogateescape").strip()
    if not secret:
        raise SettingsError(f"{source} is empty. Put the secret in it, on one line.")
    if len(secret) > _LONGEST_SECRET or not secret.isprintable():
        raise SettingsError(
            f"{source} must be one line of text, of at most {_LONGEST_SECRET} characters. "
            "Save it as UTF-8. `openssl rand -hex 32` makes a good one."
        )
    return secret


def _read(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(_MOST_BYTES_READ)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}. Check the path.") from None
