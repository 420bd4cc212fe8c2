"""`inspect`: what is in a checkpoint, for people and for programs."""

import json
import time
from collections.abc import Callable, Iterator
from math import prod
from typing import Any

import numpy as np

from elastic.checkpoint.cli.sources import Source
from elastic.checkpoint.state import discovery, values
from elastic.checkpoint.state.lazy import SLAB_BYTES, LazyTensor
from elastic.checkpoint.state.values import Key
from elastic.formatting import count, size
from elastic.sharding.box import Box

# MERGED
# `diff`: how two states differ, bit for bit, whatever their formats and layouts.


def differences(one: object, other: object, progress: Callable[[int], object]) -> Iterator[str]:
    ours = dict(discovery.leaves(one))
    theirs = dict(discovery.leaves(other))
    for key in ours | theirs:
        name = values.shown(key)
        if key not in theirs or key not in ours:
            yield f"{name}: only in {'A' if key in ours else 'B'}"
            continue
        a = ours[key]
        b = theirs[key]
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
    differing = 0
    largest = 0.0
    for slab in Box.whole(one.shape).slabs(SLAB_BYTES // one.dtype.size):
        a = one.array(slab).reshape(-1)
        b = other.array(slab).reshape(-1)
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


JSON_VERSION = 1
_WIDEST_NAME = 64
_LONGEST_VALUE = 70


def as_tree(source: Source) -> str:
    distinct = {tensor for _, tensor in discovery.tensors(source.state)}
    facts = [source.format, count(len(distinct), "tensor"), size(sum(t.nbytes for t in distinct))]
    if reader := source.reader:
        saved = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(reader.index.saved))
        facts.append(f"saved by {count(reader.index.world_size, 'rank')} at {saved}")
    rows = list(_rows(source.state))
    columns = [[row[c] for row in rows if len(row) > 2] for c in range(4)]
    widths = [min(max(map(len, column), default=0), _WIDEST_NAME) for column in columns]
    lines = [f"{source.path}: {', '.join(facts)}"]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False)]
        lines.append("  ".join([*cells, row[-1]]).rstrip())
    return "\n".join(lines)


def as_json(source: Source) -> str:
    entries: list[dict[str, Any]] = []
    firsts: dict[LazyTensor, Key] = {}
    for key, leaf in discovery.leaves(source.state):
        entry = {"name": values.name_of(key), "key": values.encode(list(key))}
        if isinstance(leaf, LazyTensor):
            first = firsts.setdefault(leaf, key)
            entry |= {"dtype": leaf.dtype.name, "shape": leaf.shape, "bytes": leaf.nbytes}
            entry["layout"] = str(leaf.layout) if leaf.layout else "whole"
            entry["tied_to"] = values.name_of(first) if first != key else None
        else:
            entry["value"] = values.encode(leaf)
        entries.append(entry)
    head: dict[str, Any] = {"version": JSON_VERSION, "format": source.format}
    if reader := source.reader:
        index = reader.index
        head |= {
            "format_version": index.version,
            "saved": index.saved,
            "world_size": index.world_size,
        }
    total = sum(tensor.nbytes for tensor in firsts)
    return json.dumps(head | {"bytes": total, "entries": entries})


def _rows(state: object) -> Iterator[tuple[str, ...]]:
    above: Key = ()
    firsts: dict[LazyTensor, Key] = {}
    for key, leaf in discovery.leaves(state):
        for depth in range(1, len(key)):
            if key[:depth] != above[:depth]:
                yield (_indented(key[:depth]),)
        above = key
        name = _indented(key)
        if not isinstance(leaf, LazyTensor):
            text = repr(leaf)
            yield name, text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}..."
        elif (first := firsts.setdefault(leaf, key)) != key:
            yield name, f"tied to {values.name_of(first)}"
        else:
            layout = str(leaf.layout or "")
            yield name, leaf.dtype.name, str(list(leaf.shape)), size(leaf.nbytes), layout


def _indented(key: Key) -> str:
    return "  " * (len(key) - 1) + values.shown(key[-1:])
