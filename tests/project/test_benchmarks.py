"""The benchmarks still run. How fast is for them to say."""

import importlib.util
import re
import shutil
import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import PAGE, RESULTS, SECTIONS, with_summary, write_results
from benchmarks.support.paths import ROOT


def run_benchmark(cluster, name, flags, timeout=280):
    """Runs it, and returns the rows of its tables as lists of cells."""
    program = [sys.executable, "-m", f"benchmarks.{name}"]
    run = cluster.launch(*flags.split(), program=program, env={"PYTHONPATH": str(ROOT)})
    # Some start many jobs in a row, which beside other tests takes longer than one job may.
    assert run.process.wait(timeout) == run.wait() == 0
    assert str(ROOT) not in run.stdout
    return [line[2:-2].split(" | ") for line in run.stdout.splitlines() if line.startswith("| ")]


@pytest.mark.parametrize("modes", ["sqlite etcd elected", "c10d"], ids=["ours", "torch's"])
@pytest.mark.long
def test_the_rendezvous_benchmark_finishes_in_every_mode(cluster, modes):
    rows = run_benchmark(
        cluster, "rendezvous", f"--sizes=4 --repeats=1 --hold=0.05 --modes {modes}"
    )

    assert [row[1] for row in rows if row[-1] == "1 of 1"] == modes.split()


@pytest.mark.long
def test_the_checkpoint_benchmark_measures_every_case(cluster):
    rows = run_benchmark(cluster, "checkpoint", "--megabytes=20 --tensors=20 --repeats=1")

    cases = {"Save 20 small tensors", "Load 20 MB on 3 ranks", "The slowest reshard", "64 to 48"}
    assert cases <= {row[0] for row in rows}


@pytest.mark.long
def test_the_collectives_benchmark_compares_ours_with_gloo(cluster):
    flags = "--ranks=2 --sizes=4 --contenders elastic gloo --cases all_reduce death"

    rows = run_benchmark(cluster, "collectives", flags)

    cases = {"all_reduce of 4 B, 2 ranks", "From SIGKILL to the last error"}
    assert cases <= {row[0] for row in rows}


@pytest.mark.long
def test_every_kind_in_the_sharding_benchmark_reaches_one_loss(cluster):
    rows = run_benchmark(
        cluster, "training.sharding", "--tokens=128 --layers=1 --steps=1 --repeats=1"
    )

    losses = [float(row[-1]) for row in rows if row[0] == "128"]
    assert losses == pytest.approx([losses[0]] * 7, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("peer", ["torchrun-tuned", "torchft"])
def test_a_peer_in_the_goodput_benchmark_rides_out_a_kill_with_our_losses(cluster, peer):
    if peer == "torchft" and not importlib.util.find_spec("torchft"):
        pytest.skip("torchft is in the bench extra")
    flags = f"--cases kills --under elastic-run {peer} --kills=1 --kill-every=1 --undisturbed=2"

    rows = run_benchmark(cluster, "goodput", f"{flags} --layers=1 --length=8")

    goodput, recovery, *_ = (row for row in rows if row[0] == peer)
    assert float(goodput[-1]) < 1e-3
    assert recovery[-1] == "1"


@pytest.mark.long
def test_paddle_recovers_from_a_crash_under_both_launchers(cluster):
    if not Path(sys.prefix, "paddle-launch").exists():
        pytest.skip("needs `make paddle-launch`")
    names = ["elastic-run-paddle", "paddle-launch-tuned"]
    flags = f"--cases crash --repeats=1 --launchers {' '.join(names)}"

    rows = run_benchmark(cluster, "recovery", flags)

    times = [row for row in rows if row[0] == "Worker crash" and len(row) == 6]
    assert [(row[1], row[-1]) for row in times] == [(name, "1") for name in names]


@pytest.mark.long
@pytest.mark.root("network namespaces")
def test_the_failover_benchmark_recovers_from_both_losses(cluster):
    rows = run_benchmark(cluster, "recovery.failover", "--repeats=1 --cases killed")

    assert [row[0] for row in rows if len(row) == 4][2:] == [
        "Another node, killed",
        "The host, killed",
    ]


@pytest.mark.long
def test_a_compiled_model_recovers_in_the_benchmark(cluster):
    flags = "--cases compiled --repeats=1 --launchers elastic-run"

    rows = run_benchmark(cluster, "recovery", flags, timeout=900)

    assert ["Worker crash", "elastic-run", "1"] in [[*row[:2], row[-1]] for row in rows]


@pytest.mark.long
def test_the_goodput_benchmark_measures_every_cost(cluster):
    flags = "--snapshots=2 --turns=1 --turn-seconds=1 --generations=3 --layers=1 --length=8"

    rows = run_benchmark(cluster, "goodput", f"--cases pause no-faults generations {flags}")

    assert {"A memory copy", "A snapshot", "no launcher"} <= {row[0] for row in rows}
    assert [row[1] for row in rows if row[0] == "agent"] == ["1", "3"]


def test_the_pages_summary_is_that_of_the_results():
    page = PAGE.read_text()

    assert with_summary(page, RESULTS) == page
    assert [name for name in SECTIONS if not (RESULTS / f"{name}.md").exists()] == []


def test_new_results_replace_their_rows_of_the_summary_and_the_rest_of_the_page_stays(tmp_path):
    results = shutil.copytree(RESULTS, tmp_path / "results")
    page = PAGE.read_text()
    output = "- A machine\n\n### Steps\n\n| A |\n| --- |\n| raw |\n"
    output += "\n### Targets\n\n| Case |\n| --- |\n| new |\n"

    write_results(results, "goodput", {"goodput": output})

    assert output in (results / "goodput.md").read_text()
    expected = re.sub(r"(?m)(^\| \[Goodput.*\n)+", "| [Goodput](#goodput) | new |\n", page)
    assert with_summary(page, results) == expected != page
