"""TLS and the shared token, the same for every port that we open or connect to."""

import hashlib
import hmac
import json
import ssl
from dataclasses import asdict, dataclass, field
from pathlib import Path

TOKEN_VARIABLE = "ELASTIC_TOKEN"
# Names a file of the launcher's, in memory, from which a worker reads its `Security`.
SECURITY_VARIABLE = "ELASTIC_SECURITY"
ETCD_PASSWORD_VARIABLE = "ELASTIC_ETCD_PASSWORD"
_LONGEST_SECRET = 1024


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
        """Roots, key and certificate. Read at each use, so that renewed files are picked up."""
        ca, key, cert = (_read(path) if path else None for path in (self.ca, self.key, self.cert))
        return ca, key, cert

    def server_context(self) -> ssl.SSLContext:
        """Also the check of the files: gRPC would say only that it failed."""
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
    token: str | None = field(default=None, repr=False)
    tls: Tls | None = None

    @property
    def authenticates(self) -> bool:
        return self.token is not None or (self.tls is not None and self.tls.mutual)

    def dump(self) -> bytes:
        """One line, with the token in it, for a process of our own."""
        return json.dumps(asdict(self)).encode()

    @classmethod
    def load(cls, data: bytes) -> "Security":
        fields = json.loads(data)
        return cls(fields["token"], fields["tls"] and Tls(**fields["tls"]))

    def accepts(self, offered: bytes | None) -> bool:
        if self.token is None:
            return True
        # Digests, so that the time taken does not tell the token's length either.
        ours, theirs = (hashlib.sha256(t).digest() for t in (self.token.encode(), offered or b""))
        return hmac.compare_digest(ours, theirs)


def read_secret(path: str | None, from_environment: str | None, name: str) -> str | None:
    """From a file, or else from a variable, less the white space that editors and `echo` add."""
    if path is None and not from_environment:
        return None
    data = _read(path) if path is not None else str(from_environment).encode(errors="replace")
    source = path or name
    try:
        utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))
        secret = data.decode("utf-16" if utf16 else "utf-8-sig").strip()
    except UnicodeDecodeError:
        secret = "\0"
    if not secret:
        raise SettingsError(f"{source} is empty. Put the secret in it, on one line.")
    if len(secret) > _LONGEST_SECRET or not secret.isprintable():
        raise SettingsError(
            f"{source} must be one line of text, of at most {_LONGEST_SECRET} characters. "
            "`openssl rand -hex 32` makes a good one."
        )
    return secret


def _read(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            return file.read(1 << 22)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}. Check the path.") from None
