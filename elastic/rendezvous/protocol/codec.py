"""Messages to protobuf bytes and back. Fields are matched by name, and enums by value."""

import dataclasses
import enum
import functools
import typing
from collections.abc import Callable
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from elastic.rendezvous.protocol import admin
from elastic.rendezvous.protocol.messages import Directive, FromNode, JobState, ToNode
from elastic.v1 import rendezvous_pb2

SERVICE = "elastic.v1.Rendezvous"
METHOD = "Attend"
OPERATOR_SERVICE = "elastic.v1.Operator"
OPERATOR_METHODS = {
    admin.Describe: "DescribeJobs",
    admin.Drain: "DrainNode",
    admin.Resize: "ResizeJob",
    admin.Stop: "StopJob",
}

_T = TypeVar("_T")


class WireError(ValueError):
    """Bytes that are no message of ours."""


def encode_from_node(message: FromNode) -> bytes:
    return _encode(rendezvous_pb2.FromNode, message)


def encode_to_node(message: ToNode) -> bytes:
    if not isinstance(message, Directive):
        return _encode(rendezvous_pb2.ToNode, message)
    # Protobuf merges messages that follow one another, so all nodes share the record's bytes.
    own = {k: _plain(v) for k, v in vars(message).items() if v is not None and k != "record"}
    return _encode_record(message.record) + _envelope(rendezvous_pb2.ToNode, directive=own)


@functools.lru_cache(maxsize=8)
def _encode_record(record: JobState) -> bytes:
    return _envelope(rendezvous_pb2.ToNode, directive={"record": _plain(record)})


def decode_from_node(data: bytes) -> FromNode:
    return typing.cast(FromNode, _decode(rendezvous_pb2.FromNode(), FromNode, data))


def protocol_version_in(data: bytes) -> int | None:
    """Of a hello, which need not be one that this version can read."""
    try:
        message = rendezvous_pb2.FromNode.FromString(data)
    except DecodeError:
        return None
    return message.hello.protocol_version if message.HasField("hello") else None


def decode_to_node(data: bytes) -> ToNode:
    return typing.cast(ToNode, _decode(rendezvous_pb2.ToNode(), ToNode, data))


def encode(value: object) -> bytes:
    return _proto(value).SerializeToString()


def decode(kind: type[_T], data: bytes) -> _T:
    try:
        return typing.cast(_T, _reader(kind)(_proto_class(kind).FromString(data)))  # type: ignore[arg-type]
    except (DecodeError, ValueError) as error:
        raise WireError(f"malformed message: {error}") from None


def to_json(value: object) -> dict[str, Any]:
    return json_format.MessageToDict(
        _proto(value), preserving_proto_field_name=True, always_print_fields_with_no_presence=True
    )


def from_json(kind: type[_T], fields: dict[str, Any]) -> _T:
    try:
        proto = json_format.ParseDict(fields, _proto_class(kind)(), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise WireError(str(error)) from None
    return decode(kind, proto.SerializeToString())


def _proto_class(kind: type) -> type[Message]:
    return typing.cast(type[Message], getattr(rendezvous_pb2, kind.__name__))


def _proto(value: object) -> Message:
    return _proto_class(type(value))(**_plain(value))


def _encode(envelope: type[Message], message: object) -> bytes:
    field = _body_fields(envelope.DESCRIPTOR)[type(message).__name__]
    return _envelope(envelope, **{field: _plain(message)})


@functools.cache
def _body_fields(envelope: Descriptor) -> dict[str, str]:
    """Maps the name of each kind of message to the envelope's field for it."""
    return {
        field.message_type.name: field.name
        for field in envelope.fields
        if field.message_type is not None
    }


def _envelope(kind: type[Message], **body: object) -> bytes:
    return kind(**body).SerializeToString()


def _plain(value: Any) -> Any:
    if type(value) in (int, bool, float):
        return value
    if isinstance(value, str):
        # Arguments and file names can hold bytes that are not UTF-8, which protobuf refuses.
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    return {name: _plain(field) for name, field in vars(value).items() if field is not None}


def _decode(envelope: Message, kinds: Any, data: bytes) -> object:
    try:
        envelope.ParseFromString(data)
        body = envelope.WhichOneof("body")
        for kind in typing.get_args(kinds):
            if _body_fields(envelope.DESCRIPTOR)[kind.__name__] == body:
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
