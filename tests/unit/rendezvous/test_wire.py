import dataclasses
import enum
import random
import typing

import pytest

from elastic.rendezvous.protocol import admin, codec, messages
from elastic.rendezvous.server import storage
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


def test_the_dataclasses_and_the_protos_have_the_same_fields():
    for name, proto in rendezvous_pb2.DESCRIPTOR.message_types_by_name.items():
        if not proto.oneofs_by_name.get("body"):
            fields = dataclasses.fields((vars(messages) | vars(admin) | vars(storage))[name])
            assert [field.name for field in fields] == [field.name for field in proto.fields]


def test_text_that_is_not_utf8_still_travels():
    sent = codec.encode_to_node(messages.Rejection("caf\udce9"))

    assert codec.decode_to_node(sent) == messages.Rejection("caf\\udce9")


@pytest.mark.parametrize("data", [b"", b"\xff\xff", b"GET / HTTP/1.1\r\n", b"\x12\x02\x22\x00"])
def test_garbage_is_a_wire_error(data):
    with pytest.raises(codec.WireError):
        codec.decode_from_node(data)
