"""What one rank of a large job pays to train LLaMA-70B, apart from moving the tensors' bytes.

It runs the real code for that one rank. The other ranks, the agents, the store and the files are
stand-ins, and no tensor has data. Times are CPU seconds, on which docs/scale.md builds. Tables
go to stdout.
"""

import argparse
import contextlib
import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, cast
from unittest import mock

import at_scale_units
import numpy as np
import report
import targets
from at_scale_model import WORKERS, Setting, Trainee
from at_scale_network import Others, Store, count, echoing_links, measured, only_from
from at_scale_peers import PROGRESS, SNAPSHOT, Agents, Ranks, contact_of

from elastic.checkpoint.loading import load_on
from elastic.checkpoint.state import flatten
from elastic.checkpoint.state import tensors as live
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.storage import index, reader
from elastic.checkpoint.storage.filesystem import StoragePath
from elastic.checkpoint.storage.safetensors import FileDigest, TensorWrite
from elastic.checkpoint.sync import GroupByteGather, RankSync
from elastic.checkpoint.writer import StagedCheckpoint
from elastic.collectives.grpc.group import GrpcGroup
from elastic.dtypes import Array
from elastic.mesh import MeshSpec, fit
from elastic.net.rpc import AGENT_VARIABLE
from elastic.net.security import Security
from elastic.runtime.recovery import context, step_sync
from elastic.runtime.recovery.decisions.actions import StepSyncFlags
from elastic.runtime.recovery.restore import Restorer
from elastic.runtime.recovery.state.loading import load_into
from elastic.runtime.recovery.state.rng import RngState
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.client import catalog
from elastic.snapshot.client import writer as taking
from elastic.snapshot.client.agent import BufferGrant
from elastic.snapshot.client.finite import FiniteChecker
from elastic.snapshot.client.placement import PlacementPlan
from elastic.snapshot.config import read_recovery_config
from elastic.snapshot.persist import writer
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir
from elastic.snapshot.protocol.channel import Channel
from elastic.snapshot.protocol.messages import NodeInfo, WriterTask, WriteShare

# Each with its stage.
MESHES = {
    "pipeline": ("tp=8,pp=8,sharding=auto", 2),
    "stage-3": ("tp=8,sharding=auto", 3),
    "replicas": ("dp=auto,sharding=16,tp=8", 3),
}
START = "Groups and buckets"
BEGIN = "Pool the inventories"
RESTORE = "Restore after a loss"
AGREE = "Agree on a plan"
TAKE = "Each later snapshot"
LEAD = "Lead a checkpoint"
HELP = "Write a node's share"
LOAD = "Load it after a loss"

# By step, then by what was counted.
Results = dict[str, dict[str, float]]


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--nodes", nargs="+", type=int, default=[64, 1024], help="multiples of 16, from 32")
    add("--meshes", nargs="+", choices=MESHES, default=list(MESHES), help="what to measure")
    args = parser.parse_args()
    if any(nodes < 32 or nodes % 16 for nodes in args.nodes):
        parser.error("--nodes takes multiples of 16, from 32")
    args.nodes = sorted(set(args.nodes))
    return args


@contextlib.contextmanager
def without_data() -> Iterator[None]:
    """Buffers are allocated, and their pages never touched."""

    def write(held: Any, fill: live.Fill) -> None:
        fill(np.empty(held.shape, held.dtype.numpy))

    def write_file(_: StoragePath, tensors: Sequence[TensorWrite]) -> FileDigest:
        size = sum(len(chunk) for tensor in tensors for chunk in tensor.chunks())
        count("file bytes", size)
        return FileDigest(size, "0" * 16)

    def open_file(*_: object) -> object:
        def read(slot: object, piece: object, out: Array) -> None:
            count("file bytes", out.nbytes)

        count("files")
        slots = SimpleNamespace(get=lambda _: SimpleNamespace(size=mock.ANY))
        return SimpleNamespace(slots=slots, read=read, close=lambda: None)

    def map_buffer(size: int) -> object:
        no_reserve = 0x4000
        return SimpleNamespace(memory=mmap.mmap(-1, size, mmap.MAP_PRIVATE | no_reserve), plan=None)

    hollow = {"read": lambda _: np.zeros(1), "copy_to": lambda *_: None, "write": write}
    with (
        mock.patch.multiple(live._NumPyAccess, **cast(Any, hollow)),
        mock.patch("elastic.checkpoint.writer.write_file", write_file),
        mock.patch.object(reader, "TensorFile", open_file),
        mock.patch.object(taking, "MappedBuffer", map_buffer),
    ):
        yield


@contextlib.contextmanager
def in_a_new_process(dial: Callable[..., object]) -> Iterator[None]:
    for name, module in list(sys.modules.items()):
        for value in vars(module).values() if name.startswith("elastic.") else ():
            getattr(value, "cache_clear", lambda: None)()
    with mock.patch.multiple(Channel, to_agent=dial, to_peer=dial):
        yield


def take_snapshots(results: Results, setting: Setting) -> PlacementPlan:
    size = setting.mesh.world_size
    rank = size // 2
    rounds = Ranks(setting).describing()
    with in_a_new_process(print), measured(results, START):
        trainee = Trainee(setting, rank)
    state = trainee.state()
    buckets = trainee.reducer.buckets
    results[START]["slices"] = sum(len(it.plan.bounds) - 1 for it in buckets)

    def acquire_buffer(*, mapped: list[int], **_: object) -> BufferGrant:
        # `map_buffer` takes the file's number for its size.
        return BufferGrant(0, None if mapped else 20 << 30, mapped)

    line = SimpleNamespace(acquire_buffer=acquire_buffer, seal=lambda *_: None)
    nodes = [r // WORKERS for r in range(size)]
    peers = [*map(contact_of, range(setting.nodes))]
    taker = taking.SnapshotWriter(cast(Any, line), rank, nodes, peers, FiniteChecker(is_on=False))
    with flatten.gc_paused():
        with measured(results, AGREE):
            agreement = RankSync(Others(rank, size, rounds), "take a snapshot", 1)
            taker.make_plan(FlatState(state, rank, size), agreement, False, 1)
        for _ in range(2):
            with measured(results, TAKE):
                glance = FlatState(state, rank, size)
                assert taker.has_plan_for(glance)
                taker.take(
                    glance,
                    generators=b"",
                    snapshot=SNAPSHOT,
                    progress=PROGRESS,
                    to_save=False,
                    base=None,
                )
    # The first node has the most, since shards are cut as `torch.chunk` cuts them.
    slots = [taker.plan.slots(rank) for rank in range(WORKERS)]
    results[TAKE]["plan"] = len(taker.plan.text)
    results[TAKE]["held"] = sum(len(taker.plan.text) + it.end for it in slots)
    results[TAKE]["sent"] = sum(it.end - it.under_replicated_at for it in slots)
    return taker.plan


def restore(results: Results, agents: Agents, after: Setting) -> None:
    """On the node that takes the lost one's place. Those that no longer fit are spares."""
    size = after.mesh.world_size
    lost = after.nodes // 2
    left = agents.inventories[:lost] + agents.inventories[lost + 1 :]
    rank = lost * WORKERS
    spares = left[after.nodes :]

    def joined(asker: int) -> NodeInfo:
        return NodeInfo(
            run=PROGRESS.run,
            config=config,
            rescue_folders=[],
            first_rank=asker,
            inventory=left[asker // WORKERS],
            had_stepped=True,
            had_snapshot=True,
            reached=1000,
        )

    def begun(asker: int) -> object:
        node = joined(asker)
        if asker % WORKERS:
            return {"id": node.agent_id}
        return {"id": node.agent_id, "node": node.to_json(), "digests": {}, "script": "train.py"}

    config = read_recovery_config({}, {})
    calls = [only_from(0, spares), None] * bool(spares)
    rounds = [begun, None, *calls, *agents.sharing(size)]
    others = Others(rank, size, rounds + Ranks(after).loading(agents.plan.entries, None))
    line = SimpleNamespace(join=lambda: joined(rank))
    with (
        in_a_new_process(agents.dialler(lost + 1, lost)),
        mock.patch.multiple(
            context, connect_to_agent=lambda _: line, GroupByteGather=lambda _: others
        ),
        mock.patch.dict(os.environ, {AGENT_VARIABLE: "own"}),
    ):
        trainee = Trainee(after, rank)
        state = trainee.blank_state()
        with measured(results, BEGIN):
            ours = context.RecoveryContext(trainee.mesh, 2, 1)
        with measured(results, RESTORE):
            restorer = Restorer(ours)
            how: dict[str, Any] = {
                "ranks": restorer.ranks,
                "rng": RngState("cpu"),
                "own_digests": {},
            }
            restored = restorer.restore(
                lambda source, name: load_into(state, source, name=name, **how)
            )
    assert restored and restored.snapshot == SNAPSHOT and not others.rounds


def save_and_load(results: Results, agents: Agents, after: Setting, scratch: str) -> None:
    def writer_on(node: int, share: WriteShare | None = None) -> writer.CheckpointWriter:
        own = catalog.SnapshotCatalog(
            "own", contact_of(node).id, Security(), [agents.inventories[node]]
        )
        task = WriterTask(
            agent_socket="own",
            security=Security().dump(),
            directory=scratch,
            keep=1,
            is_private=False,
            snapshot=SNAPSHOT,
            share=share,
        )
        return writer.CheckpointWriter(task, own)

    folder = CheckpointDir(scratch)
    draft = StagedCheckpoint.begin(folder.path_of(CheckpointId.of(PROGRESS)))
    with in_a_new_process(agents.dialler(0, None)), measured(results, LEAD):
        leader = writer_on(0)
        snapshot = leader.find_snapshot(folder)
        assert snapshot is not None
        written = leader.write_files(draft, snapshot)
        (draft.folder / index.NAME).replace_with(text := written.to_bytes())
    results[LEAD]["index"] = len(text)
    with in_a_new_process(agents.dialler(1, None)), measured(results, HELP):
        assert writer_on(1, agents.last_share).run().files

    size = after.mesh.world_size
    saved_at = index.saved_time(draft.folder)
    rank = after.nodes // 2 * WORKERS
    others = Others(rank, size, Ranks(after).loading(written.entries, saved_at))
    with in_a_new_process(print):
        state = Trainee(after, rank).blank_state()
        with measured(results, LOAD):
            load_on(others, draft.folder, state)


def measure_mesh(name: str, nodes: int) -> Results:
    def setting_on(nodes: int) -> Setting:
        found = fit(MeshSpec.parse(MESHES[name][0]), [WORKERS] * nodes, 1, nodes)
        assert found is not None
        return Setting(found.mesh, MESHES[name][1])

    results: Results = {}
    before = setting_on(nodes)
    after = setting_on(nodes - 1)
    agents = Agents(take_snapshots(results, before), before)
    restore(results, agents, after)
    with tempfile.TemporaryDirectory(prefix="elastic-benchmark-") as scratch:
        save_and_load(results, agents, after, scratch)
    return results


def measure_group(nodes: int) -> Results:
    """For the last rank, which is a leaf of every tree, so that it sends before it hears."""
    results: Results = {}
    size = nodes * WORKERS
    with measured(results, "The first call"):
        (group := GrpcGroup("recovery", range(size), size - 1, Store())).barrier()
    with measured(results, "A meeting"):
        step_sync.all_reduce(StepSyncFlags(), group)
    with measured(results, "A round in which all agree"):
        RankSync(GroupByteGather(group), "agree", 1).gather(lambda: None)
    with (
        mock.patch.object(GroupByteGather, "_is_everywhere", lambda *_: False),
        measured(results, "A round in which they differ"),
    ):
        RankSync(GroupByteGather(group), "agree", 1).gather(lambda: "text" * 100)
    return results


def _seconds(value: float) -> str:
    return f"{value:.2f}" if value >= 0.1 else f"{value:.2g}"


def _number(value: float) -> str:
    return f"{value:,.0f}"


def _bytes(value: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if value < 999.5 or unit == "GB":
            break
        value /= 1000
    return f"{value:.{int(0 < value < 9.95)}f} {unit}"


AMOUNTS: list[tuple[str, str, str, Callable[[float], str]]] = [
    ("Slices of buckets in a backward pass", START, "slices", _number),
    ("Inventories that a rank receives", BEGIN, "agreed bytes", _bytes),
    ("What it receives to agree on a plan", AGREE, "agreed bytes", _bytes),
    ("The plan", TAKE, "plan", _bytes),
    ("A snapshot on the fullest node", TAKE, "held", _bytes),
    ("What that node sends of it", TAKE, "sent", _bytes),
    ("Restoring: rounds among all ranks", RESTORE, "rounds", _number),
    ("Restoring: other agents that a rank calls", RESTORE, "connections", _number),
    ("Restoring: its reads from them", RESTORE, "remote reads", _number),
    ("Restoring: bytes from them", RESTORE, "remote bytes", _bytes),
    ("Restoring: bytes from its own", RESTORE, "own bytes", _bytes),
    ("A checkpoint: its leader's messages", LEAD, "agreed bytes", _bytes),
    ("A checkpoint: its index", LEAD, "index", _bytes),
    ("A checkpoint: the share of the second node", HELP, "file bytes", _bytes),
    ("Loading: files that a rank opens", LOAD, "files", _number),
    ("Loading: bytes that it reads", LOAD, "file bytes", _bytes),
]


def note_growth(mesh: str, nodes: list[int], runs: list[Results]) -> None:
    """No faster than the nodes, or the job's total grows with more than their square."""
    few, *_, many = (
        sum(run[step]["seconds"] for step in (START, BEGIN, RESTORE, AGREE)) for run in runs
    )
    case = f"A rank's CPU for a recovery on {nodes[-1]:,} nodes, {mesh}"
    most = nodes[-1] / nodes[0]
    beside = f"On {nodes[0]:,}: {few:.2f} s"
    ratio = f"{many / few:.1f}x the time"
    targets.note(case, f"{many:.2f} s", beside, ratio, f"{most:g}x", many / few <= most)


def main() -> None:
    args = parse_args()
    report.machine()
    with echoing_links(), without_data():
        groups = list(map(measure_group, args.nodes))
        meshes = [[measure_mesh(name, nodes) for nodes in args.nodes] for name in args.meshes]

    def cell(runs: list[Results], step: str, what: str, show: Callable[[float], str]) -> str:
        return " / ".join(show(run[step].get(what, 0)) for run in runs)

    on = f"on {' / '.join(map(_number, args.nodes))} nodes of {WORKERS}"
    titles = [f"`{MESHES[name][0]}`, stage {MESHES[name][1]}" for name in args.meshes]
    rows = [
        (step, *(cell(runs, step, "seconds", _seconds) for runs in meshes))
        for step in (START, BEGIN, RESTORE, AGREE, TAKE, LEAD, HELP, LOAD)
    ]
    report.table(f"CPU seconds of one rank, {on}", ("Step", *titles), rows)
    rows = [
        (title, *(cell(runs, step, what, show) for runs in meshes))
        for title, step, what, show in AMOUNTS
    ]
    report.table(f"Bytes and counts, {on}", ("", *titles), rows)
    columns = [("seconds", _seconds), ("messages", _number), ("store requests", _number)]
    rows = [
        (step, *(cell(groups, step, what, show) for what, show in columns)) for step in groups[0]
    ]
    header = ("", "CPU seconds", "Messages received", "Requests to the store")
    report.table(f"One rank in the group of all, {on}", header, rows)
    rows = [
        ("A request to torch's store", f"{at_scale_units.store_request() * 1e6:.0f} µs"),
        ("1 GB from one agent to another", f"{at_scale_units.gigabyte_between_agents():.2f} s"),
    ]
    report.table("On real sockets", ("", "CPU time of both ends"), rows)
    if len(args.nodes) > 1:
        for title, runs in zip(titles, meshes, strict=True):
            note_growth(title, args.nodes, runs)
    targets.show()


if __name__ == "__main__":
    main()
