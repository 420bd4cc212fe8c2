"""An S3 server on loopback."""

import os
import subprocess
import sys

import numpy as np
import pytest
import s3fs
from moto.server import ThreadedMotoServer

from elastic.checkpoint import CheckpointError, latest, load, save
from elastic.checkpoint.state.tensors import Sharded
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split
from tests.support.cluster import DEADLINE, free_port
from tests.unit.checkpoint.cli.test_main import ELASTIC_CKPT
from tests.unit.checkpoint.thread_ranks import load_all, save_all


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
