"""Checkpoints in a mounted bucket, and on a network filesystem that caches the absence of names."""

import errno
import os
import subprocess
import sys
import textwrap
import threading
from functools import partial

import numpy as np
import pytest

from elastic.checkpoint import CheckpointError, latest, load, save
from elastic.checkpoint.storage import directory, filesystem
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.checkpoint.storage.safetensors import TensorWrite
from elastic.checkpoint.writer import StagedCheckpoint
from elastic.dtypes import BY_NAME
from elastic.snapshot.persist import rescue_folders, witness
from tests.support.bucket import CACHES_ABSENCE, RENAMES_FILES, WRITABLE
from tests.support.cluster import DEADLINE
from tests.unit.checkpoint.cli.test_main import ELASTIC_CKPT
from tests.unit.checkpoint.storage.test_durability import state_of
from tests.unit.checkpoint.thread_ranks import save_all

pytestmark = pytest.mark.root("a FUSE mount")
MOUNTS = pytest.mark.parametrize("kind", [(), (RENAMES_FILES,)], ids=["mountpoint", "gcsfuse"])

# Forks a saver for each call that changes the bucket in turn, and kills it there.
KILL_AT_EVERY_STEP = """
    import itertools, os, signal, sys
    import numpy as np
    from elastic.checkpoint import latest, load, save

    def state(step):
        return {"step": step, "w": np.full(1000, step)}

    def save_and_die(path, calls):
        def count(frame, event, function):
            is_change = event == "c_call" and function.__name__ in CHANGES
            if is_change and next(calls) == 0:
                os.kill(os.getpid(), signal.SIGKILL)
        sys.setprofile(count)
        save(state(3), path, keep=1)
        os._exit(0)

    CHANGES = ("open", "write", "flush", "fsync", "replace", "remove", "rmdir")
    for name in ("step-3", "step-2"):
        seen = set()
        for calls in itertools.count():
            save(state(2), f"{sys.argv[1]}/step-2", keep=1)
            assert len([file for _, _, files in os.walk(sys.argv[1]) for file in files]) == 2, calls
            if not (child := os.fork()):
                save_and_die(f"{sys.argv[1]}/{name}", itertools.count(calls, -1))
            killed = os.waitpid(child, 0)[1] != 0

            found = load(latest(sys.argv[1]))
            assert (found["w"] == found["step"]).all()
            seen.add(found["step"])
            if not killed:
                break
        print(name, sorted(seen), calls > 15)
"""


@MOUNTS
def test_checkpoints_are_saved_replaced_pruned_and_found_from_another_mount(mounted_bucket, kind):
    here = mounted_bucket.mount(*WRITABLE, *kind)
    there = mounted_bucket.mount(*WRITABLE, *kind)
    assert latest(there / "run") is None

    save_all([state_of(0)] * 2, here / "run/step-1")
    for name, step in [("step-2", 2), ("step-3", 3), ("step-3", 4)]:
        save(state_of(step), here / "run" / name, keep=2)

    assert load(latest(there / "run"))["step"] == 4
    folders = [key.rpartition("/")[0] for key in mounted_bucket.listing()]
    assert folders == ["run/step-2"] * 2 + ["run/step-3"] * 2


@pytest.mark.long
@MOUNTS
def test_sigkill_at_any_moment_leaves_the_old_checkpoint_or_the_new(mounted_bucket, kind):
    run = mounted_bucket.mount(*WRITABLE, *kind) / "run"
    script = [sys.executable, "-c", textwrap.dedent(KILL_AT_EVERY_STEP), run]

    done = subprocess.run(script, capture_output=True, text=True, timeout=3 * DEADLINE)

    assert done.stdout == "step-3 [2, 3] True\nstep-2 [2, 3] True\n", done.stderr


def test_a_mount_that_cannot_overwrite_takes_new_checkpoints_only(mounted_bucket, monkeypatch):
    monkeypatch.setattr(filesystem, "_BUSY_TIMEOUT", 0)
    mount = mounted_bucket.mount()
    save(state_of(1), mount / "c")

    with pytest.raises(CheckpointError, match="--allow-overwrite"):
        save(state_of(2), mount / "c")

    assert load(mount / "c")["step"] == 1


def test_a_file_that_is_being_written_is_read_once_it_is_there(mounted_bucket, monkeypatch):
    file = storage_path(mounted_bucket.mount(*WRITABLE) / "owner")
    with file.writing() as write:
        write(b"new")
        refused = threading.Event()
        monkeypatch.setattr("time.sleep", lambda _: refused.set())
        found = []
        reader = threading.Thread(target=lambda: found.append(file.read(10)))
        reader.start()
        assert refused.wait(DEADLINE)
    reader.join(DEADLINE)

    assert found == [b"new"]


def test_any_filesystem_that_refuses_to_rename_a_folder_is_filled_in_place(tmp_path, monkeypatch):
    def replace(old, new):
        if os.path.isdir(old):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        os.rename(old, new)

    monkeypatch.setattr(os, "replace", replace)

    save(state_of(1), tmp_path / "c")

    assert os.listdir(tmp_path) == ["c"] and load(tmp_path / "c")["step"] == 1


@pytest.mark.long
@MOUNTS
def test_the_tool_writes_and_replaces_its_output(mounted_bucket, kind):
    mount = mounted_bucket.mount(*WRITABLE, *kind)
    save({"model": {"w": np.arange(12.0).reshape(4, 3)}}, mount / "c")

    for words in [
        "reshard c out/a --mesh=sharding=3",
        "convert out/a out/b --to=safetensors",
        "convert out/b files/w.pt --to=torch",
        "convert files/w.pt out/a --to=elastic --force",
        "diff out/b c",
    ]:
        subprocess.run([ELASTIC_CKPT, *words.split()], cwd=mount, check=True, timeout=DEADLINE)

    folders = [key.rpartition("/")[0] for key in mounted_bucket.listing()]
    assert folders == ["c", "c", "files", "out/a", "out/a", "out/b"]


def test_a_bucket_is_no_witness_but_lets_a_majority_go_on_and_keeps_its_nodes(mounted_bucket):
    folder = str(mounted_bucket.mount(*WRITABLE))
    for number in (1, 2):
        node = {"id": "a", "job": "job", "run": "run", "number": number, "time": number}
        assert not witness.announce(folder, node)

    answer = witness.claim(
        folder,
        run="run",
        asker={"id": "a", "announced": 1},
        proposal={"ticket": "a/3", "number": 3},
        known=[],
        outvoted_in=[],
    )

    assert not answer["refusal"]
    assert mounted_bucket.listing() == [".nodes/a.node"]


def test_a_bucket_can_be_measured_for_a_rescue(mounted_bucket, monkeypatch):
    monkeypatch.setattr(rescue_folders, "_PROBE_BYTES", 1 << 20)
    folder = mounted_bucket.mount(*WRITABLE) / "rescue"

    assert rescue_folders.seconds_to_write(str(folder), 1 << 30, nodes=1) > 0
    assert mounted_bucket.listing() == []


def test_a_restart_puts_the_scripts_own_file_back_without_a_rename(mounted_bucket):
    file = mounted_bucket.mount(*WRITABLE) / "best.pt"
    file.write_text("newer")
    script = f"""
        from elastic.runtime.recovery.file_rollback import this_file_rollback
        this_file_rollback().begin()
        with open({str(file)!r}, "w") as file:
            file.write("older")
        this_file_rollback().restore()
    """

    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], check=True, timeout=DEADLINE)

    assert file.read_text() == "newer" and mounted_bucket.listing() == ["best.pt"]


def test_an_index_that_a_kill_has_left_empty_is_read_from_its_draft(mounted_bucket):
    folder = mounted_bucket.mount(*WRITABLE) / "run"
    save(state_of(1), folder / "c")
    index = mounted_bucket.object("run/c/index.json")

    index.rename(mounted_bucket.object("run/c/.index.json.0123abcd.partial"))
    index.touch()

    assert load(latest(folder))["step"] == 1


def test_two_nodes_that_commit_one_state_at_once_leave_it_whole(mounted_bucket, monkeypatch):
    target = storage_path(mounted_bucket.mount(*WRITABLE) / "c")
    slot = TensorWrite("w", BY_NAME["uint8"], (1,), lambda: [memoryview(b"w")])
    commits = []
    for staged in (StagedCheckpoint.begin(target), StagedCheckpoint.begin(target)):
        staged.prepare()
        digest = staged.write_rank_file(0, {}, None, extra=[slot])
        index = staged.index_of({0: digest}, {}, world_size=1)
        commits.append(partial(staged.commit, index, may_have_rival=True))

    def let_the_other_commit(folder):
        monkeypatch.undo()
        commits[1]()

    # By then, the first has seen that its files are there.
    monkeypatch.setattr(filesystem.StoragePath, "sync", let_the_other_commit)
    commits[0]()

    assert directory.looks_whole(target)


def test_what_another_machine_has_made_is_seen_though_its_absence_is_cached(mounted_bucket):
    here = mounted_bucket.mount(*WRITABLE, CACHES_ABSENCE)
    there = mounted_bucket.mount(*WRITABLE)
    assert not any(os.path.exists(here / name) for name in ("SAVE", "run"))

    (there / "SAVE").touch()
    assert not os.path.exists(here / "SAVE")
    assert storage_path(here / "SAVE").exists()

    assert not os.path.exists(here / "run")
    save(state_of(1), there / "run/c")
    assert load(here / "run/c")["step"] == 1
