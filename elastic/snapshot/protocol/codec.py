"""Turns the classes of `messages.py` into protobuf bytes and back.

A class is bound to the message of its name, and its fields to the fields of their names. If the
two disagree, the first use of that class raises `TypeError`.
"""

import functools
import json
import typing
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NamedTuple

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError

from elastic.net.rpc import ProtocolError
from elastic.snapshot.metadata import TrainingProgress
from elastic.snapshot.protocol.messages import Message
from elastic.v1.agent_pb2 import AgentMessage

# The field of `AgentMessage` for each class, and the class for each field's name.
_BODIES = {
    field.message_type.name: field for field in AgentMessage.DESCRIPTOR.fields if field.message_type
}
_FIELD_OF = {kind: _BODIES[kind.__name__] for kind in typing.get_args(Message)}
_CLASS_OF = {field.name: kind for kind, field in _FIELD_OF.items()}


class _Converter(NamedTuple):
    """Converts one type to what protobuf's constructors take, and back from what it parses."""

    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


def encode(message: Message) -> bytes:
    """Returns the message as a serialized `AgentMessage`."""
    kind: type = type(message)
    field = _FIELD_OF[kind]
    body = _message_converter(kind, field.message_type).encode(message)
    return AgentMessage(**{field.name: body}).SerializeToString()


def decode(data: bytes) -> Message:
    """Returns the message in a serialized `AgentMessage`. Raises `ProtocolError`."""
    try:
        envelope = AgentMessage.FromString(data)
    except DecodeError:
        raise ProtocolError from None
    name = envelope.WhichOneof("body")
    if name is None:
        raise ProtocolError
    kind = _CLASS_OF[name]
    converter = _message_converter(kind, _FIELD_OF[kind].message_type)
    message: Message = converter.decode(getattr(envelope, name))
    return message


@functools.cache
def _message_converter(kind: type, descriptor: Descriptor) -> _Converter:
    hints = typing.get_type_hints(kind)
    differing = hints.keys() ^ set(descriptor.fields_by_name)
    if differing:
        raise TypeError(
            f"{kind.__name__} and its message in agent.proto differ in {sorted(differing)}. "
            "Change both, and run `make protos`."
        )
    fields = []
    for name, hint in hints.items():
        is_optional = NoneType in typing.get_args(hint)
        value_type = typing.get_args(hint)[0] if is_optional else hint
        converter = _field_converter(value_type, descriptor.fields_by_name[name])
        fields.append((name, is_optional, converter))

    def encode_fields(message: object) -> dict[str, object]:
        encoded = {}
        for name, _, converter in fields:
            value = getattr(message, name)
            if value is not None:
                encoded[name] = converter.encode(value)
        return encoded

    def decode_fields(parsed: Any) -> object:
        decoded = {}
        for name, is_optional, converter in fields:
            is_absent = is_optional and not parsed.HasField(name)
            decoded[name] = None if is_absent else converter.decode(getattr(parsed, name))
        return kind(**decoded)

    return _Converter(encode_fields, decode_fields)


def _field_converter(hint: Any, field: FieldDescriptor) -> _Converter:
    if typing.get_origin(hint) in (list, Sequence):
        item = _field_converter(typing.get_args(hint)[0], field)
        return _Converter(
            encode=lambda values: list(map(item.encode, values)),
            decode=lambda values: list(map(item.decode, values)),
        )
    if field.message_type:
        return _message_converter(hint, field.message_type)
    if hint is TrainingProgress:
        return _Converter(_encode_progress, _decode_progress)
    if hint is str and field.type == FieldDescriptor.TYPE_BYTES:
        return _Converter(_encode_text, _decode_text)
    # A number that the ranks have all-reduced may be a float, or one of NumPy's.
    return _Converter(hint, hint)


def _encode_text(text: str) -> bytes:
    # Python holds a file name's undecodable bytes as lone surrogates.
    return text.encode(errors="surrogatepass")


def _decode_text(data: bytes) -> str:
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        raise ProtocolError from None


def _encode_progress(progress: TrainingProgress) -> str:
    # Without the defaults, since every part of every snapshot carries it.
    defaults = TrainingProgress._field_defaults
    fields = {
        name: value
        for name, value in progress._asdict().items()
        if name not in defaults or value != defaults[name]
    }
    return json.dumps(fields, separators=(",", ":"))


def _decode_progress(text: str) -> TrainingProgress:
    try:
        return TrainingProgress(**json.loads(text))
    except (ValueError, TypeError, RecursionError):
        raise ProtocolError from None
