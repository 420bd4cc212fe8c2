"""What `job.steps` writes to `--checkpoint-dir`, and what it makes of what it finds there."""

import resource
import signal

import pytest

import elastic
from tests.support.daemon import wait_for_state
from tests.support.learning import (
    EVERY_STEP,
    FOLDER,
    checkpoints,
    contents,
    damage,
    finish,
    learner,
    run_plain,
    start,
    step_in,
    steps_done,
)


def test_agents_write_every_n_steps_and_at_the_end_and_keep_a_few(cluster):
    flags = (*FOLDER, "--checkpoint-every", 5, "--checkpoint-keep", 2)
    folder = cluster.folder / "saved"
    script = learner(settings="total = 12")

    cluster.run("--local-nodes", 2, "--nproc-per-node", 2, *flags, *learner(settings="total = 7"))
    assert [step_in(folder / name) for name in checkpoints(folder)] == [5, 7]

    cluster.run("--nproc-per-node", 3, *flags, *script)
    assert checkpoints(folder) == ["step-000010-gen-2", "step-000012-gen-2"]
    assert [step_in(folder / name) for name in checkpoints(folder)] == [10, 12]

    before = contents(folder)
    again = cluster.run(*flags, *script)
    assert "nothing is left to train" in again.stderr
    assert again.stdout == "[rank0]: generation 1 has finished, with 12 steps\n"

    other = cluster.run(*flags, "--max-restarts", 2, *learner(settings="rows = 12"), code=1)
    assert "step-000012-gen-2 is of another model" in other.stderr
    assert "weights: saved as float64[11, 4], here float64[12, 4]" in other.stderr
    assert "Traceback" not in other.stderr and "generation 2" not in other.stderr
    assert contents(folder) == before


def test_a_job_that_fails_leaves_a_checkpoint_of_its_last_snapshot(cluster):
    script = learner(late="at(1, 6) and 1 / 0")

    node = cluster.run("--local-nodes", 2, *FOLDER, *EVERY_STEP, *script, code=1)

    assert "ZeroDivisionError" in node.stderr
    (name,) = checkpoints(cluster.folder / "saved")
    assert step_in(cluster.folder / "saved" / name) in (5, 6)


def test_the_last_node_saves_what_a_lost_one_held_before_it_gives_up(cluster):
    a, b = start(cluster, 2, "2", *FOLDER, *EVERY_STEP, early="at(None, 6) and hang()")
    b.wait_for("hanging")
    a.kill()
    wait_for_state(b, "waiting")

    b.signal(signal.SIGTERM)

    assert b.wait() == 143
    assert step_in(elastic.checkpoint.latest(cluster.folder / "saved")) in (5, 6)


@pytest.mark.long
def test_nodes_that_share_no_folder_leave_a_whole_checkpoint_on_one_of_them(cluster):
    script = learner(settings="total = 3")
    nodes = [
        cluster.add_node("2", "--checkpoint-dir", f"disk-{n}", f"--node-rank={n}", script=script)
        for n in range(2)
    ]

    assert [node.wait() for node in nodes] == [0, 0]
    assert step_in(cluster.folder / "disk-0" / "step-000003-gen-1") == 3
    assert not (cluster.folder / "disk-1").exists()


@pytest.mark.long
def test_one_node_with_a_folder_is_enough_even_if_it_is_not_the_first(cluster):
    flags = [(), (*FOLDER, "--checkpoint-every", 2)]
    nodes = [
        cluster.add_node("2", *own, f"--node-rank={n}", script=learner(settings="total = 3"))
        for n, own in enumerate(flags)
    ]

    assert [node.wait() for node in nodes] == [0, 0]
    assert checkpoints(cluster.folder / "saved") == ["step-000002-gen-1", "step-000003-gen-1"]


def test_a_last_checkpoint_that_cannot_be_written_is_no_success(cluster):
    spoil = "index == 1 and (os.rename('saved', 'away'), Path('saved').touch())"

    node = cluster.run(*FOLDER, *learner(settings="total = 3", late=spoil), code=4)

    assert "the last checkpoint is missing: cannot" in node.stderr


def test_a_node_that_is_short_of_memory_says_so_and_storage_serves(cluster):
    def limit():
        # Shared memory counts as a file. A snapshot has all the weights, and a rank's file half.
        resource.setrlimit(resource.RLIMIT_FSIZE, (5 << 20, 5 << 20))

    script = learner(
        settings="total = 9; rows = 1 << 16; is_sharded = False",
        before="state['more'] = [pattern.copy(), pattern.copy()]",
        late="at(1, 6) and die()",
    )
    flags = ("--local-nodes", 2, "--max-restarts", 1, *FOLDER, "--checkpoint-every", 5)

    node = cluster.run(*flags, *script, preexec_fn=limit)

    assert "this node has no memory for a snapshot: it needs 8.39 MB" in node.stderr
    assert "so the workers write checkpoints to" in node.stderr
    assert "resuming at step 5, from" in node.stderr
    assert elastic.checkpoint.load(cluster.folder / "saved/step-000009-gen-2")["lr"] == {"done": 9}


@pytest.mark.long
def test_with_neither_memory_nor_storage_a_failure_ends_the_job(cluster):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    script = learner(settings="rows = 1 << 16", late="at(0, 30) and die()")

    node = cluster.run("--max-restarts", 1, *EVERY_STEP, *script, preexec_fn=limit, code=1)

    assert "there is no --checkpoint-dir, so later steps are kept nowhere" in node.stderr
    assert "and there is no checkpoint to fall back on" in node.stderr


def test_with_no_launcher_a_variable_names_the_folder(cluster):
    batches = "data = dict(dataset=range(64), global_batch={}, micro_batch=2)"
    folder = cluster.folder / "saved"
    every = {"ELASTIC_CHECKPOINT_EVERY": "2"}
    notice = "index == 4 and os.kill(os.getpid(), signal.SIGTERM)"

    stopped = run_plain(cluster, 143, every, settings=batches.format(8), early=notice)
    assert "has finished" not in stopped.stdout
    done = len(steps_done(cluster))
    newest = elastic.checkpoint.latest(folder)
    assert step_in(newest) == done

    damage(folder / newest)
    again = run_plain(cluster, settings=f"total = 8; {batches.format(16)}")
    assert f"passing over the checkpoint {newest}" in again.stderr
    assert "resuming at step 4" in again.stderr
    assert "global_batch was 8 and is 16, so some samples" in again.stderr
    assert checkpoints(folder) == ["step-000002-gen-1", "step-000004-gen-1", "step-000008-gen-2"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            ["--checkpoint-every", "soon"],
            "--checkpoint-every must be a whole number, 1 or more, or",
        ),
        (["--snapshot-replicas", "-1"], "--snapshot-replicas must be a whole number, 0 or more"),
        (["--checkpoint-dir", ""], "--checkpoint-dir is empty"),
        (["--checkpoint-every", "5"], "--checkpoint-every needs --checkpoint-dir"),
    ],
)
def test_a_bad_flag_is_named(cluster, flags, message):
    assert message in cluster.run(*flags, *learner(settings="total = 1"), code=2).stderr


@pytest.mark.long
def test_checkpoints_come_by_the_clock_too_and_restarts_do_not_put_them_off(cluster):
    # No generation lives for a second.
    settings = "import functools; began = functools.cache(time.monotonic)"
    late = "time.monotonic() - began() > 0.4 and not os.path.exists('finish') and die()"
    flags = (*FOLDER, *EVERY_STEP, "--checkpoint-every", "1s", "--max-restarts", 1000)

    node = cluster.launch(*flags, *learner(settings=settings, late=late))

    folder = cluster.folder / "saved"
    cluster.wait_until(lambda: list(folder.glob("step-*")), "a checkpoint", recheck=0.02)
    finish(cluster, node)
