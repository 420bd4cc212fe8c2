"""`inspect` and `diff`: what is in a checkpoint, and how two differ."""

import json
import time
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from elastic.checkpoint.formats.source import Source
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.lazy import SLAB_BYTES, LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.formatting import count, size
from elastic.sharding.box import Box

JSON_VERSION = 1
_MAX_COLUMN_WIDTH = 64
_MAX_VALUE_LENGTH = 70
# A tensor's row has its name, dtype, shape and size in aligned columns, and then its layout.
_ALIGNED_COLUMNS = 4


def as_tree(source: Source) -> str:
    """Describes a checkpoint for people: a line of totals, and then one for each key."""
    tensors = discovery.distinct_tensors(source.state)
    total_bytes = sum(tensor.nbytes for tensor in tensors)
    facts = [source.format, count(len(tensors), "tensor"), size(total_bytes)]
    if source.reader:
        index = source.reader.index
        saved = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(index.saved))
        facts.append(f"saved by {count(index.world_size, 'rank')} at {saved}")

    rows = list(_rows(source.state))
    tensor_rows = [row for row in rows if len(row) > _ALIGNED_COLUMNS]
    widths = [
        min(max((len(row[column]) for row in tensor_rows), default=0), _MAX_COLUMN_WIDTH)
        for column in range(_ALIGNED_COLUMNS)
    ]
    lines = [f"{source.path}: {', '.join(facts)}"]
    for *cells, last_cell in rows:
        padded = [cell.ljust(width) for cell, width in zip(cells, widths, strict=False)]
        lines.append("  ".join([*padded, last_cell]).rstrip())
    return "\n".join(lines)


def _rows(state: object) -> Iterator[tuple[str, ...]]:
    previous_key: Key = ()
    first_keys: dict[LazyTensor, Key] = {}
    for key, leaf in discovery.leaves(state):
        # A heading for each container that begins here.
        for depth in range(1, len(key)):
            if key[:depth] != previous_key[:depth]:
                yield (_indented(key[:depth]),)
        previous_key = key
        name = _indented(key)
        if not isinstance(leaf, LazyTensor):
            text = repr(leaf)
            yield name, text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."
        elif leaf in first_keys:
            yield name, f"tied to {values.name_of(first_keys[leaf])}"
        else:
            first_keys[leaf] = key
            layout = str(leaf.layout or "")
            yield name, leaf.dtype.name, str(list(leaf.shape)), size(leaf.nbytes), layout


def _indented(key: Key) -> str:
    return "  " * (len(key) - 1) + values.shown(key[-1:])


def as_json(source: Source) -> str:
    """Describes a checkpoint for programs. Its fields are part of the public surface."""
    entries: list[dict[str, Any]] = []
    first_keys: dict[LazyTensor, Key] = {}
    for key, leaf in discovery.leaves(source.state):
        entry = {"name": values.name_of(key), "key": values.encode(list(key))}
        if isinstance(leaf, LazyTensor):
            first_key = first_keys.setdefault(leaf, key)
            entry |= {"dtype": leaf.dtype.name, "shape": leaf.shape, "bytes": leaf.nbytes}
            entry["layout"] = str(leaf.layout) if leaf.layout else "whole"
            entry["tied_to"] = values.name_of(first_key) if first_key != key else None
        else:
            entry["value"] = values.encode(leaf)
        entries.append(entry)

    fields: dict[str, Any] = {"version": JSON_VERSION, "format": source.format}
    if source.reader:
        index = source.reader.index
        fields["format_version"] = index.version
        fields["saved"] = index.saved
        fields["world_size"] = index.world_size
    fields["bytes"] = sum(tensor.nbytes for tensor in first_keys)
    fields["entries"] = entries
    return json.dumps(fields)


def differences(
    state_a: object, state_b: object, progress: Callable[[int], object]
) -> Iterator[str]:
    """Yields a line for each key that differs, bit for bit, whatever the formats and layouts."""
    leaves_a = dict(discovery.leaves(state_a))
    leaves_b = dict(discovery.leaves(state_b))
    for key in leaves_a | leaves_b:
        if key not in leaves_b:
            difference = "only in A"
        elif key not in leaves_a:
            difference = "only in B"
        else:
            difference = _compare_leaves(leaves_a[key], leaves_b[key], progress)
        if difference:
            yield f"{values.shown(key)}: {difference}"


def _compare_leaves(a: object, b: object, progress: Callable[[int], object]) -> str:
    if _summary(a) != _summary(b):
        return f"{_summary(a)[:80]} in A, {_summary(b)[:80]} in B"
    if isinstance(a, LazyTensor) and isinstance(b, LazyTensor):
        return _compare_elements(a, b, progress)
    return ""


def _summary(leaf: object) -> str:
    if isinstance(leaf, LazyTensor):
        return f"{leaf.dtype}{list(leaf.shape)}"
    return "{}" if leaf == {} else json.dumps(values.encode(leaf))


def _compare_elements(one: LazyTensor, other: LazyTensor, progress: Callable[[int], object]) -> str:
    differing = 0
    largest_gap = 0.0
    for slab in Box.whole(one.shape).slabs(SLAB_BYTES // one.dtype.size):
        a = one.array(slab).reshape(-1)
        b = other.array(slab).reshape(-1)
        progress(a.nbytes)
        # As bytes, so that NaN equals itself, and zero differs from negative zero.
        unequal_bytes = a.view(np.uint8) != b.view(np.uint8)
        if not unequal_bytes.any():
            continue
        unequal = unequal_bytes.reshape(a.size, -1).any(axis=1)
        differing += int(unequal.sum())
        wide = np.complex128 if a.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            gap = np.abs(a[unequal].astype(wide) - b[unequal].astype(wide)).max()
        # Unlike `max`, this keeps a NaN.
        largest_gap = float(np.maximum(largest_gap, gap))
    if not differing:
        return ""
    return f"{differing:,} of {prod(one.shape):,} elements differ, by up to {largest_gap:.3g}"
