"""Snapshots and restores on a device hold training up for no copy, and change no bit."""

import json
import re
import sys
from pathlib import Path

import pytest

from tests.integration.devices.snapshot_cases import CASES
from tests.support import strict_device

JOB = Path(__file__).with_name("snapshot_job.py")
# Of the two large layers, in float32.
WEIGHT_BYTES = (5 * 64 + 64 * 64) * 4


def run(cluster, habit, mesh="dp=1", fault="", code=0):
    workers = int(mesh.partition("=")[2])
    flags = ("--nproc-per-node", workers, "--mesh", mesh, "--snapshot-every", 1)
    env = strict_device.environment(fault=fault)
    return cluster.run(*flags, "--max-restarts", int(not code), JOB, habit, env=env, code=code)


def reports_of(node, generation):
    reports = map(json.loads, re.findall(r'\{"generation.*', node.stdout))
    return [report for report in reports if report["generation"] == generation]


def assert_restored_and_unchanged(node):
    assert re.search(r"resuming at step [3-6], from memory", node.stderr)
    assert {report["is_same"] for report in reports_of(node, 2)} == {True}


@pytest.mark.parametrize("case", CASES)
def test_in_one_process(ranks_for, case):
    job = ranks_for("dp=1")
    job.run("from tests.integration.devices import snapshot_cases")
    assert job.ask(f"snapshot_cases.CASES[{case!r}]()") == [None]


def test_on_one_rank_a_snapshot_never_waits_and_a_restore_is_pinned(cluster):
    node = run(cluster, "plain")

    assert_restored_and_unchanged(node)
    (first,) = reports_of(node, 1)
    steady = [first["between"][step] for step in "3456"]
    assert [snapshot["waits"] for snapshot in steady] == [[]] * 4
    assert all(snapshot["to_host pinned"] > 3 * WEIGHT_BYTES for snapshot in steady)
    # Two buffers take turns.
    assert sum(snapshot["registered"] for snapshot in first["between"].values()) == 2
    (second,) = reports_of(node, 2)
    start, restore = (next(iter(report["between"].values())) for report in (first, second))
    assert restore["to_device pinned"] > 3 * WEIGHT_BYTES
    assert restore["to_device pageable"] == 0
    # Looking for NaN brings no tensor to the host.
    assert start["to_host pageable"] < WEIGHT_BYTES / 10


@pytest.mark.parametrize(
    ("habit", "mesh"),
    [
        ("plain", "sharding=2"),
        ("plain", "dp=2"),
        ("fused", "dp=2"),
        ("bfloat16", "sharding=2"),
        ("lora", "dp=1"),
        ("zeroed", "dp=1"),
    ],
)
@pytest.mark.long_except("plain-sharding=2")
def test_the_waits_of_a_snapshot_do_not_grow_with_its_tensors(cluster, habit, mesh):
    node = run(cluster, habit, mesh)

    assert_restored_and_unchanged(node)
    (first,) = reports_of(node, 1)
    for step in "3456":
        assert len(first["between"][step]["waits"]) <= 1
        assert first["between"][step]["to_host pageable"] < WEIGHT_BYTES / 2


@pytest.mark.parametrize("habit", ["decay_data", "accumulate"])
@pytest.mark.long
def test_nothing_that_training_changes_is_being_read(cluster, habit):
    """The device raises for a write to what another stream is still reading."""
    assert_restored_and_unchanged(run(cluster, habit, fault="slow"))


@pytest.mark.parametrize("habit", ["decay", "swap"])
@pytest.mark.long_except("swap")
def test_a_copy_under_which_the_script_has_changed_a_weight_is_not_kept(cluster, habit):
    node = run(cluster, habit, fault="races")

    assert_restored_and_unchanged(node)
    # Later ones are copied in order, so they count.
    assert re.search(r"resuming at step [56], from memory", node.stderr)


@pytest.mark.long
def test_a_script_that_changes_another_weight_in_each_step_still_has_snapshots(cluster):
    assert_restored_and_unchanged(run(cluster, "turns", fault="races"))


def test_a_change_that_torch_does_not_count_spoils_the_copy_too(cluster):
    script = """
        import numpy as np, torch
        from elastic.checkpoint.state.devices import Transfer
        from elastic.frameworks.torch.state import device_copy, tensors

        weights = {name: torch.randn(1000, device="strict") for name in "ab"}
        alias = weights["a"].data
        copy_tensors = device_copy.TorchDeviceCopy._copy

        def changed_by(change):
            def copy_late(self, tensors):
                if tensors:
                    change()
                copy_tensors(self, tensors)

            device_copy.TorchDeviceCopy._copy = copy_late
            transfers = {}
            for name, weight in weights.items():
                source = tensors.local_tensor(weight, is_buffer=False).memory
                transfers[name] = Transfer(source, np.empty(1000, "f4"), may_overlap=True)
            copy = source.device.begin_copy(transfers)
            torch.accelerator.synchronize()
            return sorted(copy.finish().changed)

        print(changed_by(lambda: None), changed_by(lambda: alias[500].add_(1)))
    """
    env = strict_device.environment()

    node = cluster.run(cluster.write("copy_.py", script), program=[sys.executable], env=env)

    assert node.stdout == "[] ['a', 'b']\n"


@pytest.mark.long
def test_a_nan_is_found_on_the_device(cluster):
    node = run(cluster, "nan", code=1)

    assert "NaN or inf after 5 steps" in node.stderr
    assert "The last good one is of step 4" in node.stderr


@pytest.mark.long
def test_memory_that_cannot_be_pinned_still_serves(cluster):
    node = run(cluster, "plain", fault="registration")

    assert_restored_and_unchanged(node)
    assert "snapshots cannot pin their memory" in node.stderr
