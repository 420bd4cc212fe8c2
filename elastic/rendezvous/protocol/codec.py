"""Converts the protocol's dataclasses to protobuf bytes or JSON, and back.

The coordinator is pure because it sees only frozen dataclasses. The tables below bind each message
to its proto; within a message, fields are matched by name and enums by value.

gRPC is handed bytes, and not generated stubs, so that the job's record is encoded once for all
nodes, and so that a hello of another protocol version can still be answered.
"""

import dataclasses
import enum
import functools
import typing
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message

from elastic.rendezvous.protocol import admin, messages, stored
from elastic.rendezvous.protocol.messages import Directive, FromNode, JobState, ToNode, wire_text
from elastic.v1 import rendezvous_pb2 as pb

SERVICE = "elastic.v1.Rendezvous"
METHOD = "Attend"
METHOD_PATH = f"/{SERVICE}/{METHOD}"
OPERATOR_SERVICE = "elastic.v1.Operator"
OPERATOR_METHODS: dict[type[admin.Describe | admin.AdminRequest], str] = {
    admin.Describe: "DescribeJobs",
    admin.Drain: "DrainNode",
    admin.Resize: "ResizeJob",
    admin.Stop: "StopJob",
    admin.ForceQuorum: "ForceJobQuorum",
}

# The messages on a node's stream, and the field of the envelope that carries each.
FROM_NODE_FIELDS: dict[type, str] = {
    messages.Hello: "hello",
    messages.Status: "status",
    messages.Heartbeat: "heartbeat",
}
TO_NODE_FIELDS: dict[type, str] = {
    messages.Directive: "directive",
    messages.JobEvent: "event",
    messages.Rejection: "rejection",
    messages.Heartbeat: "heartbeat",
    messages.Reconnect: "reconnect",
}
# The messages that travel, or are stored, with no envelope.
PROTOS: dict[type, type[Message]] = {
    admin.Describe: pb.Describe,
    admin.Drain: pb.Drain,
    admin.Resize: pb.Resize,
    admin.Stop: pb.Stop,
    admin.ForceQuorum: pb.ForceQuorum,
    admin.Overview: pb.Overview,
    admin.Done: pb.Done,
    stored.LeaderAddress: pb.LeaderAddress,
    stored.StoredJob: pb.StoredJob,
    messages.JobState: pb.JobState,
    messages.PeerReport: pb.PeerReport,
    messages.VoterSet: pb.VoterSet,
}

_T = TypeVar("_T")


class WireError(ValueError):
    """Bytes that are no message of ours."""


def encode_from_node(message: FromNode) -> bytes:
    field = FROM_NODE_FIELDS[type(message)]
    return pb.FromNode(**{field: _to_plain(message)}).SerializeToString()


def decode_from_node(data: bytes) -> FromNode:
    return typing.cast(FromNode, _open_envelope(pb.FromNode, FROM_NODE_FIELDS, data))


def encode_to_node(message: ToNode) -> bytes:
    if not isinstance(message, Directive):
        field = TO_NODE_FIELDS[type(message)]
        return pb.ToNode(**{field: _to_plain(message)}).SerializeToString()
    # Protobuf merges messages that follow one another, so all nodes share the record's bytes.
    rest = pb.ToNode(directive=_fields_of(message, omit="record"))
    return _encode_record(message.record) + rest.SerializeToString()


@functools.lru_cache(maxsize=8)
def _encode_record(record: JobState) -> bytes:
    return pb.ToNode(directive={"record": _to_plain(record)}).SerializeToString()


def decode_to_node(data: bytes) -> ToNode:
    return typing.cast(ToNode, _open_envelope(pb.ToNode, TO_NODE_FIELDS, data))


def protocol_version_in(data: bytes) -> int | None:
    """Returns the version of a hello, even one that this version cannot read; else None."""
    try:
        envelope = pb.FromNode.FromString(data)
    except DecodeError:
        return None
    return envelope.hello.protocol_version if envelope.HasField("hello") else None


def encode(message: object) -> bytes:
    """Encodes a message of a class in `PROTOS`."""
    return _to_proto(message).SerializeToString()


def decode(kind: type[_T], data: bytes) -> _T:
    """Decodes a message of a class in `PROTOS`."""
    try:
        return _from_proto(kind, PROTOS[kind].FromString(data))
    except (DecodeError, ValueError) as error:
        raise WireError(f"malformed message: {error}") from None


def to_json(message: object) -> dict[str, Any]:
    """Turns a message of a class in `PROTOS` into what `json` can write."""
    return json_format.MessageToDict(
        _to_proto(message),
        preserving_proto_field_name=True,
        always_print_fields_with_no_presence=True,
    )


def from_json(kind: type[_T], fields: dict[str, Any]) -> _T:
    """Reverses `to_json`. Fields that a later version has added are ignored."""
    try:
        proto = json_format.ParseDict(fields, PROTOS[kind](), ignore_unknown_fields=True)
    except json_format.ParseError as error:
        raise WireError(str(error)) from None
    return decode(kind, proto.SerializeToString())


def _to_proto(message: object) -> Message:
    return PROTOS[type(message)](**_fields_of(message))


def _to_plain(value: object) -> Any:
    """Turns a value into the dicts, lists and scalars that a proto's constructor takes."""
    if type(value) in (int, bool, float):
        return value
    if isinstance(value, str):
        return wire_text(value)
    if isinstance(value, tuple):
        return [_to_plain(item) for item in value]
    if isinstance(value, enum.Enum):
        return value.value
    return _fields_of(value)


def _fields_of(message: object, omit: str = "") -> dict[str, Any]:
    return {
        name: _to_plain(value)
        for name, value in vars(message).items()
        if value is not None and name != omit
    }


def _open_envelope(proto: type[Message], fields: Mapping[type, str], data: bytes) -> object:
    try:
        envelope = proto.FromString(data)
        body = envelope.WhichOneof("body")
        for kind, field in fields.items():
            if field == body:
                return _from_proto(kind, getattr(envelope, field))
    except (DecodeError, ValueError) as error:
        raise WireError(f"malformed message: {error}") from None
    raise WireError("message of an unknown kind")


def _from_proto(kind: type[_T], proto: Message) -> _T:
    return typing.cast(_T, _make_reader(kind)(proto))  # type: ignore[arg-type]


@functools.cache
def _make_reader(hint: Any) -> Callable[[Any], object]:
    """Makes the function that turns a protobuf value into one of this type."""
    if typing.get_origin(hint) is tuple:
        read_item = _make_reader(typing.get_args(hint)[0])
        return lambda items: tuple(map(read_item, items))
    # A scalar type or an enum converts by being called, and a dataclass is built so.
    build: Callable[..., object] = hint
    if not dataclasses.is_dataclass(hint):
        return build

    fields = []
    for name, field_hint in typing.get_type_hints(hint).items():
        options = typing.get_args(field_hint)
        is_optional = type(None) in options
        read_field = _make_reader(options[0] if is_optional else field_hint)
        fields.append((name, is_optional, read_field))

    def read(proto: Message) -> object:
        values = [
            None if is_optional and not proto.HasField(name) else read_field(getattr(proto, name))
            for name, is_optional, read_field in fields
        ]
        return build(*values)

    return read
