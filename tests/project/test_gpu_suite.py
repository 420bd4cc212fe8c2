"""`make test-gpu` still works, as far as a machine with no GPU can tell."""

import sys
import zipfile

import pytest
import torch

from tests.gpu.options import PARTS, ROOT


def run_suite(cluster, *flags, python=(sys.executable,), code=0):
    """Returns what it has printed."""
    out = cluster.folder / "out"
    how = {"program": [*python, "-m", "tests.gpu"], "env": {"PYTHONPATH": str(ROOT)}}
    run = cluster.launch(f"--out={out}", *flags, **how)
    assert run.process.wait(280) == run.wait() == code
    assert list(cluster.temporary.glob("test-gpu-*")) == []
    return run.output


def verdicts(cluster):
    lines = (cluster.folder / "out/summary.md").read_text().splitlines()
    rows = [line[2:].split(" | ") for line in lines if line.startswith("| ")]
    return {row[0]: row[1].strip("*") for row in rows if row[0] in PARTS}


def test_a_rehearsal_says_that_it_is_one_and_what_it_skipped(cluster):
    chosen = "overtakes or (two_nodes and library)"

    output = run_suite(cluster, "--rehearse=cpu", "--only=recovery", "-k", chosen)

    assert "No result here is a GPU's" in output and "1 skipped, 1 passed" in output
    assert "gloo needs a device for each of 2 ranks\n  - test_two_nodes" in output


def test_what_a_python_lacks_is_named_at_once(cluster):
    output = run_suite(cluster, python=(sys.executable, "-S"), code=1)

    assert all(name in output for name in ("xxhash>=", "torch>=", "pytest-timeout", "GPU_PYTHON"))
    assert "Traceback" not in output


@pytest.mark.long
@pytest.mark.skipif(torch.accelerator.is_available(), reason="this machine has a device")
def test_it_does_not_pass_with_no_device(cluster):
    assert "finds no CUDA or XPU device" in run_suite(cluster, code=1)


@pytest.mark.long
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize(("device", "count"), [("cpu", 1), ("cpu", 2), ("strict", 1)])
def test_each_part_passes_a_rehearsal(cluster, device, count, part):
    output = run_suite(cluster, f"--rehearse={device}", f"--devices={count}", f"--only={part}")

    assert verdicts(cluster) == {part: "passed"}
    if part == "benchmark":
        assert "None of these figures is a GPU's" in output
        assert all(f"| {target} |" in output for target in ("1.03x", "1.01x", "5x"))


@pytest.mark.long
@pytest.mark.parametrize(
    ("code", "verdict"),
    [("raise ImportError('planted')", "failed"), ("import time; time.sleep(600)", "out of time")],
    ids=["fails", "hangs"],
)
def test_a_broken_part_does_not_hide_the_next(cluster, code, verdict):
    """A wheel comes before what is installed. Only the first part imports transformers."""
    with zipfile.ZipFile(cluster.folder / "transformers-0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("transformers/__init__.py", code)
    flags = ("--only", "axes", "recovery", "-k", "overtakes or (ep and grpc)")

    run_suite(cluster, "--rehearse=cpu", "--wheels=.", "--seconds=150", *flags, code=1)

    assert verdicts(cluster) == {"axes": verdict, "recovery": "passed"}
