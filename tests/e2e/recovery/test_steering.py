"""How the user steers a job's checkpoints, and how a tracker knows the job."""

import re

import pytest

import elastic
from tests.support.learning import (
    EVERY_STEP,
    FOLDER,
    contents,
    finish,
    learner,
    run_plain,
    start,
    step_in,
    steps_done,
    train,
)

# So that the ranks sync only now and then.
QUICK = "step_time = 0; total = 400"
TELLS = "rank == 0 and print('saw', index, step.batch_index, step.is_replay)"
NAMES = "print('run', job.run_id)"


def saw(*nodes):
    found = re.findall(r"saw (\d+) (\d+) (\w+)", "".join(node.stdout for node in nodes))
    return [(int(index), int(batch), replay == "True") for index, batch, replay in found]


def steps_in(folder):
    return [step_in(path) for path in sorted(folder.glob("step-*"))]


def kept_in(folder):
    return [step_in(path.parent) for path in sorted(folder.glob("step-*/KEEP"))]


@pytest.mark.long
def test_save_writes_that_very_step_even_if_the_next_is_asked_for_at_once(cluster):
    asks = "index in (200, 201, 202) and step.save(keep=True); index == 300 and step.save()"
    script = learner(settings=QUICK, late=asks)

    cluster.run("--local-nodes", 2, *FOLDER, "--checkpoint-keep", 2, *script)

    assert steps_in(cluster.folder / "saved") == [201, 202, 203, 301, 400]
    assert kept_in(cluster.folder / "saved") == [201, 202, 203]


def test_one_rank_may_ask_alone(cluster):
    script = learner(settings=QUICK, late="rank == 1 and index in (100, 390) and step.save(True)")

    cluster.run("--nproc-per-node", 2, *FOLDER, *script)

    first, second = kept_in(cluster.folder / "saved")
    assert 101 <= first <= 202 and second == 391


def test_a_file_asks_from_outside(cluster):
    (node,) = start(cluster, 1, "1", *FOLDER)
    train(cluster, 1)
    folder = cluster.folder / "saved"

    (folder / "SAVE").touch()

    cluster.wait_until(lambda: not (folder / "SAVE").exists(), "the file to go", recheck=0.01)
    (step,) = steps_in(folder)
    assert step >= 4
    finish(cluster, node)


@pytest.mark.parametrize("has_launcher", [True, False])
@pytest.mark.long
def test_milestones_outlast_pruning_and_a_finished_run_can_be_extended(cluster, has_launcher):
    env = {f"ELASTIC_CHECKPOINT_{k}": v for k, v in [("MILESTONES", "4"), ("KEEP", "1")]}

    for total in (9, 14):
        if has_launcher:
            cluster.run(*FOLDER, *learner(settings=f"total = {total}"), env=env)
        else:
            run_plain(cluster, env=env, settings=f"total = {total}")

    assert steps_in(cluster.folder / "saved") == [4, 8, 12, 14]
    assert kept_in(cluster.folder / "saved") == [4, 8, 12]
    assert sorted(steps_done(cluster)) == list(range(14))


def test_a_milestone_is_written_even_if_the_node_that_was_writing_it_is_lost(cluster):
    # Its checkpoint writer waits as long as the node lives, as it would on storage that hangs.
    stall = """
        import os, sys
        if "elastic.snapshot.persist.writer" in sys.orig_argv:
            os._exit(len(sys.stdin.read()))
    """
    cluster.write("stalling/sitecustomize.py", stall)
    flags = (*FOLDER, *EVERY_STEP, "--checkpoint-milestones", 3, "--max-restarts", 1)
    script = learner(settings="total = 5", early="at(None, 4) and hang()")
    lost, left = (
        cluster.add_node("1:2", *flags, f"--node-rank={n}", script=script, env=env, conf=conf)
        for conf in ["last_call_timeout=600"]
        for n, env in enumerate([{"PYTHONPATH": "stalling"}, {}])
    )
    left.wait_for("hanging")

    lost.kill()

    assert left.wait() == 0
    assert kept_in(cluster.folder / "saved") == [3] and steps_in(cluster.folder / "saved") == [3, 5]


def test_going_back_happens_once_and_skipped_batches_stay_skipped(cluster):
    folder = cluster.folder / "saved"
    every = (*FOLDER, *EVERY_STEP, "--checkpoint-every", 2)
    cluster.run(*every, "--checkpoint-keep", 9, *learner(settings="total = 6"))
    back = (*every, "--checkpoint-keep", 1, "--resume-from", 2)

    script = learner(settings="total = 8", early=TELLS, late="at(0, 4) and die()")
    node = cluster.run(*back, "--skip-batches", "3:5,20:30", "--max-restarts", 1, *script)
    assert "going back to step 2" in node.stderr and "resuming at step 4, from mem" in node.stderr
    batches = [2, 5, 6, 6, 7, 8, 9]
    assert saw(node) == [(i, b, i < 6) for i, b in zip([2, 3, 4, 4, 5, 6, 7], batches, strict=True)]
    assert steps_in(folder) == [2, 8]

    requeued = cluster.run(*back, *learner(settings="total = 9", early=TELLS))
    assert saw(requeued) == [(8, 10, False)] and "obeyed already" in requeued.stderr

    script = learner(settings="total = 4", early=TELLS)
    again = cluster.run(*FOLDER, "--resume-from", "2@2", "--skip-batches", "0:1", *script)
    assert saw(again) == [(2, 2, True), (3, 3, True)]
    assert "the batches 0:1 are in the state of step 2 already" in again.stderr
    assert step_in(elastic.checkpoint.latest(folder)) == 4


def test_a_run_can_begin_from_a_checkpoint_of_another(cluster):
    run_plain(cluster, settings="total = 3")
    before = contents(cluster.folder / "saved")
    flags = ("--checkpoint-dir", "branch", "--resume-from", "saved/step-000003-gen-1")

    cluster.run("--nproc-per-node", 2, *flags, *learner(settings="total = 5"))

    assert steps_in(cluster.folder / "branch") == [5] and sorted(steps_done(cluster)) == [*range(5)]
    assert contents(cluster.folder / "saved") == before


@pytest.mark.parametrize(
    ("wanted", "message"),
    [("7", "names no checkpoint in .*saved. It has those of step 3"), ("nowhere", "not exist")],
)
def test_a_checkpoint_that_is_not_there_is_an_error_that_changes_nothing(cluster, wanted, message):
    run_plain(cluster, settings="total = 3")
    before = contents(cluster.folder / "saved")

    node = run_plain(cluster, code=1, env={"ELASTIC_RESUME_FROM": wanted})

    assert re.search(message, node.stderr) and "Traceback" not in node.stderr
    assert contents(cluster.folder / "saved") == before


def test_a_step_that_was_finished_before_says_so_after_rank_0_is_lost(cluster):
    hooks = {"settings": "total = 9", "early": f"at(None, 7) and hang(); {TELLS}"}
    nodes = start(cluster, 2, "1:2", "--snapshot-every", 4, "--max-restarts", 1, **hooks)
    for node in nodes:
        node.wait_for("hanging")
    first, other = sorted(nodes, key=lambda node: not saw(node))

    first.kill()

    assert other.wait() == 0
    assert saw(first) == [(index, index, False) for index in range(7)]
    assert saw(other) == [(index, index, index < 7) for index in range(4, 9)]


def test_the_run_has_one_id_and_knows_its_replays_after_every_node_was_killed(cluster):
    def launch(name, **hooks):
        script = learner(before=NAMES, **hooks)
        flags = ("--nproc-per-node", 2, "--rdzv-id", name, "--checkpoint-milestones", 3)
        return cluster.launch(*flags, *FOLDER, *script)

    folder = cluster.folder / "saved"
    killed = launch("slurm-1", early=f"{TELLS}; index == 5 and hang()")
    cluster.wait_until(
        lambda: (
            kept_in(folder) and b"0 5\n" in map(type(folder).read_bytes, folder.glob("reached"))
        ),
        "a checkpoint, and the mark",
        recheck=0.05,
    )
    killed.kill()

    requeued = launch("slurm-2", settings="total = 7", early=TELLS)

    assert requeued.wait() == 0
    assert re.findall(r"run (.*)", killed.stdout + requeued.stdout) == ["slurm-1"] * 4
    assert [(index, is_replay) for index, _, is_replay in saw(requeued)] == [
        *((3, True), (4, True), (5, False), (6, False))
    ]


def test_runs_of_one_command_in_two_folders_have_two_ids(cluster):
    script = learner(settings="total = 1", before=NAMES)

    def run_id(folder):
        flags = ("--nnodes", "1:2", "--rdzv-conf", "last_call_timeout=0")
        node = cluster.run(*flags, "--checkpoint-dir", folder, *script)
        return re.search(r"run (.*)", node.stdout)[1]

    assert run_id("a") == run_id("a") != run_id("b")


def test_save_says_once_if_it_has_nowhere_to_write(cluster):
    node = cluster.run(*learner(settings="total = 3", late="step.save()"))

    assert node.stderr.count("step.save() does nothing without --checkpoint-dir") == 1


def test_going_back_stays_done_through_a_run_without_the_flag(cluster):
    back = {"ELASTIC_RESUME_FROM": "2"}
    for total, env in [(2, {}), (3, back), (5, {})]:
        run_plain(cluster, env=env, settings=f"total = {total}")

    node = run_plain(cluster, env=back, settings="total = 6", early=TELLS)

    assert saw(node) == [(5, 5, False)] and "obeyed already" in node.stderr


def test_save_says_so_if_an_exception_keeps_its_step_from_ending(cluster):
    node = run_plain(cluster, late="if index == 2: step.save(); sys.exit()")

    assert "step.save() has written nothing, since step 2 did not end" in node.stderr
    assert steps_in(cluster.folder / "saved") == []
