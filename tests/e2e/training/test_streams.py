"""A stream's positions go through real snapshots and checkpoints, onto any mesh."""

import re
from pathlib import Path

import pytest
import torch

from tests.integration.torch_jobs import models
from tests.support.learning import (
    EVERY_STEP,
    FOLDER,
    TOGETHER,
    finish,
    learner,
    run_plain,
    start,
    train,
)
from tests.support.streaming import told_batches, unshuffled, write_corpus

ROOT = str(Path(__file__).parents[3])
SIZES = {"shards": 4, "global_batch": 7, "micro_batch": 2, "pack": 11}
ON_A_STREAM = f"""
sys.path.insert(0, {ROOT!r})
from tests.support.streaming import Lines, Plain, tell_batches
backend.load, backend.prepare_loader = Plain.load, Plain.prepare_loader
data = {SIZES} | dict(dataset=Lines(Path().glob("part-*")), shuffle=False)
"""
HOOKS = {"before": ON_A_STREAM, "early": "tell_batches(step)"}
TRAINING = f"""
    import os, signal, sys
    from pathlib import Path
    import torch
    import elastic
    from tests.integration.torch_jobs import models
    from tests.support.streaming import Lines

    job = elastic.init()
    torch.manual_seed(0)
    model = elastic.parallelize(models.Own(), job.mesh, plan=models.OWN_PLAN)
    optimizer = elastic.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), 0.1))
    state = dict(model=model, optimizer=optimizer)
    data = {SIZES} | dict(dataset=Lines(Path().glob("part-*")), shuffle=False, loaders=1)

    def collate(rows):
        return models.pad([(torch.from_numpy(row) % models.VOCABULARY, True) for row in rows])

    for step in job.steps(int(sys.argv[1]), state, collate=collate, **data):
        loss = step.forward_backward(model, models.ordinary_loss)
        optimizer.step()
        print(f"step {{step.index}} loss {{loss}}")
        if (job.generation, job.rank, step.index) == (1, 1, 3):
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def files(cluster):
    return write_corpus(cluster.folder, [9, 30, 4, 17, 12])


def expected(files, steps):
    return [set(map(tuple, step)) for step in unshuffled(files, steps, **SIZES)]


def test_a_lost_nodes_shards_go_on_from_memory_and_a_newcomer_takes_some(cluster, files):
    hooks = HOOKS | {"before": ON_A_STREAM + "data['loaders'] = 2"}
    host, lost, kept = start(cluster, 3, "2:3", *EVERY_STEP, **hooks)
    train(cluster, 1)
    lost.kill()
    train(cluster, 2)
    new = cluster.add_node("2:3", *EVERY_STEP, conf=TOGETHER, script=learner(**hooks))
    train(cluster, 3)
    finish(cluster, host, kept, new)

    found = told_batches(*cluster.nodes)
    assert found == expected(files, len(found))


@pytest.mark.long
def test_more_ranks_than_shards_resume_from_a_checkpoint_and_read_only_what_they_need(
    cluster, files
):
    first = run_plain(cluster, settings="total = 40; step_time = 0", **HOOKS)
    script = learner(settings="total = 41", after="print('read', data['dataset'].read)", **HOOKS)
    second = cluster.run("--nproc-per-node=5", *FOLDER, *script)

    assert told_batches(first, second) == expected(files, 41)
    # Lines have six bytes or more, and a rank packs 22.
    assert [int(lines) <= 5 for lines in re.findall(r"read (\d+)", second.stdout)] == [True] * 5


@pytest.mark.long
def test_skipped_batches_stay_skipped_when_the_flag_is_gone(cluster, files):
    flags = ("--nproc-per-node=2", *FOLDER, "--skip-batches=2:5")
    first = cluster.run(*flags, *learner(settings="total = 4", **HOOKS))
    # Not 7 or 8, which would pass for a total that follows the job's size.
    second = run_plain(cluster, settings="total = 10", **HOOKS)

    whole = expected(files, 13)
    assert told_batches(first, second) == whole[:2] + whole[5:]


def test_other_shards_are_refused_and_other_sizes_told_of(cluster, files):
    def again(code, **changes):
        before = f"{ON_A_STREAM}data |= {changes}"
        return run_plain(cluster, code, settings="total = 4", before=before).stderr

    run_plain(cluster, settings="total = 2", **HOOKS)
    refusal = again(1, shards=3)
    notice = again(0, global_batch=4)

    assert "Go on with shards=4" in refusal and "Traceback" not in refusal
    assert "shards was" not in refusal
    assert "global_batch was 7 and is 4, so the stream goes on from where it was" in notice


@pytest.mark.long
def test_a_later_loop_has_positions_of_its_own(cluster, files):
    before = ON_A_STREAM + "for _ in job.steps(3, state, **data): pass"
    hooks = HOOKS | {"settings": "total = 6", "before": before, "late": "at(1, 3) and die()"}
    node = cluster.run("--nproc-per-node=2", "--max-restarts=1", *EVERY_STEP, *learner(**hooks))

    assert "resuming at step" in node.stderr and told_batches(node) == expected(files, 6)


def losses_in_one_process(files, steps):
    torch.manual_seed(0)
    model = models.Own()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in unshuffled(files, steps, **SIZES):
        loss = 0
        for rows in step:
            batch = models.pad([(torch.tensor([*row]) % models.VOCABULARY, True) for row in rows])
            own = models.ordinary_loss(model(batch["input_ids"], batch["attention_mask"]), batch)
            loss += own * len(rows) / SIZES["global_batch"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


@pytest.mark.long
def test_ranks_of_tp_and_pp_read_alike_through_a_kill_and_onto_another_mesh(cluster, files):
    script = cluster.write("train.py", TRAINING)
    env = {"PYTHONPATH": ROOT}
    flags = (*FOLDER, "--snapshot-every=2", "--max-restarts=1", "--nproc-per-node=4")

    first = cluster.run(*flags, "--mesh=pp=2,tp=2", script, 6, env=env)
    second = cluster.run(*flags, "--mesh=sharding=2,pp=2", script, 9, env=env)

    assert "from memory" in first.stderr and "resuming at step 6" in second.stderr
    losses = list(losses_in_one_process(files, 9))
    found = re.findall(r"step (\d+) loss (\S+)", first.stdout + second.stdout)
    assert {int(step) for step, _ in found} == set(range(9))
    for step, loss in found:
        assert float(loss) == pytest.approx(losses[int(step)], abs=1e-5)


def test_a_job_resumes_in_a_loop_that_follows_one_on_a_stream(cluster, files):
    for total in (2, 3):
        after = f"print('then', [step.index for step in job.steps({total}, state)])"
        node = run_plain(cluster, settings="total = 2", before=ON_A_STREAM, after=after)

    assert "then [2]" in node.stdout


@pytest.mark.long
def test_ranks_that_list_the_files_in_other_orders_are_refused(cluster, files):
    script = """
        import os, sys
        sys.path.insert(0, sys.argv[1])
        from pathlib import Path
        import elastic
        from tests.support.streaming import Lines

        lines = Lines(Path().glob("part-*"))
        if os.environ["RANK"] == "1":
            lines.files.reverse()
        sizes = {"shards": 2, "global_batch": 2, "micro_batch": 1}
        job = elastic.init(framework="torch")
        for step in job.steps(1, dataset=lines, **sizes):
            job.mesh.group().barrier()
            print("trained")
    """

    node = cluster.run("--nproc-per-node", 2, cluster.write("job.py", script), ROOT, code=1)

    assert "begins with another sample on rank 1 than on rank 0" in node.stderr
    assert "trained" not in node.stdout
