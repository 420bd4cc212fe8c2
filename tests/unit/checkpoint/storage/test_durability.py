"""A checkpoint is whole or absent, and damage is named."""

import json
import os
import random
import re
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import Future

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

from elastic.checkpoint import CheckpointError, DamagedError, latest, load, save
from elastic.checkpoint.storage.directory import latest_on
from elastic.checkpoint.storage.filesystem import StoragePath, storage_path
from tests.support.cluster import DEADLINE
from tests.unit.checkpoint.thread_ranks import flip_a_bit, on_ranks, save_all, try_saving

# Forks a saver for each call into the system in turn, and kills it there.
KILL_AT_EVERY_STEP = """
    import itertools, os, shutil, signal, sys
    import numpy as np
    from elastic.checkpoint import latest, load, save

    def state(step):
        return {"step": step, "w": np.full(1000, step)}

    def save_and_die(path, calls):
        def count(frame, event, function):
            owner = type(getattr(function, "__self__", None))
            module = getattr(function, "__module__", None) or owner.__module__
            if event == "c_call" and module in ("posix", "io", "_io") and next(calls) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(count)
        save(state(3), path, keep=2)
        os._exit(0)

    os.fsync = os.fstat
    for name in ("step-3", "step-2"):
        seen = set()
        for calls in itertools.count():
            shutil.rmtree("run", ignore_errors=True)
            for step in (1, 2):
                save(state(step), f"run/step-{step}")
            if not (child := os.fork()):
                save_and_die(f"run/{name}", itertools.count(calls, -1))
            killed = os.waitpid(child, 0)[1] != 0

            found = load(latest("run"))
            assert (found["w"] == found["step"]).all()
            seen.add(found["step"])
            assert load("run/step-2")["step"] in (2, 3)
            assert not os.path.exists("run/step-3") or load("run/step-3")["step"] == 3
            save(state(4), f"run/{name}", keep=1)
            left = [file for _, _, files in os.walk("run") for file in files]
            assert len(left) == 2, (calls, list(os.walk("run")))
            if not killed:
                break
        print(name, sorted(seen), calls > 30)
"""


def state_of(step):
    return {"step": step, "a": np.full(300, step), "b": np.full(300, -step)}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def rewrite_index(folder, change):
    """With a good checksum, as someone who means harm would."""
    fields = json.loads((folder / "index.json").read_text())
    del fields["checksum"]
    change(fields)
    rest = json.dumps(fields, separators=(",", ":"))[1:]
    (folder / "index.json").write_text(f'{{"checksum":"{xxh3_64_hexdigest(rest.encode())}",{rest}')


@pytest.mark.long
def test_sigkill_at_any_moment_leaves_the_old_checkpoint_or_the_new(tmp_path):
    script = [sys.executable, "-c", textwrap.dedent(KILL_AT_EVERY_STEP)]

    done = subprocess.run(script, cwd=tmp_path, capture_output=True, text=True, timeout=DEADLINE)

    assert done.stdout == "step-3 [2, 3] True\nstep-2 [2, 3] True\n", done.stderr
    # That one was killed while it was being pruned.
    assert set(done.stderr.splitlines()) == {"passing over run/step-1, which has no index.json"}


@pytest.fixture
def small_disk(tmp_path):
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", tmp_path], check=True)
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.root("a small filesystem")
@pytest.mark.parametrize("name", ["step-1", "step-2"], ids=["over the last", "beside it"])
def test_a_full_disk_is_named_on_every_rank_and_costs_nothing(small_disk, name):
    save(state_of(1), small_disk / "step-1")
    before = sorted(small_disk.rglob("*"))

    errors = try_saving([{"step": 2}, {"large": np.ones(1 << 18)}], small_disk / name)

    assert re.search(r"rank 1 failed to save .*rank-00001.*No space left", str(errors[0]))
    assert "No space left on device" in str(errors[1])
    assert sorted(small_disk.rglob("*")) == before
    assert load(latest(small_disk))["step"] == 1


def test_no_flipped_bit_or_cut_goes_unnoticed(tmp_path):
    save_all([state_of(1)] * 2, folder := tmp_path / "c")
    rng = random.Random(0)

    for file in folder.iterdir():
        good = file.read_bytes()
        edges = [*range(40), *range(len(good) - 24, len(good))]
        for offset in edges + rng.sample(range(len(good)), 150):
            if rng.random() < 0.8:
                flip_a_bit(file, offset, rng.randrange(8))
            else:
                file.write_bytes(good[:offset])
            with pytest.raises(CheckpointError, match=file.name):
                load(folder)
            file.write_bytes(good)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f.update(version=3), "has format version 3, and this release reads up to 2"),
        (lambda f: f["files"][0].update(name="../other"), "'../other', which is not a file of"),
        (lambda f: f["files"][0].update(name="/etc/passwd"), "which is not a file of"),
        (lambda f: f["entries"][2].update(shape=[10**15]), "declared larger than the files"),
        (lambda f: f["entries"][2].update(shape=[10**30]), "not a possible shape"),
        (lambda f: f["entries"][2].update(shape=[200]), "lacks the shard of a"),
        (lambda f: f["entries"][2].update(dtype="float128"), "lacks 'float128'"),
        (lambda f: f["entries"][2].update(tied=["step"]), "tied to no tensor"),
        (lambda f: f["entries"][2].update(replica=5), "no replica 5"),
        (lambda f: f["entries"].pop(0), "has no container"),
        (lambda f: f["files"][0].update(rank=7), r"no piece holds \[0:300\] of a"),
    ],
)
def test_an_index_that_lies_is_refused_by_name(tmp_path, change, message):
    save(state_of(1), tmp_path / "c")
    rewrite_index(tmp_path / "c", change)

    with pytest.raises(CheckpointError, match=message) as refusal:
        load(tmp_path / "c")

    assert str(tmp_path / "c") in str(refusal.value)


@pytest.mark.parametrize("damage", ["bit", "missing shard", "index", "empty index"])
def test_latest_passes_over_a_damaged_checkpoint_and_says_so(tmp_path, caplog, damage):
    for step in (9, 10):
        save_all([state_of(step)] * 2, tmp_path / f"step-{step}")
    (tmp_path / "notes.txt").touch()
    assert latest(tmp_path) == str(tmp_path / "step-10")
    (shard,) = (tmp_path / "step-10").glob("rank-00001*")
    index = tmp_path / "step-10/index.json"

    {
        "bit": lambda: flip_a_bit(shard, 1000),
        "missing shard": shard.unlink,
        "index": lambda: flip_a_bit(index, 300),
        "empty index": lambda: index.write_text(""),
    }[damage]()

    assert (
        on_ranks(3, lambda r: latest_on(r, storage_path(tmp_path)))
        == [str(tmp_path / "step-9")] * 3
    )
    assert caplog.text.count("passing over the checkpoint") == 1
    assert (index if "index" in damage else shard).name in caplog.text


def test_latest_is_none_only_if_nothing_was_ever_saved(tmp_path):
    assert latest(tmp_path) is latest(tmp_path / "absent") is None
    save(state_of(1), tmp_path / "step-1")
    next((tmp_path / "step-1").glob("rank*")).unlink()

    with pytest.raises(DamagedError, match=r"no checkpoint in .* is good"):
        latest(tmp_path)


def test_latest_names_a_folder_with_no_index_and_refuses_a_checkpoint(tmp_path, caplog):
    save(state_of(1), tmp_path / "step-1")
    with pytest.raises(CheckpointError, match="is itself a checkpoint"):
        latest(tmp_path / "step-1")

    (tmp_path / "step-1/index.json").unlink()

    assert latest(tmp_path) is None and "step-1, which has no index.json" in caplog.text


def test_keep_spares_another_run_whose_name_has_other_numbers(tmp_path):
    for name in ("llama2-7b-step-9", "llama3-8b-step-1", "llama3-8b-step-2"):
        save({}, tmp_path / name, keep=1)

    assert names(tmp_path) == ["llama2-7b-step-9", "llama3-8b-step-2"]


def test_keep_counts_good_checkpoints_of_like_name_and_spares_all_else(tmp_path):
    for name in ("best", "run2-step-1"):
        save(state_of(0), tmp_path / name)
    (tmp_path / "step-0").mkdir()
    for step in (1, 2, 3, 4):
        save(state_of(step), tmp_path / f"step-{step}")
    (tmp_path / "step-1" / "notes.txt").touch()
    next((tmp_path / "step-4").glob("rank*")).unlink()

    save(state_of(5), tmp_path / "step-5", keep=2)

    assert names(tmp_path) == ["best", "run2-step-1", *(f"step-{n}" for n in (0, 1, 3, 4, 5))]
    assert names(tmp_path / "step-1") == ["notes.txt"]


def test_a_background_save_holds_the_state_as_it_was(tmp_path, monkeypatch):
    state = state_of(1)
    go = threading.Event()
    writing = StoragePath.writing
    monkeypatch.setattr(StoragePath, "writing", lambda self: go.wait(DEADLINE) and writing(self))

    future = save(state, tmp_path / "c", background=True)
    state["a"][:] = 2
    state["step"] = 2
    assert not future.done() and not (tmp_path / "c").exists()
    go.set()

    future.result(DEADLINE)
    assert (load(tmp_path / "c")["step"], load(tmp_path / "c")["a"].max()) == (1, 1)


@pytest.mark.parametrize("paths", [["c"], ["c", "file/c"], ["file/c", "c"]])
def test_a_background_save_ends_before_python_does_and_its_failure_fails_it(tmp_path, paths):
    (tmp_path / "file").touch()
    script = f"import elastic\nfor p in {paths}: elastic.checkpoint.save([1], p, background=True)"

    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)

    assert done.returncode == (0 if paths == ["c"] else 1)
    assert (b"in the background has failed: cannot create" in done.stderr) == ("file/c" in paths)
    assert (tmp_path / "c" / "index.json").exists() == (paths[0] == "c")


def test_later_calls_see_a_background_save_wherever_the_program_goes(tmp_path, monkeypatch):
    save(state_of(1), tmp_path / "run/step-1")
    result = Future.result
    go = threading.Event()
    writing = StoragePath.writing
    monkeypatch.setattr(StoragePath, "writing", lambda self: go.wait(DEADLINE) and writing(self))
    # The save goes on only once something waits for it.
    monkeypatch.setattr(Future, "result", lambda self: go.set() or result(self))
    monkeypatch.chdir(tmp_path)

    save(state_of(2), "run/step-2", background=True)
    monkeypatch.chdir(tmp_path / "run")

    assert latest(tmp_path / "run") == str(tmp_path / "run/step-2")


def test_nodes_that_do_not_share_the_folder_are_told(tmp_path, monkeypatch):
    listdir = os.listdir
    monkeypatch.setattr(os, "listdir", lambda p: [n for n in listdir(p) if "00001" not in n])

    errors = try_saving([state_of(1)] * 2, tmp_path / "c")

    assert all("cannot see the file that rank 1 wrote" in str(error) for error in errors)
    assert names(tmp_path) == []


def test_what_is_not_ours_is_not_overwritten_or_taken_for_a_checkpoint(tmp_path):
    (tmp_path / "index.json").write_text("{}")

    for call, message in [
        (lambda: save({}, tmp_path), "index.json is another program's"),
        (lambda: save({}, tmp_path / "index.json"), "is a file, and a checkpoint is a folder"),
        (lambda: save({}, ""), "path is empty"),
        (lambda: save({}, tmp_path / "c", keep=0), "would keep nothing"),
        (lambda: save({}, "nowhere://c"), "cannot open nowhere://c"),
        (lambda: load(tmp_path), "another program's"),
        (lambda: load(tmp_path / "absent"), "does not exist"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            call()
    assert names(tmp_path) == ["index.json"] and (tmp_path / "index.json").read_text() == "{}"
