"""The forms in which a language model's batch may come."""

from collections.abc import Mapping
from typing import Any

from elastic.runtime.errors import TrainingError


def by_name(batch: Any) -> dict[str, Any]:
    """It has `labels`, or `input_ids` to make them from."""
    if not isinstance(batch, Mapping):
        parts = batch if isinstance(batch, tuple | list) else [batch]
        batch = dict(zip(("input_ids", "labels"), parts, strict=False))
    if "labels" not in batch and "input_ids" not in batch:
        raise TrainingError(f"a batch needs input_ids, and this one has {', '.join(batch)}.")
    return dict(batch)
