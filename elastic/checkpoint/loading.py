"""`load`: reads a checkpoint whole, or into a live state of whatever layout."""

import contextlib
import logging
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, overload

import numpy as np

from elastic import membership
from elastic.checkpoint import background, shared_reads
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.load_plan import LoadPlan, TensorFill, materialize
from elastic.checkpoint.state import fused, numbered, values
from elastic.checkpoint.state.flatten import gc_paused
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.tensors import Fill, Frameworks, LocalTensor, ranks_of_call
from elastic.checkpoint.state.values import SCALARS
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from elastic.checkpoint.storage.reader import CheckpointReader
from elastic.checkpoint.sync import DEFAULT_TIMEOUT, ByteGather, RankSync, StoreByteGather
from elastic.dtypes import Array, DType
from elastic.net.security import TOKEN_VARIABLE
from elastic.sharding.box import Box

log = logging.getLogger(__name__)

_Path = str | os.PathLike[str]
# The default of `into`, since None is a state that a script may pass by mistake.
_WHOLE: Any = object()
_MAX_KEYS_SHOWN = 20
_MAX_THREADS = 8
# A smaller tensor takes less time to read than to hand to a thread.
_MIN_BYTES_FOR_THREAD = 1 << 20


@dataclass(frozen=True)
class Mismatch:
    """The keys in which a state and a checkpoint differ. The same on all ranks; false if none."""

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
            if keys:
                lines.append(f"  {title}:")
            lines += [f"    {key}" for key in keys[:_MAX_KEYS_SHOWN]]
            if len(keys) > _MAX_KEYS_SHOWN:
                lines.append(f"    and {len(keys) - _MAX_KEYS_SHOWN} more")
        return "\n".join(lines)


class MismatchError(CheckpointError):
    """A strict load has found that the checkpoint does not fit. The state is unchanged."""

    mismatch = Mismatch()


@overload
def load(path: _Path, *, fused_parts: fused.Ratios | None = None) -> Any: ...


@overload
def load(
    path: _Path,
    into: object,
    *,
    strict: bool = True,
    cast: bool = False,
    alone: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    fused_parts: fused.Ratios | None = None,
) -> Mismatch: ...


def load(
    path: _Path,
    into: object = _WHOLE,
    *,
    strict: bool = True,
    cast: bool = False,
    alone: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    fused_parts: fused.Ratios | None = None,
) -> Any:
    """Fills `into` in place, on every rank unless `alone`. Without it, returns the whole state.

    With `cast`, floating-point tensors take the dtype that they have in `into`. `fused_parts`
    gives the ratios of the fused layers of Paddle's fleet, where the checkpoint lacks them.
    """
    background.wait()
    if into is _WHOLE:
        with gc_paused(), CheckpointReader(storage_path(path)) as reader:
            state = fused.with_parts(reader.state, fused_parts)
            fused.check_parts_are_known(state, fused.AS_ARGUMENT)
            return materialize(state, lambda _, array: array, {})
    if isinstance(into, SCALARS):
        raise CheckpointError(f"into={into!r} cannot be filled. Leave it out, or put it in a dict.")
    if isinstance(into, tuple) and any(isinstance(item, SCALARS) for item in into):
        raise CheckpointError(
            "a value in a tuple cannot be replaced. Make `into` a list or a dict."
        )
    return load_on(
        ranks_of_call(alone),
        storage_path(path),
        into,
        strict=strict,
        cast=cast,
        timeout=timeout,
        fused_parts=fused_parts,
    )


def load_on(
    ranks: ByteGather,
    folder: StoragePath,
    into: object,
    *,
    strict: bool = True,
    cast: bool = False,
    timeout: float = DEFAULT_TIMEOUT,
    fused_parts: fused.Ratios | None = None,
) -> Mismatch:
    """Does what `load` does, among the given ranks."""
    with contextlib.ExitStack() as opened:

        def read() -> tuple[object, float]:
            reader = opened.enter_context(CheckpointReader(folder))
            return fused.with_parts(reader.state, fused_parts), reader.index.saved

        return load_state(
            RankSync(ranks, f"load {folder}", timeout),
            str(folder),
            read,
            into=into,
            strict=strict,
            cast=cast,
            folder=folder,
            make_group=_group_maker(ranks, timeout),
        )


def _group_maker(ranks: ByteGather, timeout: float) -> shared_reads.GroupMaker | None:
    member = membership.current()
    # Under another launcher, nodes have no token in common unless the user has given one.
    can_connect = member.has_launcher or member.nodes == 1 or os.environ.get(TOKEN_VARIABLE)
    if isinstance(ranks, StoreByteGather) and can_connect:
        return shared_reads.host_groups(ranks.store, timeout)
    return None


class _Report(TypedDict):
    """What one rank tells the others of its `LoadPlan`."""

    missing: list[str]
    misshapen: list[str]
    skipped: list[str]
    adoptable: list[str]
    # When the checkpoint that it sees was saved.
    saved: float | None
    numbered: dict[str, numbered.Groups]
    # Whether it would have its replicas read a part for it.
    shares_reads: bool


@gc_paused()
def load_state(
    sync: RankSync,
    source: str,
    read: Callable[[], tuple[object, float | None]],
    into: object,
    strict: bool = True,
    cast: bool = False,
    folder: StoragePath | None = None,
    make_group: shared_reads.GroupMaker | None = None,
    then: Callable[[], None] = lambda: None,
) -> Mismatch:
    """Fills `into` from a checkpoint or a snapshot. No rank changes it until all have a plan.

    `read` returns a state of lazy tensors, and when it was saved. `source` names it in messages.
    `then` runs after the filling, and its error too reaches every rank. A checkpoint has a
    `folder`, and with `make_group` its replicas share their reads.
    """
    saved: object = None
    saved_time: float | None = None
    plan: LoadPlan | None = None
    # From a disk, the page cache already serves a machine's ranks, and faster.
    shares_reads = bool(make_group and sync.size > 1 and folder and not folder.is_on_disk())

    def make_plan() -> _Report:
        nonlocal plan
        plan = LoadPlan(
            into, saved, Frameworks(into, cast), rank=sync.rank, size=sync.size, cast=cast
        )
        return _report(plan, saved_time, shares_reads)

    def read_and_plan() -> _Report:
        nonlocal saved, saved_time
        saved, saved_time = read()
        return make_plan()

    def name_parameters_and_plan(reports: list[_Report]) -> _Report:
        nonlocal saved
        assert plan is not None
        saved = _with_parameter_names(saved, plan, reports)
        plan.release()
        return make_plan()

    def gather_reports(work: Callable[[], _Report]) -> list[_Report]:
        replies = sync.gather_distinct(work)
        assert plan is not None
        return [theirs or _report(plan, saved_time, shares_reads) for _, theirs in replies]

    def fill_one(fill: TensorFill) -> None:
        fill_tensor(fill.target, fill.source, sync.rank)

    def fill_rest(fills: list[TensorFill], unclaimed: list[str]) -> None:
        assert plan is not None
        plan.unclaimed.update(unclaimed)
        _fill_all(fills, fill_one, sync.size, remote=bool(folder and folder.may_be_bucket()))
        plan.finish()
        for device in {fill.target.memory.device for fill in plan.fills.values()}:
            if device:
                device.end_writes()
        then()

    try:
        reports = gather_reports(read_and_plan)
        if any(report["numbered"] for report in reports):
            log.debug("%s has optimizers with numbered parameters: naming them", source)
            reports = gather_reports(partial(name_parameters_and_plan, reports))
        if len({report["saved"] for report in reports}) > 1:
            raise CheckpointError(
                f"the ranks see different checkpoints at {source}. It is being replaced, or the "
                "nodes do not share that folder."
            )
        unclaimed = _skipped_by_all([report["skipped"] for report in reports])
        mismatch = _mismatch(reports, unclaimed)
        if mismatch and strict:
            advice = "Nothing was loaded. With strict=False, what fits is."
            error = MismatchError(f"{source} does not fit the state.\n{mismatch}\n{advice}")
            error.mismatch = mismatch
            raise error
        if mismatch and sync.rank == 0:
            log.warning("%s is loaded only in part.\n%s", source, mismatch)
        assert plan is not None
        fills = list(plan.fills.values())
        if make_group and all(report["shares_reads"] for report in reports):
            fills = shared_reads.fill_replicas(fills, sync, make_group, fill_tensor=fill_one)
        sync.gather(partial(fill_rest, fills, unclaimed))
        return mismatch
    finally:
        if plan is not None:
            plan.release()


def _report(plan: LoadPlan, saved_time: float | None, shares_reads: bool) -> _Report:
    return _Report(
        missing=plan.missing,
        misshapen=plan.misshapen,
        skipped=plan.skipped,
        adoptable=plan.adoptable,
        saved=saved_time,
        numbered={values.name_of(key): groups for key, groups in plan.numbered.items()},
        shares_reads=shares_reads,
    )


def _with_parameter_names(saved: object, plan: LoadPlan, reports: list[_Report]) -> object:
    """Keys each numbered optimizer by name, from what all ranks have in its groups."""
    for key, own_groups in plan.numbered.items():
        each_ranks_groups = [own_groups]
        for report in reports:
            groups = report["numbered"].get(values.name_of(key))
            if groups is not None:
                # JSON has made lists of the members.
                parsed = [[numbered.Member(*member) for member in group] for group in groups]
                each_ranks_groups.append(parsed)
        saved = numbered.with_names(saved, key, values.shown(key), each_ranks_groups)
    return saved


def _mismatch(reports: list[_Report], unclaimed: list[str]) -> Mismatch:
    adopted = set(_union(report["adoptable"] for report in reports))
    return Mismatch(
        missing=_union(report["missing"] for report in reports),
        unexpected=tuple(name for name in unclaimed if name not in adopted),
        misshapen=_union(report["misshapen"] for report in reports),
    )


def _union(lists: Iterable[list[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for names in lists for name in names))


def _skipped_by_all(skipped_by_rank: list[list[str]]) -> list[str]:
    """Returns the saved keys that no rank loads. A rank that skips a key skips all below it."""
    skipped_sets = [set(names) for names in skipped_by_rank]
    unclaimed = []
    for name in _union(skipped_by_rank):
        steps = name.split("/")
        with_ancestors = {"/".join(steps[:depth]) for depth in range(1, len(steps) + 1)}
        if all(with_ancestors & skipped for skipped in skipped_sets):
            unclaimed.append(name)
    return unclaimed


def _fill_all(
    fills: list[TensorFill], run: shared_reads.FillTensor, world_size: int, *, remote: bool
) -> None:
    # Remote reads mostly wait, so they need no cores.
    threads = _MAX_THREADS if remote else min(_cores_per_rank(world_size), _MAX_THREADS)
    log.debug("filling %d tensors on %d threads", len(fills), max(threads, 1))
    if threads < 2:
        for fill in fills:
            run(fill)
        return
    large = [fill for fill in fills if fill.source.nbytes >= _MIN_BYTES_FOR_THREAD]
    with ThreadPoolExecutor(threads) as pool:
        results = pool.map(run, large)
        for fill in fills:
            if fill.source.nbytes < _MIN_BYTES_FOR_THREAD:
                run(fill)
        # Raises the first of the threads' errors.
        list(results)


def _cores_per_rank(world_size: int) -> int:
    cores = len(os.sched_getaffinity(0))
    if world_size == 1:
        return cores
    return cores // (membership.current().local_world_size or world_size)


def fill_tensor(target: LocalTensor, saved: LazyTensor, rank: int) -> None:
    """Reads this rank's shard of `saved` into `target`, and casts it if the dtypes differ."""
    if not saved.nbytes:
        return
    layout = target.layout
    read: Fill
    if layout is None:
        read = partial(saved.read, Box.whole(target.shape))
    else:
        shard = layout.shard(target.shape, rank)
        if not (shard and shard.pieces):
            return
        read = partial(saved.read_shard, shard)

    if layout and layout.partial and not layout.holds_first_term(rank):
        target.memory.write(_fill_with_negative_zero)
    elif saved.dtype is target.dtype:
        target.memory.write(read)
    else:
        target.memory.write(partial(_fill_with_cast, read, saved.dtype, target.dtype))


def _fill_with_negative_zero(out: Array) -> None:
    # The other terms of a partial sum. Adding negative zero changes no bit, not even of a zero.
    out[...] = complex(-0.0, -0.0) if out.dtype.kind == "c" else -0.0


def _fill_with_cast(read: Fill, saved: DType, wanted: DType, out: Array) -> None:
    staged = np.empty(out.shape, saved.numpy)
    read(staged)
    out[...] = saved.cast(staged, wanted)
