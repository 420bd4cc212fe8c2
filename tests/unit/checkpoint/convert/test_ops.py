"""Operations on lazy tensors, against NumPy's."""

import math
import random
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from elastic.checkpoint.convert import ops
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.dtypes import BY_NAME, as_bytes
from elastic.sharding import spmd
from elastic.sharding.box import Box
from elastic.sharding.grid import Grid, LayoutError
from elastic.sharding.layout import Layout, Split
from tests.unit.sharding.generated import random_layout
from tests.unit.sharding.test_spmd import KINDS, random_case

TP = Grid(("tp",), (2,), (0, 1))


def numbered(*shape, start=0, dtype=np.float32):
    return (np.arange(math.prod(shape)) + start).astype(dtype).reshape(shape)


def watched(array):
    """A lazy tensor, and the boxes that have been read from it."""
    tensor = LazyTensor.of_array(array)
    boxes = []
    return replace(tensor, read=lambda box, out: (boxes.append(box), tensor.read(box, out))), boxes


def lazily(rule, tensors):
    match rule:
        case spmd.Sections(sections, dim):
            return ops.split(*tensors, sections, dim)
        case spmd.Unstack(dim):
            return ops.unstack(*tensors, dim)
        case spmd.Concat(dim):
            return [ops.concat(tensors, dim)]
        case spmd.Stack(dim):
            return [ops.stack(tensors, dim)]
        case spmd.Transpose(dims):
            return [ops.transpose(*tensors, dims)]
        case spmd.Reshape(shape):
            return [ops.reshape(*tensors, shape)]
        case spmd.Slice(dims, starts, stops):
            return [ops.take(*tensors, dims, starts, stops)]
    return [ops.cast(*tensors, BY_NAME["float16"])]


def check_boxes(rng, tensor, expected):
    assert (tensor.shape, tensor.dtype.numpy) == (expected.shape, expected.dtype)
    assert b"".join(map(bytes, tensor.chunks())) == expected.tobytes()
    for _ in range(4 if expected.size else 0):
        offsets = tuple(rng.randrange(length) for length in tensor.shape)
        lengths = (rng.randint(1, n - at) for n, at in zip(tensor.shape, offsets, strict=True))
        box = Box(offsets, tuple(lengths))
        # With gaps, and with its dimensions in the opposite order.
        out = np.full((2, *box.shape), -1, expected.dtype).T.copy().T[0, ...]
        tensor.read(box, out)
        assert (out == expected[box.slices_in(Box.whole(tensor.shape))]).all()


@pytest.mark.parametrize("small_buffers", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_any_box_is_that_of_numpys_result(kind, small_buffers, monkeypatch):
    if small_buffers:
        for name, size in {"SLAB_BYTES": 64, "_BAND_BYTES": 128, "_TILE": 1}.items():
            monkeypatch.setattr(ops, name, size)
    rng = random.Random(f"{kind} {small_buffers}")
    for _ in range(60):
        rule, shapes, operation = random_case(rng, kind)
        arrays = [numbered(*shape, start=5000 * i) for i, shape in enumerate(shapes)]
        specs = [spmd.Spec(shape, random_layout(rng, shape, 6)) for shape in shapes]
        tensors = [
            replace(LazyTensor.of_array(array), layout=spec.layout)
            for array, spec in zip(arrays, specs, strict=True)
        ]
        results = lazily(rule, tensors)
        assert [(result.shape, result.layout) for result in results] == list(
            rule.forward(*specs).outputs
        )
        for result, expected in zip(results, operation(*arrays), strict=True):
            check_boxes(rng, result, expected)


@pytest.mark.parametrize("dim", [0, -1])
def test_grouped_heads_interleave_by_key_value_head(dim):
    rng = random.Random(0)
    q, k, v = (numbered(heads * 3, 5, start=100 * i) for i, heads in enumerate([4, 2, 2]))
    expected = np.concatenate([q[:6], k[:3], v[:3], q[6:], k[3:], v[3:]])
    if dim:
        q = q.T
        k = k.T
        v = v.T
        expected = expected.T
    layout = Layout(TP, (Split(0, dim % 2),))

    fused = ops.fuse([replace(LazyTensor.of_array(x), layout=layout) for x in (q, k, v)], dim, 2)

    check_boxes(rng, fused, expected)
    # Which is the point of interleaving: a plain cut gives each rank whole groups.
    assert fused.layout == layout
    for piece, array in zip(ops.unfuse(fused, (12, 6, 6), dim, 2), (q, k, v), strict=True):
        check_boxes(rng, piece, array)
        assert piece.layout == layout


def test_pieces_of_a_plainly_cut_weight_keep_its_axis():
    layout = Layout(TP, (Split(0, 0),))
    fused = replace(LazyTensor.of_array(numbered(8, 3)), layout=layout)
    assert [piece.layout for piece in ops.unfuse(fused, (4, 2, 2))] == [layout] * 3


@pytest.mark.parametrize("name", ["bfloat16", "float16", "float8_e5m2"])
def test_a_cast_rounds_as_torch_does(name):
    source = torch.randn(5000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    cast = ops.cast(LazyTensor.of_array(source.numpy()), BY_NAME[name])
    assert as_bytes(cast.array()) == source.to(getattr(torch, name)).view(torch.uint8).numpy().data


def test_a_box_reads_only_the_tensors_that_it_meets():
    tensors, reads = zip(*(watched(numbered(4, 6)) for _ in range(4)), strict=True)
    stacked = ops.stack([ops.concat(tensors[:2]), ops.concat(tensors[2:])])
    assert not any(reads)

    stacked.array(Box((1, 5, 2), (1, 2, 3)))

    assert reads == ([], [], [], [Box((1, 2), (2, 3))])


def test_a_transpose_passes_over_its_source_once_for_many_slabs():
    source, boxes = watched(array := numbered(2048, 2048))
    chunks = [bytes(chunk) for chunk in ops.transpose(source, (1, 0)).chunks()]
    assert len(chunks) > 1 and b"".join(chunks) == array.T.tobytes()
    assert boxes == [Box.whole(array.shape)]


def test_threads_share_a_transpose(monkeypatch):
    monkeypatch.setattr(ops, "_BAND_BYTES", 2048)
    turned = ops.transpose(LazyTensor.of_array(array := numbered(64, 500)), (1, 0))
    with ThreadPoolExecutor(4) as pool:
        rows = pool.map(turned.array, Box.whole(turned.shape).slabs(64))
    assert (np.concatenate(list(rows)) == array.T).all()


def test_memory_does_not_grow_with_the_tensor():
    terabyte = LazyTensor(BY_NAME["float32"], (1 << 18, 1 << 20), lambda _, out: out.fill(1))
    turned = ops.transpose(ops.cast(terabyte, BY_NAME["bfloat16"]), (1, 0))
    chunks = ops.fuse([turned, turned], groups=8).chunks()
    tracemalloc.start()
    try:
        for _ in range(10):
            assert np.frombuffer(next(chunks), turned.dtype.numpy)[-1] == 1
        assert tracemalloc.get_traced_memory()[1] < 100 << 20
    finally:
        tracemalloc.stop()


def test_joining_never_changes_a_dtype():
    tensors = [LazyTensor.of_array(numbered(2, dtype=dtype)) for dtype in (np.float32, np.float16)]
    with pytest.raises(LayoutError, match="one is float32 and another is float16"):
        ops.concat(tensors)
