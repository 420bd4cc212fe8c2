"""Filling a script's state from a snapshot or a checkpoint. All ranks do so together."""

import contextlib
from collections.abc import Container, Iterator
from functools import partial
from typing import Any

from elastic.checkpoint import values
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.loading import Mismatch, MismatchError, load_state
from elastic.checkpoint.ranks import Agreement
from elastic.checkpoint.values import Key
from elastic.phrases import count
from elastic.runtime.errors import TrainingError
from elastic.runtime.recovery.folder import Stored
from elastic.runtime.recovery.generators import Generators
from elastic.runtime.recovery.snapshot import Snapshot


def load_into(
    state: object,
    source: Snapshot | Stored,
    *,
    name: str,
    agreement: Agreement,
    generators: Generators,
    first_digests: dict[str, int],
) -> None:
    """Loads the state in place, and the global generators. Messages call the source `name`."""

    def restore_generators() -> None:
        if own := source.generators(agreement.rank):
            generators.load(own)
        elif other := next(filter(None, map(source.generators, range(source.world_size))), b""):
            generators.adopt(other, first_digests, source.progress.step)

    is_far = isinstance(source, Stored) and not source.reader.folder.renames
    load = partial(load_state, agreement, name, lambda: (source.state, None), state)
    try:
        try:
            load(remote=is_far, then=restore_generators)
        except MismatchError as error:
            if error.mismatch.missing or error.mismatch.misshapen:
                raise
            with _room_for(state, source.state, set(error.mismatch.unexpected)):
                load(remote=is_far, then=restore_generators)
    except MismatchError as error:
        if source.world_size != agreement.size and _is_only_for_want_of_merging(error.mismatch):
            raise TrainingError(
                f"{name} is of {count(source.world_size, 'rank')}, and the job now has "
                f"{agreement.size}.\n{error.mismatch}\nOr fix the job's size with --nnodes."
            ) from None
        advice = "Give this job another --checkpoint-dir; nothing there has been changed."
        if isinstance(source, Snapshot):
            advice = "The script must build the same state each time that it starts."
        raise TrainingError(
            f"{name} is of another model, or another state.\n{error.mismatch}\n{advice}"
        ) from None


def _is_only_for_want_of_merging(mismatch: Mismatch) -> bool:
    lines = mismatch.misshapen
    return bool(lines) and not mismatch.missing and all("merge function" in it for it in lines)


@contextlib.contextmanager
def _room_for(state: object, saved: object, unexpected: Container[str]) -> Iterator[None]:
    """What the loop had added to the script's own dicts, which a new process builds without."""
    added = list(_additions((), state, saved, unexpected))
    for holder, step in added:
        holder[step] = None
    try:
        yield
    except CheckpointError:
        # An older state, which is tried next, may not have them.
        for holder, step in added:
            del holder[step]
        raise


def _additions(
    key: Key, live: object, saved: object, unexpected: Container[str]
) -> Iterator[tuple[dict[Any, Any], object]]:
    if isinstance(live, dict) and isinstance(saved, dict):
        for step, child in saved.items():
            # A tensor with no place is the mark of another model, except where nothing has one.
            may_be_added = values.is_plain(child) or bool(key and not live)
            if step in live:
                yield from _additions((*key, step), live[step], child, unexpected)
            elif may_be_added and values.name_of((*key, step)) in unexpected:
                yield live, step
