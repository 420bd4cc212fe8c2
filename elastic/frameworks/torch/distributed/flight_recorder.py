"""torch's flight recorder, which knows of the collectives of gloo and NCCL."""

import json
from typing import Any

from elastic.frameworks.torch import _compat

_DUMPS = _compat.flight_recorders()
_LONGEST_INPUTS = 120


def counts() -> tuple[int, int]:
    """Returns how many collectives have been enqueued, and how many completed, in all groups."""
    enqueued = 0
    completed = 0
    for status_by_group in _read("pg_status", with_entries=False):
        for status in status_by_group.values():
            # They are -1 before a group's first call.
            enqueued += max(int(status.get("last_enqueued_collective", 0)), 0)
            completed += max(int(status.get("last_completed_collective", 0)), 0)
    return enqueued, completed


def last_calls(most: int) -> tuple[list[str], bool]:
    """Describes the last calls, oldest first, and says whether any is still under way."""
    entries = [entry for recorded in _read("entries", with_entries=True) for entry in recorded]
    entries.sort(key=lambda entry: entry["time_created_ns"])
    is_busy = not all(entry["retired"] for entry in entries)
    return [_describe(entry) for entry in entries[-most:]], is_busy


def _read(key: str, *, with_entries: bool) -> list[Any]:
    """Returns one field of each library's recorder, where that is not empty."""
    only_active = False
    values = [json.loads(dump(with_entries, only_active)).get(key) for dump in _DUMPS]
    return [value for value in values if value]


def _describe(entry: dict[str, Any]) -> str:
    tensors = zip(entry["input_dtypes"], entry["input_sizes"], strict=False)
    inputs = " ".join(f"{dtype.lower()}{shape}" for dtype, shape in tensors)[:_LONGEST_INPUTS]
    name, description = entry["process_group"]
    group = {"default_pg": "world", "undefined": name, "": name}.get(description, description)
    return (
        f"{entry['profiling_name']}({inputs}) in group {group}, call {entry['collective_seq_id']}"
    )
