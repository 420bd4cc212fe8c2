"""What a party without the token can do with the messages of those who have it."""

import contextlib
import hashlib
import hmac

import pytest

from elastic.net.handshake import (
    ClientHandshake,
    HandshakeError,
    OpenServerError,
    WrongTokenError,
    answer_greeting,
)

TOKEN = "open sésame"


def connect():
    """Returns the signers of a client and of its server."""
    handshake = ClientHandshake(TOKEN, "job")
    answer, server = answer_greeting(TOKEN, "job", handshake.greeting)
    return handshake.finish(answer), server


def test_the_proof_is_an_hmac_of_the_role_under_a_key_from_both_nonces_and_the_purpose():
    greeting = ClientHandshake(TOKEN, "job").greeting

    answer, _ = answer_greeting(TOKEN, "job", greeting)

    key = hmac.new(TOKEN.encode(), greeting + answer[-64:-32] + b"job", hashlib.sha256).digest()
    assert answer[-32:] == hmac.new(key, b"server" + bytes(8), hashlib.sha256).digest()


@pytest.mark.parametrize(
    ("ours", "theirs", "purpose", "error"),
    [
        (TOKEN, "barley", "job", WrongTokenError),
        (TOKEN, TOKEN, "another job", WrongTokenError),
        (None, TOKEN, "job", WrongTokenError),
        (TOKEN, None, "job", OpenServerError),
    ],
)
def test_a_server_with_another_token_or_purpose_is_refused(ours, theirs, purpose, error):
    handshake = ClientHandshake(ours, "job")
    answer, _ = answer_greeting(theirs, purpose, handshake.greeting)

    with pytest.raises(error):
        handshake.finish(answer)


def test_a_recorded_answer_convinces_no_other_client():
    answer, _ = answer_greeting(TOKEN, "job", ClientHandshake(TOKEN, "job").greeting)

    with pytest.raises(WrongTokenError):
        ClientHandshake(TOKEN, "job").finish(answer)


def test_a_recorded_client_convinces_no_server_again():
    handshake = ClientHandshake(TOKEN, "job")
    answer, _ = answer_greeting(TOKEN, "job", handshake.greeting)
    order = handshake.finish(answer).sign(b"stop")

    _, server = answer_greeting(TOKEN, "job", handshake.greeting)

    with pytest.raises(HandshakeError):
        server.verify(order)


def test_a_servers_own_proof_is_no_proof_to_it():
    answer, server = answer_greeting(TOKEN, "job", ClientHandshake(None, "job").greeting)

    with pytest.raises(HandshakeError):
        server.verify(answer[-32:])


def test_a_relay_cannot_change_repeat_or_skip_a_message():
    client, server = connect()
    first, second, third = (client.sign(text) for text in (b"1", b"2", b"3"))
    assert server.verify(first) == b"1"

    for forged in (first, third, second[:-1] + b"9", second + b"0", b"2", b""):
        with pytest.raises(HandshakeError):
            server.verify(forged)

    assert server.verify(second) == b"2"


def test_no_damaged_answer_is_accepted():
    handshake = ClientHandshake(TOKEN, "job")
    answer, _ = answer_greeting(TOKEN, "job", handshake.greeting)
    accepted = []

    for index, byte in enumerate(answer):
        for damaged in (answer[:index], answer[:index] + bytes([byte ^ 1]) + answer[index + 1 :]):
            with contextlib.suppress(HandshakeError):
                accepted.append(handshake.finish(damaged))

    assert accepted == []
