"""torch's flight recorder, which knows of the collectives of gloo and NCCL."""

import json
from typing import Any

from elastic.frameworks.torch import _compat

_DUMPS = _compat.flight_recorders()


def counts() -> tuple[int, int]:
    groups = [group for found in _read("pg_status", False) for group in found.values()]
    made, ended = (
        sum(max(int(group.get(key, 0)), 0) for group in groups)
        for key in ("last_enqueued_collective", "last_completed_collective")
    )
    return made, ended


def last_calls(most: int) -> tuple[list[str], bool]:
    entries = [entry for found in _read("entries", True) for entry in found]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    return list(map(_describe, entries[-most:])), not all(entry["retired"] for entry in entries)


def _read(key: str, with_entries: bool) -> list[Any]:
    return [found for dump in _DUMPS if (found := json.loads(dump(with_entries, False)).get(key))]


def _describe(entry: dict[str, Any]) -> str:
    tensors = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    given = " ".join(f"{dtype.lower()}{shape}" for dtype, shape in tensors)[:120]
    name, description = entry["process_group"]
    group = {"default_pg": "world", "undefined": name, "": name}.get(description, description)
    return f"{entry['profiling_name']}({given}) in group {group}, call {entry['collective_seq_id']}"
