"""A `--checkpoint-dir` in a bucket that each node has mounted for itself."""

import os
import signal
import sys

import pytest

from tests.support.bucket import CACHES_ABSENCE, WRITABLE
from tests.support.cluster import ELASTIC_RUN
from tests.support.learning import (
    EVERY_STEP,
    TOGETHER,
    finish,
    learner,
    run_plain,
    step_in,
    steps_done,
    train,
)

pytestmark = pytest.mark.root("a FUSE mount")
# 2 MiB in each of two arrays, which every rank holds.
REPLICATED = "rows = 1 << 16; is_sharded = False"


def start(cluster, mounts, **hooks):
    return [
        cluster.add_node(
            len(mounts),
            *EVERY_STEP,
            "--checkpoint-keep=1",
            f"--checkpoint-dir={mount}/run",
            conf=TOGETHER,
            script=learner(**hooks),
        )
        for mount in mounts
    ]


def saved_steps(bucket):
    indexes = [key for key in bucket.listing() if key.endswith("/index.json")]
    return [int(key.split("-")[1]) for key in indexes]


@pytest.mark.long
def test_a_job_saves_when_asked_is_killed_and_resumes_with_one_read(cluster, mounted_bucket):
    bucket = mounted_bucket
    mounts = [bucket.mount(*WRITABLE, CACHES_ABSENCE) for _ in range(2)]
    login = bucket.mount(*WRITABLE) / "run"
    slowly = f"{REPLICATED}; step_time = 0.2"
    nodes = start(cluster, mounts, settings=slowly, before="job.run_id")
    train(cluster, 1)
    cluster.wait_until(lambda: len(steps_done(cluster)) > 15, "a poll that has found no SAVE")

    (login / "SAVE").touch()
    cluster.wait_until(lambda: "run/SAVE" not in bucket.listing(), "the save", recheck=0.05)
    for node in nodes:
        node.kill()

    (step,) = saved_steps(bucket)
    # Each node has written its own rank's file.
    for mount, node in zip(mounts, nodes, strict=True):
        assert any(key.endswith(".safetensors") for key in bucket.uploads_through(mount))
        node.wait()
    bucket.object("run/step-000001-gen-1/rank-00000.0123abcd.safetensors").write_text("cut short")
    bucket.take_bytes_served()
    before = len(steps_done(cluster))
    requeued = start(cluster, mounts, settings=slowly, before="job.run_id")
    cluster.wait_until(lambda: len(steps_done(cluster)) > before, "a step")
    served = bucket.take_bytes_served()
    finish(cluster, *requeued)

    output = "".join(node.stdout for node in requeued)
    assert f"did step {step}\n" in output and f"did step {step - 1}\n" not in output
    assert 4 << 20 <= served < 5 << 20
    (last,) = login.glob("step-*")
    assert step_in(last) > step
    assert sorted(os.listdir(login)) == ["owner", "run-id", last.name]
    assert len(os.listdir(last)) == 3


def test_a_first_save_that_was_cut_short_does_not_stop_the_next_launch(cluster, mounted_bucket):
    folder = mounted_bucket.mount(*WRITABLE) / "run"
    mounted_bucket.object("run/step-000001-gen-1/rank-00000.0123abcd.safetensors").touch()

    run_plain(cluster, env={"ELASTIC_CHECKPOINT_DIR": str(folder)}, settings="total = 3")

    (last,) = folder.glob("step-*")
    assert step_in(last) == 3


@pytest.mark.long_except("python-allow-overwrite---allow-delete")
@pytest.mark.parametrize(
    ("option", "lacking"),
    [("allow-overwrite", "--allow-delete"), ("allow-delete", "--allow-overwrite")],
)
@pytest.mark.parametrize(
    "command", [[sys.executable], [ELASTIC_RUN, "--check"]], ids=["python", "check"]
)
def test_a_flag_that_the_mount_lacks_is_named_at_the_start(
    cluster, mounted_bucket, command, option, lacking
):
    env = {"ELASTIC_CHECKPOINT_DIR": str(mounted_bucket.mount(option) / "run")}

    node = cluster.run(*learner(settings="total = 1"), program=command, env=env, code=1)

    assert f"Give Mountpoint {lacking}" in " ".join(node.output.split())
    assert steps_done(cluster) == []


@pytest.mark.long
def test_a_rescue_goes_to_a_bucket_and_is_resumed_from(cluster, mounted_bucket):
    mount = mounted_bucket.mount(*WRITABLE)
    node = cluster.launch(*EVERY_STEP, f"--rescue-dir={mount}", *learner())
    train(cluster, 1)

    node.signal(signal.SIGTERM)

    assert node.wait() == 128 + signal.SIGTERM
    (checkpoint,) = mount.glob("*/step-*")
    step = step_in(checkpoint)
    resumed = cluster.run(
        f"--checkpoint-dir={checkpoint.parent}", *learner(settings=f"total = {step + 1}")
    )
    assert resumed.stdout.count("did step") == 1


@pytest.mark.long
def test_the_check_passes_and_leaves_nothing(cluster, mounted_bucket):
    cluster.run("--check", f"--checkpoint-dir={mounted_bucket.mount(*WRITABLE)}/run")

    assert mounted_bucket.listing() == []


@pytest.mark.long
def test_a_scripts_own_load_is_shared_too(cluster, mounted_bucket):
    script = """
        import sys, torch, torch.distributed as dist, elastic
        dist.init_process_group("gloo")
        whole = torch.arange(1 << 21).bfloat16()
        elastic.checkpoint.save({"w": whole}, sys.argv[1])
        state = {"w": torch.zeros_like(whole)}
        elastic.checkpoint.load(sys.argv[1], into=state)
        assert torch.equal(state["w"], whole)
    """
    path = mounted_bucket.mount(*WRITABLE) / "c"

    cluster.run("--nproc-per-node=2", cluster.write("script.py", script), path)

    assert 4 << 20 <= mounted_bucket.take_bytes_served() < 5 << 20
