"""Filling a script's state from a snapshot or a checkpoint. All ranks do so together."""

import contextlib
from collections.abc import Container, Iterable, Iterator
from functools import partial
from typing import Any

from elastic.checkpoint.loading import Mismatch, MismatchError, load_state
from elastic.checkpoint.state import values
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import RankSync
from elastic.errors import TrainingError
from elastic.formatting import count
from elastic.runtime.data.streams import positions
from elastic.runtime.recovery.state.extras import this_extra_state
from elastic.runtime.recovery.state.rng import RngState
from elastic.runtime.recovery.state.settings import Origin
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.persist.checkpoint_dir import StoredCheckpoint


def load_into(
    state: object,
    source: Snapshot | StoredCheckpoint,
    *,
    name: str,
    agreement: RankSync,
    generators: RngState,
    own_digests: dict[str, int],
    is_newest: bool = True,
) -> None:
    """Loads the state in place, what is kept beside it, and the global generators.

    Messages call the source `name`. Unless it `is_newest`, a later state is loaded after it.
    """
    extra_state = this_extra_state()
    extra = source.extra
    with extra_state.with_added_parameters(state, extra, agreement.rank):
        _load_state(
            state,
            source,
            name=name,
            agreement=agreement,
            generators=generators,
            own_digests=own_digests,
        )
    if isinstance(state, dict) and not isinstance(state, positions.WithPositions):
        # Of a stream that the script has left for good.
        state.pop(positions.KEY, None)
    origin = Origin(
        name,
        size=source.world_size,
        size_now=agreement.size,
        is_this_launch=source.progress.run == extra_state.run,
        is_newest=is_newest,
    )

    def restore_extra() -> str | None:
        try:
            extra_state.restore(state, extra, origin, agreement.rank)
        except TrainingError as refusal:
            return str(refusal)
        return None

    refusals = agreement.gather(restore_extra) if extra else [restore_extra()]
    if refusal := next(filter(None, refusals), None):
        raise TrainingError(refusal)


def _load_state(
    state: object,
    source: Snapshot | StoredCheckpoint,
    *,
    name: str,
    agreement: RankSync,
    generators: RngState,
    own_digests: dict[str, int],
) -> None:
    def restore_generators() -> None:
        if own := source.generators(agreement.rank):
            generators.load(own)
        elif other := next(filter(None, map(source.generators, range(source.world_size))), b""):
            generators.adopt(other, own_digests, source.progress.step)

    is_far = isinstance(source, StoredCheckpoint) and not source.reader.folder.is_local
    load = partial(load_state, agreement, name, lambda: (source.state, None), state)
    try:
        try:
            load(remote=is_far, then=restore_generators)
        except MismatchError as error:
            reshaped = set(source.extra.get("reshaped", ()))
            if not reshaped and (error.mismatch.missing or error.mismatch.misshapen):
                raise
            unexpected = set(error.mismatch.unexpected)
            with _room_for(_additions((), state, source.state, unexpected, reshaped=reshaped)):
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
def _room_for(places: Iterable[tuple[dict[Any, Any], object]]) -> Iterator[None]:
    """Puts placeholders in the script's own dicts, which a load replaces with whatever it has."""
    # An older state, which is tried next, may need them as they were.
    with contextlib.ExitStack() as undo:
        for holder, step in list(places):
            if isinstance(old := holder.get(step), list):
                # In place, since the script may hold it by another name.
                undo.callback(old.extend, list(old))
                old.clear()
                continue
            if step in holder:
                undo.callback(holder.update, {step: old})
            else:
                undo.callback(holder.pop, step)
            holder[step] = None
        yield
        undo.pop_all()


def _additions(
    key: Key, live: object, saved: object, unexpected: Container[str], *, reshaped: Container[str]
) -> Iterator[tuple[dict[Any, Any], object]]:
    """Yields where the loop had added or reshaped something, which a new process builds without."""
    if isinstance(live, dict) and isinstance(saved, dict):
        for step, child in saved.items():
            # A tensor with no place is the mark of another model, except where nothing has one.
            may_be_added = values.is_plain(child) or bool(key and not live)
            below = (*key, step)
            if values.name_of(below) in reshaped:
                yield live, step
            elif step in live:
                yield from _additions(below, live[step], child, unexpected, reshaped=reshaped)
            elif may_be_added and values.name_of(below) in unexpected:
                yield live, step
