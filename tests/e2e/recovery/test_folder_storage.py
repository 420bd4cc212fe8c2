"""A `--checkpoint-dir` on S3 or on a full disk, under a launcher and under plain `python`."""

import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support.cluster import ELASTIC_RUN
from tests.support.learning import finish, learner, step_in, steps_done, train
from tests.unit.checkpoint.storage.test_s3 import s3  # noqa: F401

URL = "s3://bucket/run"
SAVES_ONCE = "at(None, 1) and step.save()"
PROGRAMS = pytest.mark.parametrize(
    "program", [ELASTIC_RUN, sys.executable], ids=["launcher", "python"]
)


@pytest.fixture(autouse=True)
def _rescues_are_on(cluster):
    del cluster.environment["ELASTIC_RESCUE_DIR"]
    cluster.environment["XDG_STATE_HOME"] = str(cluster.folder / "state")
    cluster.environment["PYTHONUNBUFFERED"] = "1"


@pytest.fixture
def bucket(s3, cluster):  # noqa: F811
    cluster.environment["ELASTIC_CHECKPOINT_DIR"] = URL
    cluster.environment |= {name: os.environ[name] for name in os.environ if "AWS_" in name}
    cluster.environment["no_proxy"] = "127.0.0.1"
    return s3


class SmallDisk:
    """The folder `disk`, for those who enter its mount namespace."""

    def __init__(self, cluster):
        (cluster.folder / "disk").mkdir()
        mount = "mount -t tmpfs -o size=4m tmpfs disk && echo mounted && exec sleep 3600"
        holder = cluster.launch(mount, program=["unshare", "--mount", "sh", "-c"])
        holder.wait_for("mounted")
        self.enter = ["nsenter", f"--target={holder.pid}", "--mount", "env", "-C", cluster.folder]
        self.path = Path(f"/proc/{holder.pid}/root{cluster.folder}/disk")

    def fill(self):
        with pytest.raises(OSError, match="No space left"):
            (self.path / "ballast").write_bytes(bytes(5 << 20))


def rescue_in(folder):
    (index,) = folder.rglob("elastic-rescue/**/step-*/index.json")
    return index.parent


def wait_for_checkpoint(cluster, bucket):
    cluster.wait_until(lambda: bucket.glob(f"{URL}/*/index.json"), "a checkpoint", recheck=0.2)


@pytest.mark.long
def test_on_s3_a_second_job_is_refused_until_the_first_is_killed(cluster, bucket):
    first = cluster.launch(*learner(late=SAVES_ONCE))
    wait_for_checkpoint(cluster, bucket)

    second = cluster.run(*learner(), code=1)

    assert "another job (process" in second.stderr and "did step" not in second.stdout
    first.kill()
    requeued = cluster.run("--checkpoint-keep=1", *learner(settings="total = 3"))
    assert "did step 2\n" in requeued.stdout and "did step 1\n" not in requeued.stdout
    assert bucket.ls(URL) == ["bucket/run/owner", "bucket/run/step-000003-gen-2"]


@pytest.mark.long
@PROGRAMS
def test_a_state_that_s3_refuses_at_the_end_is_rescued(cluster, bucket, program):
    node = cluster.launch(*learner(), program=[program])
    train(cluster, 1)
    bucket.rm("bucket", recursive=True)

    node.signal(signal.SIGTERM)

    code = node.wait()
    bucket.mkdir("bucket")
    assert code == 143
    assert step_in(rescue_in(cluster.folder)) == len(steps_done(cluster))


@pytest.mark.long
@pytest.mark.root("a small filesystem")
@PROGRAMS
def test_a_job_trains_through_a_full_disk_and_then_writes_what_it_owes(cluster, program):
    disk = SmallDisk(cluster)
    late = "if os.path.exists('save'): os.remove('save'); step.save()"
    env = {"ELASTIC_CHECKPOINT_DIR": "disk/saved"}
    node = cluster.launch(*learner(late=late), program=[*disk.enter, program], env=env)
    train(cluster, 1)
    disk.fill()

    (cluster.folder / "save").touch()
    node.wait_for("No space left on device")
    (disk.path / "ballast").unlink()

    cluster.wait_until(lambda: list(disk.path.glob("saved/step-*")), "a checkpoint", recheck=0.05)
    finish(cluster, node)
    assert step_in(max(disk.path.glob("saved/step-*"))) == len(steps_done(cluster))
    assert not list(disk.path.rglob("*.partial"))


@pytest.mark.root("a small filesystem")
@PROGRAMS
@pytest.mark.long_except("python")
def test_with_the_current_folder_full_too_the_rescue_goes_to_the_state_folder(cluster, program):
    disk = SmallDisk(cluster)
    in_disk = [*disk.enter, "env", "-C", "disk", program]
    node = cluster.launch(*learner(), program=in_disk, env={"ELASTIC_CHECKPOINT_DIR": "saved"})
    train(cluster, 1)
    disk.fill()

    node.signal(signal.SIGTERM)

    assert node.wait() == 143
    checkpoint = rescue_in(cluster.folder / "state")
    assert step_in(checkpoint) == len(steps_done(cluster))
    assert str(checkpoint.parent) in node.stderr
    assert not (disk.path / "elastic-rescue").exists()
    assert [path.name for path in (disk.path / "saved").iterdir()] == ["owner"]
