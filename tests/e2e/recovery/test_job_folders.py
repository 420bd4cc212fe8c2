"""A `--checkpoint-dir` that is not as the job left it."""

import pytest

import elastic
from tests.support.learning import (
    FOLDER,
    contents,
    damage,
    learner,
    run_plain,
    step_in,
)


def test_a_damaged_last_checkpoint_is_written_again(cluster):
    folder = cluster.folder / "saved"
    run_plain(cluster, env={"ELASTIC_CHECKPOINT_EVERY": "2"}, settings="total = 3")
    damage(folder / "step-000003-gen-1")

    again = run_plain(cluster, settings="total = 3")

    assert "resuming at step 2" in again.stderr
    assert step_in(elastic.checkpoint.latest(folder)) == 3


def test_checkpoints_that_cannot_be_resumed_from_are_not_overlooked_silently(cluster):
    folder = cluster.folder / "saved"
    checkpoint = folder / "step-000002-gen-1"
    run_plain(cluster, settings="total = 2")

    inside = run_plain(cluster, 1, {"ELASTIC_CHECKPOINT_DIR": str(checkpoint)}, settings="total=1")
    assert f"{checkpoint} is itself a checkpoint" in inside.stderr

    (checkpoint / "index.json").rename(cluster.folder / "index.json")
    before = contents(folder)
    assert "has no index.json" in run_plain(cluster, 1, settings="total = 3").stderr
    assert contents(folder) == before

    (cluster.folder / "index.json").rename(checkpoint / "index.json")
    checkpoint.rename(folder / "best")
    renamed = run_plain(cluster, settings="total = 1")
    assert "training starts at step 0" in renamed.stderr and "best" in renamed.stderr


@pytest.mark.long
def test_a_checkpoint_that_only_another_node_than_rank_0s_has_is_not_overlooked(cluster):
    run_plain(cluster, settings="total = 2")

    script = learner(settings="total = 3")
    nodes = [
        cluster.add_node("2", "--checkpoint-dir", disk, f"--node-rank={n}", script=script)
        for n, disk in enumerate(["empty", "saved"])
    ]

    assert [node.wait() for node in nodes] == [1, 1]
    assert "rank 1 has step-000002-gen-1 in its --checkpoint-dir" in nodes[0].stderr
    assert "did step" not in nodes[0].stdout


@pytest.mark.long
def test_a_per_rank_value_on_another_size_is_not_blamed_on_the_folder(cluster):
    hooks = {"settings": "total = 1", "before": "state['own'] = elastic.PerRank(rank)"}
    run_plain(cluster, **hooks)

    node = cluster.run("--nproc-per-node", 2, *FOLDER, *learner(**hooks), code=1)

    assert "is of 1 rank, and the job now has 2" in node.stderr and "merge function" in node.stderr
    assert "another --checkpoint-dir" not in node.stderr
