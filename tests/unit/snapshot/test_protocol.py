"""The agent's messages: their encoding, and their agreement with `agent.proto`."""

import dataclasses
import itertools
import json
import math
import os
import typing
from collections.abc import Sequence

import pytest

from elastic.errors import TrainingError
from elastic.net.address import AgentAddress
from elastic.net.rpc import ProtocolError
from elastic.snapshot.config import read_recovery_config
from elastic.snapshot.metadata import Inventory, PartMetadata, SnapshotId, TrainingProgress
from elastic.snapshot.protocol import codec, messages
from elastic.v1.agent_pb2 import AgentMessage

KINDS = typing.get_args(messages.Message)
PROGRESS = TrainingProgress("a-run", 1, 1, 0, 5, {"seed": 3}, unsaved=1.5, exempt=[])


def example(hint, numbers, *, with_optionals):
    """Builds a value of that type, in which no two numbers are alike."""
    arguments = typing.get_args(hint)
    if type(None) in arguments:
        return example(arguments[0], numbers, with_optionals=True) if with_optionals else None
    if typing.get_origin(hint) in (list, Sequence):
        return [example(arguments[0], numbers, with_optionals=with_optionals) for _ in range(2)]
    if hint is TrainingProgress:
        return PROGRESS
    if hint in (bool, int, float, str, bytes):
        return hint(next(numbers))
    fields = {
        name: example(field, numbers, with_optionals=with_optionals)
        for name, field in typing.get_type_hints(hint).items()
    }
    return hint(**fields)


@pytest.mark.parametrize("kind", KINDS)
def test_every_message_arrives_as_it_was_sent(kind):
    full = example(kind, itertools.count(1), with_optionals=True)
    bare = example(kind, itertools.count(1), with_optionals=False)
    zeros = example(kind, itertools.repeat(0), with_optionals=True)

    for sent in (full, bare, zeros):
        received = codec.decode(codec.encode(sent))
        assert type(received) is kind
        assert received == sent


def test_every_message_of_the_proto_has_a_class():
    in_proto = {field.message_type.name for field in AgentMessage.DESCRIPTOR.fields}

    assert in_proto == {kind.__name__ for kind in KINDS}


def test_a_folder_that_is_not_utf_8_and_an_endless_deadline_survive():
    terms = messages.RescueTerms([os.fsdecode(b"/caf\xe9")], False, math.inf, "ü")
    task = example(messages.WriterTask, itertools.count(), with_optionals=False)
    task = task._replace(rescue=terms)

    assert codec.decode(codec.encode(task)) == task


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b'{"request":"list"}',
        AgentMessage(say={"text": b"\xff"}).SerializeToString(),
        AgentMessage(copy_part={"part": {"progress": "[]"}}).SerializeToString(),
        AgentMessage(copy_part={}).SerializeToString(),
    ],
)
def test_what_is_no_message_is_a_protocol_error(data):
    with pytest.raises(ProtocolError):
        codec.decode(data)


def test_an_inventory_for_the_ranks_has_the_progress_of_each_snapshot_once():
    parts = [
        PartMetadata(
            snapshot=SnapshotId(1, number),
            rank=rank,
            progress=PROGRESS,
            plan_size=1,
            under_replicated_at=2,
            values_at=3,
            generators_at=4,
            size=5 + rank,
            to_save=False,
            is_copy=rank >= 8,
            base=SnapshotId(1, 1),
        )
        for number in (2, 3)
        for rank in range(16)
    ]
    inventory = Inventory(AgentAddress("id", "", 0), parts, SnapshotId(1, 2), 4)

    text = json.dumps(inventory.to_json())

    assert json.dumps(Inventory.from_json(json.loads(text))) == json.dumps(inventory)
    assert text.count("a-run") == 2


def test_a_rank_of_another_release_is_refused():
    node = messages.NodeInfo("run", read_recovery_config({}, {}), ["folder"])
    encoded = json.loads(json.dumps(node.to_json()))

    assert dataclasses.asdict(messages.NodeInfo.from_json(encoded)) == dataclasses.asdict(node)
    with pytest.raises(TrainingError, match="different releases"):
        messages.NodeInfo.from_json(encoded | {"protocol_version": 0})
