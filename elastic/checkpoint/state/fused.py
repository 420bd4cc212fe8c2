"""Keeps the fused weights of Paddle's fleet right when the `mp` degree changes.

Each rank divides such a layer's output by itself, as in `qkv(x).chunk(3)`. So two shards end to end
are `q0 k0 v0 q1 k1 v1`, where one process has `q0 q1 k0 k1 v0 v1`. With the split's `parts` a
checkpoint has one process's order. Without them it is in *rank order*, and fits only one degree.
"""

from dataclasses import replace

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import LocalTensor
from elastic.checkpoint.state.values import Key
from elastic.dtypes import Array
from elastic.sharding.box import Box
from elastic.sharding.layout import Layout, Split

HOW_TO_DECLARE = (
    "Set fused_parts on the layer's weight and bias to the ratio in which each rank divides the "
    "output: (1, 1, 1) for chunk(3), (1, 1) for PaddleNLP's fuse_attention_ffn, or (1,) if it is "
    "not fused or goes head by head."
)
# Of a fleet parameter's grid in a checkpoint.
_FLEET_AXES = (("tp",), ("tp", "replicas"))


def is_in_rank_order(layout: Layout | None) -> bool:
    """Returns whether it is the layout of a fused weight whose parts are unknown."""
    return layout is not None and any(split.is_fused and not split.parts for split in layout.splits)


def check_not_in_rank_order(key: Key, saved: LazyTensor) -> None:
    """Refuses to use a saved tensor as one process's if it is not."""
    if is_in_rank_order(saved.layout):
        _, degree = _tp_split(saved.layout)
        raise CheckpointError(
            f"{values.shown(key)} looks like a fused weight, and was saved in an order that fits "
            f"only mp={degree}. {HOW_TO_DECLARE} Then load it on that degree, and save it again."
        )


def in_order_of(live: LocalTensor, saved: LazyTensor, key: Key) -> LazyTensor:
    """Returns `saved` with its elements where `live` needs them, or raises if that is unknown."""
    own_split, own_degree = _tp_split(live.layout)
    is_fused = live.is_fused or (own_split is not None and own_split.is_fused)
    if not (is_fused or is_in_rank_order(saved.layout)):
        return saved

    saved_split, saved_degree = _tp_split(saved.layout)
    if saved_split is None or saved_split.parts:
        if is_in_rank_order(live.layout):
            raise _unknown_parts(key, "in one process's order", own_degree)
        return saved

    assert saved.layout is not None
    if saved.layout.grid.names not in _FLEET_AXES:
        if own_split and len(own_split.parts) == 1:
            return saved
        raise CheckpointError(
            f"{values.shown(key)} looks like a fused weight, and was saved in even shards, but not "
            "by fleet, so its order is unknown. If elastic-ckpt resharded it, load the original. "
            "If it is not fused or goes head by head, set fused_parts = (1,) on it."
        )
    if own_split and own_split.parts:
        return _in_one_process_order(saved, own_split, saved_degree)
    if own_degree == saved_degree:
        return saved
    raise _unknown_parts(key, f"on mp={saved_degree}", own_degree)


def _tp_split(layout: Layout | None) -> tuple[Split | None, int]:
    """Returns the split by tensor parallelism, and into how many shards."""
    if layout is None or layout.grid.size_of("tp") == 1:
        return None, 1
    axis = layout.grid.names.index("tp")
    split = next((split for split in layout.splits if split.axis == axis), None)
    return split, layout.grid.shape[axis] if split else 1


def _unknown_parts(key: Key, how_saved: str, degree: int) -> CheckpointError:
    then = " Then load it on the saved degree, and save it again." if degree == 1 else ""
    return CheckpointError(
        f"{values.shown(key)} looks like a fused weight. It was saved {how_saved}, and would be "
        f"scrambled on mp={degree}. {HOW_TO_DECLARE}{then}"
    )


def _in_one_process_order(saved: LazyTensor, split: Split, degree: int) -> LazyTensor:
    """Reorders a tensor that is `degree` shards end to end, each with its chunk of every part."""
    dim = split.dim
    length = saved.shape[dim]
    # Where each chunk belongs, in the order in which they were saved.
    chunks = [chunk for rank in range(degree) for chunk in split.ranges_at(length, degree, rank)]

    def read(box: Box, out: Array) -> None:
        saved_start = 0
        for start, stop in chunks:
            low = max(start, box.offsets[dim])
            high = min(stop, box.offsets[dim] + box.shape[dim])
            if low < high:
                source = box.along(dim, saved_start + low - start, high - low)
                target = box.along(dim, low, high - low)
                saved.read(source, out[target.slices_in(box)])
            saved_start += stop - start

    return replace(saved, read=read, layout=None)
