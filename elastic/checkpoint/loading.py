"""`load`: whole, or onto whatever layout a state has."""

import contextlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, overload

import numpy as np

from elastic import membership
from elastic.checkpoint import background
from elastic.checkpoint.background import log
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.load_plan import LoadPlan, materialize
from elastic.checkpoint.state import flatten, numbered, values
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import Fill, Frameworks, LocalTensor, ranks_of_call
from elastic.checkpoint.state.values import SCALARS
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.checkpoint.storage.reader import CheckpointReader
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, ByteGather, RankSync
from elastic.dtypes import Array, DType
from elastic.sharding.box import Box

_Path = str | os.PathLike[str]
_WHOLE: Any = object()
_KEYS_IN_A_MESSAGE = 20
_MOST_THREADS = 8
_WORTH_A_THREAD = 1 << 20


@dataclass(frozen=True)
class Mismatch:
    """The same on every rank, and false if there is none."""

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    # Each is a key, a colon, and how the two differ.
    misshapen: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.missing or self.unexpected or self.misshapen)

    def __str__(self) -> str:
        lines = []
        for title, keys in [
            ("missing from the checkpoint", self.missing),
            ("unexpected, since no rank has a place for them", self.unexpected),
            ("misshapen", self.misshapen),
        ]:
            more = len(keys) - _KEYS_IN_A_MESSAGE
            lines += [f"  {title}:"] * bool(keys) + [f"    {k}" for k in keys[:_KEYS_IN_A_MESSAGE]]
            lines += [f"    and {more} more"] * (more > 0)
        return "\n".join(lines)


class MismatchError(CheckpointError):
    """The state has not been changed."""

    mismatch = Mismatch()


@overload
def load(path: _Path) -> Any: ...


@overload
def load(
    path: _Path,
    into: object,
    *,
    strict: bool = True,
    cast: bool = False,
    alone: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Mismatch: ...


def load(
    path: _Path,
    into: object = _WHOLE,
    *,
    strict: bool = True,
    cast: bool = False,
    alone: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Any:
    """Fill `into` in place, on every rank unless `alone`. Without it, return the whole state.

    With `cast`, floating-point tensors take the dtype that they have in `into`.
    """
    background.wait()
    if into is _WHOLE:
        with flatten.gc_paused(), CheckpointReader(storage_path(path)) as reader:
            return materialize(reader.state, lambda _, array: array, {})
    if isinstance(into, SCALARS):
        raise CheckpointError(f"into={into!r} cannot be filled. Leave it out, or put it in a dict.")
    if isinstance(into, tuple) and any(isinstance(item, SCALARS) for item in into):
        raise CheckpointError(
            "a value in a tuple cannot be replaced. Make `into` a list or a dict."
        )
    ranks = ranks_of_call(alone)
    return load_on(ranks, storage_path(path), into, strict, cast, timeout)


def load_on(
    ranks: ByteGather,
    folder: StoragePath,
    into: object,
    strict: bool = True,
    cast: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
) -> Mismatch:
    with contextlib.ExitStack() as opened:

        def read() -> tuple[object, float]:
            reader = opened.enter_context(CheckpointReader(folder))
            return reader.state, reader.index.saved

        agreement = RankSync(ranks, f"load {folder}", timeout)
        return load_state(agreement, str(folder), read, into, strict, cast, not folder.is_local)


@flatten.gc_paused()
def load_state(
    agreement: RankSync,
    source: str,
    read: Callable[[], tuple[object, float | None]],
    into: object,
    strict: bool = True,
    cast: bool = False,
    remote: bool = False,
    then: Callable[[], None] = lambda: None,
) -> Mismatch:
    """`read` gives a state of lazy tensors, and when it was saved. `then` follows the filling."""
    rank = agreement.rank
    size = agreement.size
    times: list[float | None] = []
    matchings: list[LoadPlan] = []

    saved: object = None

    def read_and_match() -> dict[str, Any]:
        nonlocal saved
        saved, time = read()
        times.append(time)
        return match()

    def name_and_match(found: list[dict[str, Any]]) -> dict[str, Any]:
        nonlocal saved
        saved = _with_names(saved, matchings[0], found)
        vars(matchings.pop()).clear()
        return match()

    def match() -> dict[str, Any]:
        matchings.append(LoadPlan(into, saved, Frameworks(into, cast), rank, size, cast))
        return findings()

    def findings() -> dict[str, Any]:
        lists = ("missing", "misshapen", "skipped", "adoptable")
        found = {name: getattr(matchings[0], name) for name in lists}
        groups = {values.name_of(key): own for key, own in matchings[0].numbered.items()}
        return found | {"saved": times[0], "numbered": groups}

    def gather_findings(work: Callable[[], object]) -> list[dict[str, Any]]:
        return [theirs or findings() for _, theirs in agreement.gather_distinct(work)]

    def fill() -> None:
        _fill_all([fill[:2] for fill in matchings[0].fills.values()], agreement, remote)
        matchings[0].finish()
        then()

    try:
        found = gather_findings(read_and_match)
        if any(finding.get("numbered") for finding in found):
            found = gather_findings(partial(name_and_match, found))
        if len({finding["saved"] for finding in found}) > 1:
            raise CheckpointError(
                f"the ranks see different checkpoints at {source}. It is being replaced, or the "
                "nodes do not share that folder."
            )
        unclaimed = _skipped_by_all([finding["skipped"] for finding in found])
        matchings[0].unclaimed.update(unclaimed)
        adopted = set(_union(found, "adoptable"))
        unexpected = tuple(name for name in unclaimed if name not in adopted)
        mismatch = Mismatch(_union(found, "missing"), unexpected, _union(found, "misshapen"))
        if mismatch and strict:
            advice = "Nothing was loaded. With strict=False, what fits is."
            error = MismatchError(f"{source} does not fit the state.\n{mismatch}\n{advice}")
            error.mismatch = mismatch
            raise error
        if mismatch and rank == 0:
            log.warning("%s is loaded only in part.\n%s", source, mismatch)
        agreement.gather(fill)
        return mismatch
    finally:
        for matching in matchings:
            vars(matching).clear()  # Its closures refer back to it, and hold every tensor.


def _with_names(saved: object, matching: LoadPlan, findings: list[dict[str, Any]]) -> object:
    """Keys each numbered optimizer by name, from what all ranks have in its groups."""
    for key, own in matching.numbered.items():
        reports = (finding["numbered"].get(values.name_of(key)) for finding in findings)
        others = [
            [[numbered.Member(*member) for member in group] for group in groups]
            for groups in reports
            if groups is not None
        ]
        saved = numbered.with_names(saved, key, values.shown(key), [own, *others])
    return saved


def _union(findings: list[dict[str, Any]], kind: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for finding in findings for name in finding[kind]))


def _skipped_by_all(lists: list[list[str]]) -> list[str]:
    """A rank that skips a key skips all that is below it."""
    sets = [set(names) for names in lists]
    found = []
    for name in dict.fromkeys(name for names in lists for name in names):
        steps = name.split("/")
        above = {"/".join(steps[:depth]) for depth in range(1, len(steps) + 1)}
        if not any(above.isdisjoint(names) for names in sets):
            found.append(name)
    return found


def _fill_all(fills: list[tuple[LocalTensor, LazyTensor]], ranks: RankSync, remote: bool) -> None:
    neighbours = (membership.current().local_world_size or ranks.size) if ranks.size > 1 else 1
    threads = min(len(os.sched_getaffinity(0)) // neighbours, _MOST_THREADS)
    threads = _MOST_THREADS if remote else threads
    if threads < 2:
        for held, saved in fills:
            fill_tensor(held, saved, ranks.rank)
        return
    with ThreadPoolExecutor(threads) as pool:
        large = [(held, saved) for held, saved in fills if saved.nbytes >= _WORTH_A_THREAD]
        results = pool.map(lambda pair: fill_tensor(pair[0], pair[1], ranks.rank), large)
        for held, saved in fills:
            if saved.nbytes < _WORTH_A_THREAD:
                fill_tensor(held, saved, ranks.rank)
        list(results)


def fill_tensor(held: LocalTensor, saved: LazyTensor, rank: int) -> None:
    layout = held.layout
    shard = layout.shard(held.shape, rank) if layout else None
    if not saved.nbytes or (layout and not (shard and shard.pieces)):
        return

    read = partial(saved.read_shard, shard) if shard else partial(saved.read, Box.whole(held.shape))
    if layout and layout.partial and not layout.holds_first_term(rank):
        held.memory.write(_fill_with_nothing)
    elif saved.dtype is held.dtype:
        held.memory.write(read)
    else:
        held.memory.write(partial(_fill_with_cast, read, saved.dtype, held.dtype))


def _fill_with_nothing(out: Array) -> None:
    # Adding negative zero changes no bit, not even of a zero.
    out[...] = complex(-0.0, -0.0) if out.dtype.kind == "c" else -0.0


def _fill_with_cast(read: Fill, saved: DType, wanted: DType, out: Array) -> None:
    read(staged := np.empty(out.shape, saved.numpy))
    out[...] = saved.cast(staged, wanted)
