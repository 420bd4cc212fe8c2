"""An attached `Trainer` ends as its undisturbed run does, having seen the same samples."""

import shutil
import signal
from pathlib import Path

import pytest

from tests.integration.hugging_face.outcomes import (
    HERE,
    assert_same,
    assert_same_weights,
    outcome,
    run_plain,
    samples_seen,
)
from tests.support.bucket import WRITABLE
from tests.support.cluster import Cluster
from tests.support.daemon import operate

JOB = str(Path(__file__).with_name("job.py"))
# Of `job.py`, by version 0.1.0 on transformers 5.27. Users have such files, so never renew it.
STORED = Path(__file__).with_name("data") / "lora-at-step-14"
STOPPED = 128 + signal.SIGTERM
# So that only a hand-over can have brought the last steps along.
SELDOM = ("--snapshot-every", 10**6)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """Its outcome, and its samples by step."""
    cluster = Cluster(tmp_path_factory.mktemp("undisturbed"))
    try:
        seen = samples_seen(run_plain(cluster, JOB, "alone"))
    finally:
        cluster.close()
    return outcome(cluster, "alone"), {step: samples for (_, step), samples in seen.items()}


def assert_undisturbed(cluster, undisturbed):
    expected, samples = undisturbed
    assert_same(outcome(cluster, "job"), expected)
    seen = samples_seen(*cluster.nodes)
    assert {step for _, step in seen} == samples.keys()
    # Of a step that a kill has cut short, not all ranks may have spoken.
    assert all(found <= samples[step] for (_, step), found in seen.items())
    assert {step: found for (_, step), found in seen.items()} == samples


def steps_of(cluster, *generations):
    return [step for number, step in samples_seen(*cluster.nodes) if number in generations]


def wait_until_held(nodes, generation):
    for node in nodes:
        node.wait_for(f"generation {generation} is held")


def let_go(cluster, generation):
    (cluster.folder / f"go-{generation}").touch()


@pytest.mark.long
def test_four_nodes_with_no_shared_disk_become_three_two_one_and_two(cluster, undisturbed):
    def add_node(disk):
        script = (JOB, "job", "--held", 1, 2, 3, 4)
        conf = "last_call_timeout=600"
        flags = (*SELDOM, f"--events=events-{disk}")
        return cluster.add_node("1:4", *flags, script=script, conf=conf, env=HERE | {"DISK": disk})

    where = ("--endpoint", cluster.endpoint)
    nodes = [add_node(f"disk-{number}") for number in range(4)]
    wait_until_held(nodes, 1)
    first = next(node for node in nodes if "[rank0]" in node.stdout)
    a, b, c = (node for node in nodes if node is not first)

    first.kill()
    wait_until_held([a, b, c], 2)
    operate(cluster, "drain", "job", c.name, *where)
    a.wait_for_event("leave", node=c.name)
    let_go(cluster, 2)
    assert c.wait() == STOPPED
    wait_until_held([a, b], 3)
    operate(cluster, "resize", "job", "1", *where)
    let_go(cluster, 3)
    cluster.wait_until(lambda: "generation 4 is held" in a.stdout + b.stdout, "generation 4")
    operate(cluster, "resize", "job", "2", *where)
    let_go(cluster, 4)

    assert [a.wait(), b.wait()] == [0, 0]
    assert_undisturbed(cluster, undisturbed)
    assert steps_of(cluster, 2, 3, 4, 5) == list(range(2, 24)) and steps_of(cluster, 5)
    assert "resuming at step 1, from memory" in a.stderr
    assert "slows restarts" not in a.stderr and "late imports: []" in a.stdout


@pytest.mark.full_stack
@pytest.mark.long_except("snapshot-is-older")
@pytest.mark.parametrize(
    ("snapshot_every", "dies_saving", "resumed_at"),
    # Than Trainer's own last checkpoint, and in another epoch.
    [pytest.param(3, 8, 6, id="snapshot-is-newer"), pytest.param(9, 16, 9, id="snapshot-is-older")],
)
def test_a_kill_during_a_save_does_no_harm_to_a_job(
    cluster, undisturbed, snapshot_every, dies_saving, resumed_at
):
    flags = ("--nproc-per-node", 2, "--max-restarts", 1, "--snapshot-every", snapshot_every)

    node = cluster.run(*flags, JOB, "job", "--dies-saving", dies_saving, env=HERE)

    assert f"resuming at step {resumed_at}, from memory" in node.stderr
    assert_undisturbed(cluster, undisturbed)
    folders = list((cluster.folder / "job").iterdir())
    assert len(folders) == 2 and all((path / "trainer_state.json").exists() for path in folders)


@pytest.mark.long
def test_trainers_own_checkpoints_outlive_a_kill_during_a_save_and_are_resumed(
    cluster, undisturbed
):
    cluster.run("--max-restarts", 0, JOB, "job", "--dies-saving", 12, env=HERE, code=1)
    left = sorted(path.name for path in (cluster.folder / "job").glob("checkpoint-*"))

    again = cluster.run("--nproc-per-node", 2, JOB, "job", env=HERE)

    assert left == ["checkpoint-4", "checkpoint-8"]
    assert min(samples_seen(again)) == (1, 9)
    assert_same_weights(outcome(cluster, "job"), undisturbed[0])
    assert not list((cluster.folder / "job").glob(".*"))


@pytest.mark.long
@pytest.mark.root("a FUSE mount")
def test_so_they_do_in_a_mounted_bucket(cluster, undisturbed, mounted_bucket):
    output = mounted_bucket.mount(*WRITABLE) / "job"
    (temporary := cluster.folder / "temporary").mkdir()
    env = HERE | {"DISK": str(output), "TMPDIR": str(temporary)}
    cluster.run("--max-restarts", 0, JOB, "job", "--dies-saving", 12, env=env, code=1)
    mounted_bucket.object("job/checkpoint-10/optimizer.pt").write_text("cut short")

    again = cluster.run(JOB, "job", env=env)

    assert min(samples_seen(again)) == (1, 9)
    assert_same_weights(outcome(cluster, "job"), undisturbed[0])
    folders = list(output.iterdir())
    assert len(folders) == 2 and all((path / "trainer_state.json").exists() for path in folders)
    assert not list(temporary.glob(".elastic-saving*"))


@pytest.mark.long
def test_a_requeue_on_another_size_goes_on_and_a_finished_job_trains_no_more(cluster, undisturbed):
    flags = (*SELDOM, "--checkpoint-dir", "saved")
    script = (JOB, "job", "--held", 1)
    first = cluster.launch("--nproc-per-node", 3, "--events=events", *flags, *script, env=HERE)
    first.wait_for("is held")
    first.signal(signal.SIGTERM)
    first.wait_for_event("leave", node=first.name)
    let_go(cluster, 1)
    assert first.wait() == STOPPED

    second = cluster.run("--nproc-per-node", 2, *flags, JOB, "job", env=HERE)
    assert_undisturbed(cluster, undisturbed)
    third = cluster.run(*flags, JOB, "job", env=HERE)

    steps = [step for node in (first, second) for _, step in samples_seen(node)]
    assert steps == list(range(1, 24))
    assert "nothing is left to train" in third.stderr and not samples_seen(third)
    assert_undisturbed(cluster, undisturbed)


@pytest.mark.long
def test_a_stored_checkpoint_resumes_on_any_release_of_transformers(cluster, undisturbed):
    def course_of(logs):
        """Without the losses, which releases scale differently."""
        names = ("step", "epoch", "learning_rate", "num_input_tokens_seen", "patience")
        return [{name: entry.get(name) for name in names} for entry in logs]

    expected, samples = undisturbed
    shutil.copytree(STORED, cluster.folder / "saved")

    node = cluster.run("--nproc-per-node", 2, "--checkpoint-dir", "saved", JOB, "job", env=HERE)

    assert samples_seen(node) == {(1, step): samples[step] for step in range(15, 24)}
    assert course_of(outcome(cluster, "job")["logs"]) == course_of(expected["logs"])


@pytest.mark.long
def test_the_best_model_reaches_the_ranks_that_do_not_have_its_folder(cluster):
    script = """
        from tuning import RANK, lora, trainer_of, write_outcome
        import sys
        steps = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
        best = {"load_best_model_at_end": True, "greater_is_better": True, "save_total_limit": 1}
        trainer = trainer_of(lora(), f"{sys.argv[1]}-disk-{RANK}", sys.argv[1] == "job", **steps, **best)
        trainer.train()
        write_outcome(trainer, sys.argv[1])
        print("best is", trainer.state.best_global_step)
    """  # noqa: E501
    script = cluster.write("best.py", script)

    assert "best is 2\n" in run_plain(cluster, script, "oracle").stdout
    cluster.run("--nproc-per-node", 2, script, "job", env=HERE)

    for rank in range(2):
        assert_same(outcome(cluster, "job", rank), outcome(cluster, "oracle"))
    assert not (cluster.folder / "job-disk-1").exists()


@pytest.mark.long
def test_skipped_batches_move_an_epochs_short_step_and_every_step_stays_whole(cluster, undisturbed):
    flags = ("--nproc-per-node", 2, "--skip-batches", "1:3")

    node = cluster.run(*flags, JOB, "job", "--steps", 12, env=HERE)

    kept = [samples for step, samples in undisturbed[1].items() if step not in (2, 3)]
    assert [*samples_seen(node).values()] == kept[:12]


@pytest.mark.long
def test_a_state_with_nan_does_not_push_out_trainers_last_good_checkpoint(cluster):
    script = """
        from tuning import TrainerCallback, lora, trainer_of

        class Spoiling(TrainerCallback):
            def on_step_end(self, args, state, control, model, **_):
                if state.global_step == 4:
                    next(p for p in model.parameters() if p.requires_grad).data.fill_(1e999)

        saves = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 1}
        trainer_of(lora(), "job", True, given={"callbacks": [Spoiling()]}, **saves).train()
    """
    flags = ("--nproc-per-node", 2, "--snapshot-every", 1, "--checkpoint-dir", "saved")

    node = cluster.run(*flags, cluster.write("spoilt.py", script), env=HERE, code=1)

    assert "NaN or inf after 4 steps" in node.stderr and "good one is of step 3" in node.stderr
    assert "Traceback" not in node.stderr
    assert [path.name for path in (cluster.folder / "job").iterdir()] == ["checkpoint-2"]
    assert (cluster.folder / "saved" / "step-000003-gen-1").exists()
