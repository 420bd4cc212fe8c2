"""Messages to protobuf bytes and back. Fields are matched by name, and enums by value."""

import dataclasses
import enum
import functools
import typing
from collections.abc import Callable
from typing import Any

from google.protobuf.message import DecodeError, Message

from elastic.rendezvous.messages import FromNode, ToNode
from elastic.v1 import rendezvous_pb2

SERVICE = "elastic.v1.Rendezvous"
METHOD = "Attend"


class WireError(ValueError):
    """Bytes that are no message of ours."""


def encode_from_node(message: FromNode) -> bytes:
    return _encode(rendezvous_pb2.FromNode, message)


def encode_to_node(message: ToNode) -> bytes:
    return _encode(rendezvous_pb2.ToNode, message)


def decode_from_node(data: bytes) -> FromNode:
    return typing.cast(FromNode, _decode(rendezvous_pb2.FromNode(), FromNode, data))


def decode_to_node(data: bytes) -> ToNode:
    return typing.cast(ToNode, _decode(rendezvous_pb2.ToNode(), ToNode, data))


def _encode(envelope: type[Message], message: object) -> bytes:
    return envelope(**{type(message).__name__.lower(): _plain(message)}).SerializeToString()


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        # Arguments and file names can hold bytes that are not UTF-8, which protobuf refuses.
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    if dataclasses.is_dataclass(value):
        return {name: _plain(field) for name, field in vars(value).items() if field is not None}
    return value


def _decode(envelope: Message, kinds: Any, data: bytes) -> object:
    try:
        envelope.ParseFromString(data)
        body = envelope.WhichOneof("body")
        for kind in typing.get_args(kinds):
            if kind.__name__.lower() == body:
                return _reader(kind)(getattr(envelope, body))
    except (DecodeError, ValueError) as error:
        raise WireError(f"malformed message: {error}") from None
    raise WireError("message of an unknown kind")


@functools.cache
def _reader(kind: Any) -> Callable[[Any], Any]:
    """The function that turns a protobuf value into a `kind`."""
    if typing.get_origin(kind) is tuple:
        read_item = _reader(typing.get_args(kind)[0])
        return lambda items: tuple(map(read_item, items))
    if not dataclasses.is_dataclass(kind):
        return typing.cast(Callable[[Any], Any], kind)

    fields = []
    for name, hint in typing.get_type_hints(kind).items():
        optional = type(None) in typing.get_args(hint)
        fields.append((name, optional, _reader(typing.get_args(hint)[0] if optional else hint)))
    build = typing.cast(Callable[..., Any], kind)
    return lambda proto: build(
        *[
            None if optional and not proto.HasField(name) else read(getattr(proto, name))
            for name, optional, read in fields
        ]
    )
