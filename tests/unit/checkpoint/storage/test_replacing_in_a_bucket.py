"""Wherever a replacement is cut off in a bucket, the old output or the new one stays whole.

They need no FUSE: the bucket is a folder in which nothing can be renamed.
"""

import builtins
import errno
import os
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

from elastic.checkpoint import save
from elastic.checkpoint.cli.main import main
from elastic.checkpoint.formats import indexed
from elastic.frameworks.hugging_face.training.checkpoint_dirs import TrainerCheckpointDirs
from tests.unit.checkpoint.thread_ranks import flip_a_bit


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    for name, number in (("old", 1), ("new", 2)):
        save({"model": {key: np.full(4, number, np.float32) for key in "ab"}}, tmp_path / name)
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "temporary"))
    monkeypatch.setattr(os, "replace", refuse)
    monkeypatch.setattr(os, "rename", refuse)
    monkeypatch.setattr("elastic.mounts.is_fuse", lambda _: True)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bucket").mkdir()
    return tmp_path / "bucket"


def states_during(work, bucket):
    """Returns copies of the bucket as a kill around each opening or removal would leave it."""
    copies = []
    last = None
    is_copying = False

    def keep_copy():
        nonlocal last, is_copying
        if is_copying:
            return
        is_copying = True
        files = {path: path.read_bytes() for path in bucket.rglob("*") if path.is_file()}
        if files != last:
            last = files
            copies.append(shutil.copytree(bucket, bucket.with_name(f"killed-{len(copies)}")))
        is_copying = False

    def watched(function):
        def call(*arguments, **options):
            keep_copy()
            result = function(*arguments, **options)
            keep_copy()
            return result

        return call

    with pytest.MonkeyPatch.context() as patch:
        for module, name in [(builtins, "open"), (os, "open"), (os, "remove"), (os, "unlink")]:
            patch.setattr(module, name, watched(getattr(module, name)))
        work()
    return [*copies, bucket]


def ckpt(*words):
    with (
        mock.patch("sys.argv", ["elastic-ckpt", *map(str, words)]),
        mock.patch("signal.signal"),
        mock.patch("logging.basicConfig"),
    ):
        return main()


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("elastic", "elastic", "out"),
        ("safetensors", "safetensors", "out"),
        ("safetensors", "elastic", "out"),
        ("torch", "torch", "out.pt"),
    ],
)
def test_force_keeps_the_old_output_until_the_new_one_is_whole(bucket, monkeypatch, old, new, name):
    # A file for each tensor.
    monkeypatch.setattr(indexed, "SHARD_BYTES", 1)
    assert ckpt("convert", "old", f"old-{name}", f"--to={old}") == 0
    assert ckpt("convert", "new", f"new-{name}", f"--to={new}") == 0
    assert ckpt("convert", "old", bucket / name, f"--to={old}") == 0

    def replace():
        assert ckpt("convert", "new", bucket / name, f"--to={new}", "--force") == 0

    def what_is(path):
        codes = [ckpt("diff", path, f"{source}-{name}") for source in ("old", "new")]
        assert codes != [1, 1], f"{path} is a mixture"
        return {(0, 1): "old", (1, 0): "new"}.get(tuple(codes))

    for state in states_during(replace, bucket):
        beside = [] if old == "elastic" else state.glob(f".{name}.*.partial/{name}")
        assert what_is(state / name) or any(what_is(path) == "new" for path in beside), state
    assert os.listdir(bucket) == [name] and what_is(bucket / name) == "new"


def test_a_damaged_source_leaves_the_old_output(bucket):
    assert ckpt("convert", "old", bucket / "out", "--to=elastic") == 0
    flip_a_bit(next(Path("new").glob("rank-*")), -2)

    assert ckpt("convert", "new", bucket / "out", "--to=safetensors", "--force") == 3

    assert os.listdir(bucket) == ["out"] and ckpt("diff", bucket / "out", "old") == 0


def test_a_trainers_step_that_is_saved_again_is_resumed_from_after_any_kill(bucket):
    job = SimpleNamespace(rank=0, world_size=1, generation=1)

    def save_step(text):
        dirs = TrainerCheckpointDirs(str(bucket), job)
        staged = dirs.make_stage() / "checkpoint-5"
        staged.mkdir(parents=True)
        for name in ("model.safetensors", "optimizer.pt", "trainer_state.json"):
            (staged / name).write_text(text)
        dirs.publish(staged, best=None, limit=1)

    save_step("old")
    seen = set()
    for state in states_during(lambda: save_step("new"), bucket):
        dirs = TrainerCheckpointDirs(str(state), job)
        dirs.remove_stages()
        found = Path(dirs.agree_on(True))
        seen.add(tuple(file.read_text() for file in found.iterdir()))
        assert not list(state.glob(".elastic-new*"))

    assert seen == {("old",) * 3, ("new",) * 3}
