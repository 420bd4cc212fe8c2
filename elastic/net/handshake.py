"""Lets both ends of a connection prove that they have the token, which neither sends.

    client to server    a nonce
    server to client    a nonce, and an empty signed message, which is its proof
    client to server    its first signed message, which is its proof

The signatures are HMACs. Their key comes from the token, both nonces and the `purpose`, which
names what the client means to reach. Each covers its sender's role and its message's number. So a
message is of no use on another connection, in the other direction, or a second time, and whoever
relays a connection cannot add to it.

The server goes first, so that a false one gets nothing but a random number. Two ends with no token
take the same steps. The caller carries the bytes.
"""

import hmac
import secrets

# No protobuf message and no JSON starts with a zero, so an older release acts on none of this.
_MAGIC = b"\0elastic"
_NONCE_BYTES = 32
_SIGNATURE_BYTES = 32
_WITH_TOKEN = _MAGIC + b"\1"
_WITHOUT_TOKEN = _MAGIC + b"\0"


class HandshakeError(ConnectionError):
    """The other end is not to be trusted. The message says why."""


class NoHandshakeError(HandshakeError):
    """The other end does not know this handshake."""

    def __init__(self) -> None:
        super().__init__(
            "it is an older release of Elastic, or another program. "
            "Install the same version everywhere"
        )


class WrongTokenError(HandshakeError):
    """The server has a token, and the client has another or none."""


class OpenServerError(HandshakeError):
    """The client has a token, and the server has none to prove itself with."""


class Signer:
    """Signs what one end of a connection sends, and verifies what it receives, both in order."""

    def __init__(self, key: bytes, *, is_server: bool) -> None:
        self._key = key
        self._own_role = b"server" if is_server else b"client"
        self._other_role = b"client" if is_server else b"server"
        self._sent = 0
        self._received = 0

    def sign(self, message: bytes) -> bytes:
        signature = self._signature(self._own_role, self._sent, message)
        self._sent += 1
        return signature + message

    def verify(self, signed: bytes) -> bytes:
        """Returns the message without its signature, or raises `HandshakeError`."""
        message = signed[_SIGNATURE_BYTES:]
        expected = self._signature(self._other_role, self._received, message)
        if not hmac.compare_digest(signed[:_SIGNATURE_BYTES], expected):
            raise HandshakeError("a message was not signed with the token, or changed on its way")
        self._received += 1
        return message

    def _signature(self, role: bytes, number: int, message: bytes) -> bytes:
        return hmac.digest(self._key, role + number.to_bytes(8) + message, "sha256")


class ClientHandshake:
    """The client's part: send `greeting`, and give the server's answer to `finish`.

    `is_server_known` says that TLS vouches for the server, which then need not have a token.
    """

    def __init__(self, token: str | None, purpose: str, *, is_server_known: bool = False) -> None:
        self._token = token
        self._purpose = purpose
        self._is_server_known = is_server_known
        self._nonce = secrets.token_bytes(_NONCE_BYTES)
        self.greeting = _MAGIC + self._nonce

    def finish(self, answer: bytes) -> Signer:
        """Checks the server's proof, or raises `HandshakeError`."""
        token = self._token
        if answer.startswith(_WITHOUT_TOKEN):
            if token is not None and not self._is_server_known:
                raise OpenServerError("it has no token")
            token = None
        elif not answer.startswith(_WITH_TOKEN):
            raise NoHandshakeError
        elif token is None:
            raise WrongTokenError("it wants a token")
        body = answer[len(_WITH_TOKEN) :]
        key = _session_key(token, self._purpose, nonces=self._nonce + body[:_NONCE_BYTES])
        signer = Signer(key, is_server=False)
        try:
            signer.verify(body[_NONCE_BYTES:])
        except HandshakeError:
            raise WrongTokenError("the token was refused (it has another token)") from None
        return signer


def answer_greeting(token: str | None, purpose: str, greeting: bytes) -> tuple[bytes, Signer]:
    """The server's part. The client is a stranger until the signer has verified a message."""
    if not greeting.startswith(_MAGIC) or len(greeting) != len(_MAGIC) + _NONCE_BYTES:
        raise NoHandshakeError
    nonce = secrets.token_bytes(_NONCE_BYTES)
    key = _session_key(token, purpose, nonces=greeting[len(_MAGIC) :] + nonce)
    signer = Signer(key, is_server=True)
    header = _WITHOUT_TOKEN if token is None else _WITH_TOKEN
    return header + nonce + signer.sign(b""), signer


def _session_key(token: str | None, purpose: str, *, nonces: bytes) -> bytes:
    return hmac.digest((token or "").encode(), _MAGIC + nonces + purpose.encode(), "sha256")
