"""What would break in a job of a thousand nodes, tried without one."""

import numpy as np
import pytest

import elastic.checkpoint
from elastic.checkpoint.loading import load_on
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.tensors import Sharded
from elastic.checkpoint.writer import StagedCheckpoint
from elastic.runtime.recovery.restore import Restorer
from elastic.runtime.recovery.state.loading import load_into
from elastic.runtime.recovery.state.rng import RngState
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split
from elastic.snapshot.checkpoint_id import CheckpointId
from elastic.snapshot.client.finite import FiniteChecker
from elastic.snapshot.client.writer import SnapshotWriter
from elastic.snapshot.metadata import SnapshotId, TrainingProgress
from elastic.snapshot.persist.checkpoint_dir import CheckpointDir
from tests.support.large_job import WORKERS, LargeJob, writer_task

SNAPSHOT = SnapshotId(1, 1)
PROGRESS = TrainingProgress("run", generation=1, era=1, loop=0, step=5, order=None)
TENSORS = 64
WHOLE = np.arange(1024.0)


def layout_of(mesh, size, number):
    """The layout of the tensor with that number."""
    ranks = tuple(range(size))
    grid = Grid(("outer", "inner"), (2, size // 2), ranks)
    # Only as many as the smallest job has replicas, so that the same ranks write them in each.
    if mesh == "replicas" and number < 4:
        return Layout(Grid(grid.names, (size // 4, 4), ranks), (Split(1, 0),))
    if mesh == "pipeline":
        return Layout(grid.at({0: number % 2}), (Split(1, 0),))
    if mesh == "stage-3":
        return Layout(grid, (Split(0, 0), Split(1, 0)))
    if (mesh, number) == ("partial sums", 0):
        return Layout(grid, partial=(0, 1))
    if (mesh, number) == ("partial sums", 1):
        # Each shard has two terms, on distant nodes.
        return Layout(grid, (Split(1, 0),), partial=(0,))
    return Layout(grid, (Split(1, 0),))


def state_of(mesh, size, rank, values=WHOLE):
    model = {}
    for number in range(TENSORS):
        layout = layout_of(mesh, size, number)
        if shard := layout.shard(values.shape, rank):
            terms = np.prod([layout.grid.shape[axis] for axis in layout.partial])
            local = values[shard.pieces[0].box.offsets[0] :][: shard.shape[0]] / terms
            model[f"w{number}"] = {"weight": Sharded(local, values.shape, layout)}
    return {"model": model, "positions": {rank // WORKERS: "somewhere"}}


def costs_of(mesh, nodes, folder, monkeypatch):
    """Takes a snapshot, loses a node, restores, saves and loads. Returns each step's costs."""
    job = LargeJob(nodes, monkeypatch)
    lost = nodes // 4
    ranks = 0, lost * WORKERS
    generators = RngState("cpu").dump()

    def take(context):
        state = FlatState(state_of(mesh, job.size, context.rank), context.rank, job.size)
        checker = FiniteChecker(is_on=False)
        writer = SnapshotWriter(
            context.agent,
            rank=context.rank,
            nodes=context.node_of_rank,
            peers=context.peers,
            locations=context.locations,
            guard=checker,
        )
        writer.make_plan(state, context.rank_sync("plan"), is_leaving=False, replicas=1)
        writer.take(
            state,
            generators=generators,
            snapshot=SNAPSHOT,
            progress=PROGRESS,
            to_save=True,
            base=None,
        )
        writer.check.result()

    def blank_state(context):
        return state_of(mesh, job.size, context.rank, np.zeros_like(WHOLE)) | {"positions": None}

    def restore(context):
        state = blank_state(context)
        restorer = Restorer(context)
        restored = restorer.restore(
            lambda source, name: load_into(context, state, source, name=name, ranks=restorer.ranks)
        )
        assert restored.snapshot == SNAPSHOT

    def load(context):
        load_on(context.byte_gather, staged.target, blank_state(context))

    costs = {"take": job.on_ranks(take, ranks)}
    job.replace_node(lost)
    costs["restore"] = job.on_ranks(restore, ranks)

    def lead():
        writer = job.agents[0].writer(writer_task(folder, SNAPSHOT))
        return writer.write_files(staged, writer.find_snapshot(CheckpointDir(folder)))

    staged = StagedCheckpoint.begin(CheckpointDir(folder).path_of(CheckpointId.of(PROGRESS)))
    index = lead()
    helpers = [agent for agent in job.agents if agent.task]
    assert [agent.result.error for agent in helpers] == [None] * (nodes - 2)
    costs["lead"] = [job.cost_of(lead)]
    # The second has the copies of the lost node's parts.
    costs["help"] = [
        job.cost_of(agent.writer(agent.task).run) for agent in (helpers[0], job.agents[lost + 1])
    ]
    staged.commit(index)

    saved = elastic.checkpoint.load(str(staged.target))["model"]
    assert len(saved) == TENSORS and all(
        (layer["weight"] == WHOLE).all() for layer in saved.values()
    )
    costs["load"] = job.on_ranks(load, ranks)
    return costs


@pytest.mark.parametrize("mesh", ["pipeline", "stage-3", "replicas", "partial sums"])
@pytest.mark.long
def test_no_cost_of_a_rank_grows_with_nodes_times_tensors_or_nodes_squared(
    mesh, tmp_path, monkeypatch
):
    on_8, on_16, on_32 = (
        costs_of(mesh, nodes, str(tmp_path / str(nodes)), monkeypatch) for nodes in (8, 16, 32)
    )

    for step in on_8:
        for small, medium, large in zip(on_8[step], on_16[step], on_32[step], strict=True):
            for what in ("lines", "bytes"):
                if_linear = medium[what] + 2 * (medium[what] - small[what])
                assert large[what] <= 1.02 * if_linear, (step, what, small, medium, large)
            # The model's table alone has some 10 kB.
            assert (large["bytes"] - medium["bytes"]) / 16 < 3000, step
            assert large["rounds"] == small["rounds"], step
            # A sum has a term on every node.
            if step != "lead" and mesh != "partial sums":
                assert large["agents called"] <= 4, step


@pytest.mark.long
def test_the_store_takes_more_clients_than_the_usual_limit_of_open_files(cluster):
    script = cluster.write(
        "clients.py",
        """
        import os, resource
        from datetime import timedelta
        import torch.distributed as dist

        allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        clients = [dist.TCPStore(*where, timeout=timedelta(seconds=10)) for _ in range(200)]
        print("allowed", allowed, "served", [client.add("came", 1) for client in clients][-1])
        """,
    )

    node = cluster.run(script, program=["prlimit", "--nofile=128:", *cluster.program])

    assert "allowed 128 served 200" in node.stdout
