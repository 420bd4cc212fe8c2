"""`inspect`: what is in a checkpoint, for people and for programs."""

import json
import time
from collections.abc import Iterator
from typing import Any

from elastic.checkpoint import parts, values
from elastic.checkpoint.lazy import LazyTensor
from elastic.checkpoint.tool.sources import Source
from elastic.checkpoint.values import Key
from elastic.phrases import count, size

JSON_VERSION = 1
_WIDEST_NAME = 64
_LONGEST_VALUE = 70


def as_tree(source: Source) -> str:
    distinct = {tensor for _, tensor in parts.tensors(source.state)}
    facts = [source.format, count(len(distinct), "tensor"), size(sum(t.nbytes for t in distinct))]
    if reader := source.reader:
        saved = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(reader.index.saved))
        facts.append(f"saved by {count(reader.index.world_size, 'rank')} at {saved}")
    rows = list(_rows(source.state))
    columns = [[row[c] for row in rows if len(row) > 2] for c in range(4)]
    widths = [min(max(map(len, column), default=0), _WIDEST_NAME) for column in columns]
    lines = [f"{source.place}: {', '.join(facts)}"]
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row[:-1], widths, strict=False)]
        lines.append("  ".join([*cells, row[-1]]).rstrip())
    return "\n".join(lines)


def as_json(source: Source) -> str:
    entries: list[dict[str, Any]] = []
    firsts: dict[LazyTensor, Key] = {}
    for key, leaf in parts.leaves(source.state):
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
    for key, leaf in parts.leaves(state):
        for depth in range(1, len(key)):
            if key[:depth] != above[:depth]:
                yield (_indented(key[:depth]),)
        above, name = key, _indented(key)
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
