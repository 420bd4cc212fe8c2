import dataclasses
import enum
import random
import typing

import pytest

from elastic.rendezvous.protocol import codec, messages
from elastic.v1 import rendezvous_pb2


def example(kind, rng):
    arguments = typing.get_args(kind)
    if typing.get_origin(kind) is tuple:
        return tuple(example(arguments[0], rng) for _ in range(rng.randint(0, 2)))
    if arguments:
        return example(rng.choice(arguments), rng)
    if dataclasses.is_dataclass(kind):
        return kind(*(example(hint, rng) for hint in typing.get_type_hints(kind).values()))
    if issubclass(kind, enum.Enum):
        return rng.choice(list(kind))
    values = {int: [0, 7], float: [0.0, 0.1, float("inf")], str: ["", "é/\0"], bool: [False, True]}
    return rng.choice(values.get(kind, [None]))


def test_every_message_comes_back_as_it_was_sent():
    rng = random.Random(0)
    for _ in range(500):
        up = example(messages.FromNode, rng)
        down = example(messages.ToNode, rng)
        assert codec.decode_from_node(codec.encode_from_node(up)) == up
        assert codec.decode_to_node(codec.encode_to_node(down)) == down


def bindings(hint, proto):
    """Each dataclass within a type, with the proto that stands in its place."""
    for argument in typing.get_args(hint):
        yield from bindings(argument, proto)
    if dataclasses.is_dataclass(hint):
        yield hint, proto
        for name, field_hint in typing.get_type_hints(hint).items():
            yield from bindings(field_hint, proto.fields_by_name[name].message_type)


def test_the_dataclasses_and_the_protos_have_the_same_fields():
    roots = [(kind, proto.DESCRIPTOR) for kind, proto in codec.PROTOS.items()]
    for envelope, fields in [
        (rendezvous_pb2.FromNode.DESCRIPTOR, codec.FROM_NODE_FIELDS),
        (rendezvous_pb2.ToNode.DESCRIPTOR, codec.TO_NODE_FIELDS),
    ]:
        assert list(fields.values()) == [field.name for field in envelope.fields]
        roots += [(kind, envelope.fields_by_name[fields[kind]].message_type) for kind in fields]

    unbound = set(rendezvous_pb2.DESCRIPTOR.message_types_by_name)
    for root in roots:
        for kind, proto in bindings(*root):
            names = [field.name for field in dataclasses.fields(kind)]
            assert names == [field.name for field in proto.fields]
            unbound.discard(proto.name)

    assert unbound == {"FromNode", "ToNode"}


def test_text_that_is_not_utf8_still_travels():
    sent = codec.encode_to_node(messages.Rejection("caf\udce9"))

    assert codec.decode_to_node(sent) == messages.Rejection("caf\\udce9")


@pytest.mark.parametrize("data", [b"", b"\xff\xff", b"GET / HTTP/1.1\r\n", b"\x12\x02\x22\x00"])
def test_garbage_is_a_wire_error(data):
    with pytest.raises(codec.WireError):
        codec.decode_from_node(data)
