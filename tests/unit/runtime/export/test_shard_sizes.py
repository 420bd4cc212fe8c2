"""Telling a rank's shard of a model from other tensors, by names and sizes alone."""

import pytest

from elastic.runtime.export.shard_sizes import ShardSizes, Weight

BLOCK = {"weight": 32, "bias": 8, "adapter.down": 8, "adapter.up": 16}


def weights_of(block):
    return [
        Weight([f"blocks.{block}.{name}"], size, size, True, trains="adapter" in name)
        for name, size in BLOCK.items()
    ]


def saved(key, blocks, only=""):
    return [
        (key.format(block=block, name=name), size)
        for block in blocks
        for name, size in BLOCK.items()
        if only in name
    ]


FIRST_STAGE = ShardSizes(own=weights_of(0), absent=weights_of(1))


@pytest.mark.parametrize("key", ["model.blocks.{block}.{name}", "h{block}_{name}", ""])
@pytest.mark.parametrize("only", ["", "adapter"])
def test_a_stage_is_a_shard_until_the_other_is_added(key, only):
    assert FIRST_STAGE.is_shard(saved(key, [0], only))
    assert not FIRST_STAGE.is_shard(saved(key, [0, 1], only))


def test_an_average_beside_the_weights_is_not_taken_for_the_other_stage():
    both = saved("blocks.{block}.{name}", [0]) + saved("ema.blocks.{block}.{name}", [0])
    assert FIRST_STAGE.is_shard(both)


@pytest.mark.parametrize(
    "tensors",
    [[("blocks.0.weight", 32)], [("logits", 32), ("labels", 8)]],
    ids=["one weight", "results"],
)
def test_what_is_whole_by_itself_is_no_shard(tensors):
    assert not FIRST_STAGE.is_shard(tensors)
