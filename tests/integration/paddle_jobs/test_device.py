"""Paddle on the strict plug-in: right results, and copies and steps that the host runs ahead of."""

import json
import re
import signal
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from elastic.checkpoint import load
from tests.integration.paddle_jobs import device_job, device_steps, forked_ranks, plugin


def run(cluster, *arguments, **options):
    env = plugin.build(cluster.folder) | {"PYTHONPATH": str(Path(__file__).parents[3])}
    return cluster.run(*arguments, env=env, **options)


def reports(node):
    """Returns rank 0's entries by `before` or `during` and the step. A repeated step's are last."""
    lines = re.findall(r'^(?:\[rank0\]: )?(\["(?:before|during)".*)', node.stdout, re.MULTILINE)
    return {
        (when, index): [plugin.Entry(*entry) for entry in entries]
        for when, index, entries in map(json.loads, lines)
    }


def of_kind(entries, kind):
    return [entry for entry in entries if entry.kind == kind]


def assert_as_one_process(cluster):
    found = load(cluster.folder / "end")["model"]
    expected = device_job.train_plainly()
    assert found.keys() == expected.keys()
    assert found.pop("halves").tolist() == [2.5] * 3
    for name, values in found.items():
        np.testing.assert_allclose(values, expected[name], rtol=0, atol=1e-5, err_msg=name)


@pytest.mark.long_except("alone")
@pytest.mark.parametrize(
    ("workers", "mesh"), [(1, "dp=1"), (2, "sharding=2")], ids=["alone", "sharded"]
)
def test_snapshots_batches_and_a_restore_need_no_blocking_copy(cluster, workers, mesh):
    flags = (f"--nproc-per-node={workers}", f"--mesh={mesh}", "--max-restarts=1")

    node = run(cluster, *flags, "--snapshot-every=1", device_job.__file__)

    assert_as_one_process(cluster)
    (resumed_at,) = map(int, re.findall(r"resuming at step (\d+), from memory", node.stderr))
    seen = reports(node)
    # A weight and its two moments, for each of four parameters, unless another rank has them.
    restore = [entry for entry in seen["before", resumed_at] if "tensors.py" in entry.where]
    assert len(of_kind(restore, "to_device")) >= 8, restore
    assert not of_kind(restore, "blocking_to_device") and not of_kind(restore, "wait"), restore
    snapshot = seen["before", 2]
    assert len(of_kind(snapshot, "to_host")) >= 8, snapshot
    assert not of_kind(snapshot, "blocking_to_host"), snapshot
    # Replicas are compared, with one wait.
    assert len(of_kind(snapshot, "wait")) <= workers - 1, snapshot
    batches = [
        entry.kind for entry in seen["during", 2] if entry.size == device_job.POINTS[:2].nbytes
    ]
    assert batches.count("to_device") >= 4 // workers and "blocking_to_device" not in batches


LOOPS = {
    "plain": {},
    "sharded": {"sharded": True, "clips": True},
    "scaled": {"sharded": True, "scaled": True},
    "own passes": {"own_passes": True},
    "own passes, sharded": {"own_passes": True, "sharded": True},
    "plain, clipped": {"clips": True},
}


@pytest.mark.long
@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("mesh", ["dp=4", "sharding=2,tp=2"])
def test_a_step_waits_once(kept_jobs, mesh, loop):
    ranks = kept_jobs.get(forked_ranks.start, f"from {device_steps.__name__} import train")
    expected = device_steps.train(None, clips=LOOPS[loop].get("clips"))
    # The host must know the norms of the gradients that tp leaves whole.
    most = 2 if loop == "plain, clipped" and "tp" in mesh else 1

    for result in ranks.ask(f"train({mesh!r}, **{LOOPS[loop]})"):
        assert len(result["waits"]) <= most, "\n".join(result["waits"])
        np.testing.assert_allclose(result["weights"], expected["weights"], rtol=0, atol=1e-5)


PROBES = {
    "the host cannot read its memory": (
        "ctypes.string_at(ones.data_ptr(), 4)",
        -signal.SIGSEGV,
    ),
    "a copy happens only when it is waited for": (
        """
        out = np.zeros(4, "float32")
        with plugin.recording() as entries:
            paddle.from_dlpack(out).copy_(ones, False)
            assert not out.any()
            paddle.device.synchronize()
            assert out.all()
            (ones + ones).sum()
        assert [entry.kind for entry in entries] == ["to_host", "wait"], entries
        """,
        0,
    ),
    "a digest sees any one element, and a flag any NaN": (
        """
        from elastic.frameworks.paddle import _compat, transfers
        from elastic.frameworks.paddle.state.tensors import local_tensor

        def access(array, start):
            whole = transfers.from_numpy(np.pad(array, (start, 0)), "host_dev:0")
            return local_tensor(_compat.window(whole, start, array.shape)).memory

        values = np.ones(2 * 8192 + 5, "float16")
        digests = {access(values, start).digest() for start in (0, 1)}
        assert len(digests) == 1
        for index in (0, 9000, -1):
            changed = values.copy()
            changed[index] = np.nan
            both = [access(values, 0), access(changed, 1)]
            assert both[0].device.see_finite(both) == [True, False]
            digests.add(both[1].digest())
        assert len(digests) == 4
        """,
        0,
    ),
}


@pytest.mark.long
@pytest.mark.parametrize("name", PROBES)
def test_on_the_plug_in(cluster, name):
    code, exit_code = PROBES[name]
    prelude = (
        "import ctypes, numpy as np, paddle\n"
        "from tests.integration.paddle_jobs import plugin\n"
        "paddle.disable_signal_handler()\n"
        "ones = paddle.ones([4])\n"
    )
    script = cluster.write("probe.py", prelude + textwrap.dedent(code))

    run(cluster, script, program=[sys.executable], code=exit_code)
