"""`diff`: how two states differ, bit for bit, whatever their formats and layouts."""

import json
from collections.abc import Callable, Iterator
from math import prod

import numpy as np

from elastic.checkpoint import parts, values
from elastic.checkpoint.lazy import SLAB_BYTES, LazyTensor
from elastic.sharding.box import Box


def differences(one: object, other: object, progress: Callable[[int], object]) -> Iterator[str]:
    ours, theirs = dict(parts.leaves(one)), dict(parts.leaves(other))
    for key in ours | theirs:
        name = values.shown(key)
        if key not in theirs or key not in ours:
            yield f"{name}: only in {'A' if key in ours else 'B'}"
            continue
        a, b = ours[key], theirs[key]
        if not (isinstance(a, LazyTensor) and isinstance(b, LazyTensor)):
            if _describe(a) != _describe(b):
                yield f"{name}: {_describe(a)[:80]} in A, {_describe(b)[:80]} in B"
        elif a.shape != b.shape or a.dtype is not b.dtype:
            yield f"{name}: {_describe(a)} in A, {_describe(b)} in B"
        elif how := _compare(a, b, progress):
            yield f"{name}: {how}"


def _describe(leaf: object) -> str:
    if isinstance(leaf, LazyTensor):
        return f"{leaf.dtype}{list(leaf.shape)}"
    return "{}" if leaf == {} else json.dumps(values.encode(leaf))


def _compare(one: LazyTensor, other: LazyTensor, progress: Callable[[int], object]) -> str:
    differing, largest = 0, 0.0
    for slab in Box.whole(one.shape).slabs(SLAB_BYTES // one.dtype.size):
        a, b = one.array(slab).reshape(-1), other.array(slab).reshape(-1)
        progress(a.nbytes)
        if (unequal := a.view(np.uint8) != b.view(np.uint8)).any():
            where = unequal.reshape(a.size, -1).any(axis=1)
            differing += int(where.sum())
            wide = np.complex128 if a.dtype.kind == "c" else np.float64
            with np.errstate(all="ignore"):
                gap = np.abs(a[where].astype(wide) - b[where].astype(wide)).max()
            largest = float(np.maximum(largest, gap))
    if not differing:
        return ""
    return f"{differing:,} of {prod(one.shape):,} elements differ, by up to {largest:.3g}"
