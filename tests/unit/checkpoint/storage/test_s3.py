"""An S3 server on loopback."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
import s3fs
from moto.s3.exceptions import AccessForbidden
from moto.s3.models import S3Backend
from moto.server import ThreadedMotoServer

from elastic.checkpoint import CheckpointError, latest, load, save
from elastic.checkpoint.state.tensors import Sharded
from elastic.checkpoint.storage import s3_upload
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split
from tests.support.cluster import DEADLINE, free_port
from tests.unit.checkpoint.cli.test_main import ELASTIC_CKPT
from tests.unit.checkpoint.thread_ranks import load_all, save_all

PART = 64 << 10


@pytest.fixture
def s3(monkeypatch):
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    for name, value in {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    server.start()
    (filesystem := s3fs.S3FileSystem(use_listings_cache=False)).mkdir("bucket")
    yield filesystem
    filesystem.rm("bucket", recursive=True)
    server.stop()


def shards(whole, world, dim):
    layout = Layout(Grid.of_ranks(range(world)), (Split(0, dim),))
    return [
        {"w": Sharded(part.copy(), whole.shape, layout)} for part in np.split(whole, world, dim)
    ]


def test_a_checkpoint_goes_through_s3_to_another_mesh(s3):
    whole = np.random.default_rng(0).random((1200, 600))
    save_all(shards(whole, 2, 0), "s3://bucket/run [1]*/step-1")

    load_all("s3://bucket/run [1]*/step-1", loaded := shards(whole * 0, 3, 1))

    assert (np.concatenate([state["w"].local for state in loaded], 1) == whole).all()


def test_overwriting_keeping_and_passing_over(s3, caplog):
    assert latest("s3://bucket/run") is None
    for step in (1, 2, 3, 3):
        save({"step": np.array(step)}, f"s3://bucket/run/step-{step}", keep=2)
    s3.pipe("bucket/run/step-4/rank-00000.0123abcd.safetensors", b"of a save that was killed")

    assert len(s3.find("bucket/run")) == 5
    assert latest("s3://bucket/run") == "s3://bucket/run/step-3"
    (shard,) = s3.glob("bucket/run/step-3/rank*")
    s3.pipe(shard, s3.cat(shard)[:-9] + bytes(9))
    assert load(latest("s3://bucket/run"))["step"] == 2
    assert f"s3://{shard} is damaged" in caplog.text
    with pytest.raises(CheckpointError, match="s3://absent/c"):
        save({"w": np.ones(1)}, "s3://absent/c")


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    monkeypatch.setattr(s3_upload, "PART_BYTES", PART)


def on_each_part(monkeypatch, hook):
    """Has the server call `hook` with a part's number before it stores that."""
    upload_part = S3Backend.upload_part

    def hooked(self, bucket, upload, number, value):
        hook(number)
        return upload_part(self, bucket, upload, number, value)

    monkeypatch.setattr(S3Backend, "upload_part", hooked)


def unfinished_uploads(s3):
    return [upload["Key"] for upload in s3.list_multipart_uploads("bucket")]


def test_parts_go_up_together_and_the_writer_waits_for_them(s3, small_parts, monkeypatch):
    at_once = s3_upload.PARTS_AT_ONCE
    data = np.random.default_rng(0).bytes(2 * at_once * PART + 5)
    written = []
    written_by_then = []
    together = threading.Barrier(at_once, lambda: written_by_then.append(len(written)), DEADLINE)
    on_each_part(monkeypatch, lambda number: number <= at_once and together.wait())

    with storage_path("s3://bucket/file").writing() as write:
        for start in range(0, len(data), PART):
            write(data[start : start + PART])
            written.append(start)

    assert s3.cat("bucket/file") == data
    assert at_once > 1 and written_by_then[0] <= at_once


@pytest.mark.parametrize("cause", ["server", "writer"])
def test_an_upload_that_fails_is_aborted(s3, small_parts, monkeypatch, cause):
    def refuse_the_second(number):
        if number == 2 and cause == "server":
            raise AccessForbidden("no")

    on_each_part(monkeypatch, refuse_the_second)

    with pytest.raises(OSError), storage_path("s3://bucket/file").writing() as write:
        write(bytes(3 * PART))
        if cause == "writer":
            raise OSError

    assert s3.ls("bucket") == unfinished_uploads(s3) == []


def test_parts_grow_so_that_a_large_file_does_not_run_out_of_them(s3, small_parts, monkeypatch):
    monkeypatch.setattr(s3_upload, "_EQUAL_PARTS", 2)
    monkeypatch.setattr(s3_upload, "_PARTS_PER_DOUBLING", 1)
    numbers = []
    on_each_part(monkeypatch, numbers.append)

    with storage_path("s3://bucket/file").writing() as write:
        write(bytes(16 * PART))

    assert len(numbers) == 5 and s3.size("bucket/file") == 16 * PART


def test_the_uploads_of_killed_saves_go_with_the_old_checkpoints(s3):
    left = ["run/best/rank-00000.0123abcd.safetensors", "run/notes.txt"]
    for key in [*left, "run/step-1/rank-00000.0123abcd.safetensors"]:
        s3.call_s3("create_multipart_upload", Bucket="bucket", Key=key)

    save({"w": np.ones(1)}, "s3://bucket/run/step-2", keep=1)

    assert sorted(unfinished_uploads(s3)) == left


@pytest.mark.long
def test_a_background_save_reaches_s3_though_python_is_exiting(s3):
    script = """
import threading, time, numpy
from elastic.checkpoint import saving, writer
write = writer.write_file
def write_late(*arguments):
    while not threading._SHUTTING_DOWN:
        time.sleep(0.01)
    return write(*arguments)
writer.write_file = write_late
saving.save({"w": numpy.ones(1)}, "s3://bucket/c", background=True)
"""
    # A name, since resolving it is what needs a thread pool.
    url = os.environ["AWS_ENDPOINT_URL"].replace("127.0.0.1", "localhost")
    environment = os.environ | {"AWS_ENDPOINT_URL": url, "no_proxy": "localhost"}

    subprocess.run([sys.executable, "-c", script], env=environment, check=True, timeout=DEADLINE)

    assert load("s3://bucket/c")["w"] == 1


@pytest.mark.long
def test_the_tool_reads_and_writes_urls(s3, tmp_path):
    save({"model": {"w": np.arange(12.0).reshape(4, 3)}}, tmp_path / "c")

    for words in [
        ["reshard", "c", "s3://bucket/a", "--mesh=sharding=3"],
        ["convert", "s3://bucket/a", "s3://bucket/b", "--to=safetensors"],
        ["convert", "s3://bucket/b", "s3://bucket/a", "--to=elastic", "--force"],
        ["diff", "s3://bucket/a", "c"],
    ]:
        subprocess.run([ELASTIC_CKPT, *words], cwd=tmp_path, check=True, timeout=DEADLINE)

    assert len(s3.ls("bucket/a")) == 2
