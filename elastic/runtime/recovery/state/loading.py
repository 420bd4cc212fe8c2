"""Fills a script's state from a snapshot or a checkpoint. All ranks do so together."""

import contextlib
from collections.abc import Callable, Container, Iterable, Iterator
from functools import partial
from typing import Any

from elastic.checkpoint.loading import Mismatch, MismatchError, load_state
from elastic.checkpoint.shared_reads import host_groups
from elastic.checkpoint.state import values
from elastic.checkpoint.state.values import Key
from elastic.checkpoint.sync import RankSync
from elastic.errors import TrainingError
from elastic.formatting import count
from elastic.runtime.data.streams import positions
from elastic.runtime.recovery.context import RecoveryContext
from elastic.runtime.recovery.state.extras import this_extra_state
from elastic.runtime.recovery.state.rng import RngState
from elastic.runtime.recovery.state.settings import Origin
from elastic.snapshot.client.reader import Snapshot
from elastic.snapshot.persist.checkpoint_dir import StoredCheckpoint


def load_into(
    context: RecoveryContext,
    state: object,
    source: Snapshot | StoredCheckpoint,
    *,
    name: str,
    ranks: RankSync,
    is_newest: bool = True,
) -> None:
    """Loads the state in place, what is kept beside it, and the global generators.

    Messages call the source `name`. Unless it `is_newest`, a later state is loaded after it.
    """
    extra_state = this_extra_state()
    extra = source.extra
    rng = RngState(context.device)

    def restore_rng() -> None:
        own = source.generators(ranks.rank)
        if own:
            rng.load(own, source.progress.step)
            return
        each = map(source.generators, range(source.world_size))
        other = next(filter(None, each), None)
        if other:
            rng.adopt(other, context.own_digests, source.progress.step)

    with extra_state.with_added_parameters(state, extra, ranks.rank):
        _load_state(context, state, source, name=name, ranks=ranks, then=restore_rng)
    if isinstance(state, dict) and not isinstance(state, positions.WithPositions):
        # Of a stream that the script has left for good.
        state.pop(positions.KEY, None)
    origin = Origin(
        name,
        size=source.world_size,
        size_now=ranks.size,
        is_this_launch=source.progress.run == context.run,
        is_newest=is_newest,
    )

    def restore_extra() -> str | None:
        try:
            extra_state.restore(state, extra, origin=origin, rank=ranks.rank)
        except TrainingError as error:
            return str(error)
        return None

    refusals = ranks.gather(restore_extra) if extra else [restore_extra()]
    for refusal in refusals:
        if refusal:
            raise TrainingError(refusal)


def _load_state(
    context: RecoveryContext,
    state: object,
    source: Snapshot | StoredCheckpoint,
    *,
    name: str,
    ranks: RankSync,
    then: Callable[[], None],
) -> None:
    """Loads the state itself, with room for what the loop had added to it, and calls `then`."""
    load = partial(
        load_state,
        ranks,
        name,
        lambda: (source.state, None),
        state,
        folder=source.reader.folder if isinstance(source, StoredCheckpoint) else None,
        make_group=host_groups(context.store, context.timeout),
        then=then,
    )
    try:
        try:
            load()
        except MismatchError as error:
            reshaped = set(source.extra.get("reshaped", ()))
            if not reshaped and (error.mismatch.missing or error.mismatch.misshapen):
                raise
            unexpected = set(error.mismatch.unexpected)
            places = _additions((), state, source.state, unexpected=unexpected, reshaped=reshaped)
            with _placeholders_at(places):
                load()
    except MismatchError as error:
        if source.world_size != ranks.size and _only_lacks_merge_functions(error.mismatch):
            raise TrainingError(
                f"{name} is of {count(source.world_size, 'rank')}, and the job now has "
                f"{ranks.size}.\n{error.mismatch}\nOr fix the job's size with --nnodes."
            ) from None
        advice = "Give this job another --checkpoint-dir; nothing there has been changed."
        if isinstance(source, Snapshot):
            advice = "The script must build the same state each time that it starts."
        raise TrainingError(
            f"{name} is of another model, or another state.\n{error.mismatch}\n{advice}"
        ) from None


def _only_lacks_merge_functions(mismatch: Mismatch) -> bool:
    lines = mismatch.misshapen
    return bool(lines) and not mismatch.missing and all("merge function" in line for line in lines)


@contextlib.contextmanager
def _placeholders_at(places: Iterable[tuple[dict[Any, Any], object]]) -> Iterator[None]:
    """Puts placeholders in the script's own dicts, which a load replaces with whatever it has."""
    # An older state, which is tried next, may need them as they were.
    with contextlib.ExitStack() as undo:
        for holder, key in list(places):
            old = holder.get(key)
            if isinstance(old, list):
                # In place, since the script may hold it by another name.
                undo.callback(old.extend, list(old))
                old.clear()
                continue
            if key in holder:
                undo.callback(holder.update, {key: old})
            else:
                undo.callback(holder.pop, key)
            holder[key] = None
        yield
        undo.pop_all()


def _additions(
    path: Key, live: object, saved: object, *, unexpected: Container[str], reshaped: Container[str]
) -> Iterator[tuple[dict[Any, Any], object]]:
    """Yields where the loop had added or reshaped something, which a new process builds without."""
    if not (isinstance(live, dict) and isinstance(saved, dict)):
        return
    is_empty_subdict = bool(path) and not live
    for key, child in saved.items():
        child_path = (*path, key)
        name = values.name_of(child_path)
        # A tensor with no place is the mark of another model, except in an empty dict.
        may_be_added = values.is_plain(child) or is_empty_subdict
        if name in reshaped:
            yield live, key
        elif key in live:
            yield from _additions(
                child_path, live[key], child, unexpected=unexpected, reshaped=reshaped
            )
        elif may_be_added and name in unexpected:
            yield live, key
