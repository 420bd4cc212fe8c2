"""The benchmarks still run. How fast is for them to say."""

import importlib.util
import re
import runpy
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.parametrize(
    "modes",
    [["sqlite", "etcd", "elected"], ["c10d"]],
    ids=["ours", "torch's"],
)
@pytest.mark.long
def test_the_rendezvous_benchmark_finishes_in_every_mode(cluster, modes):
    flags = ["--sizes=4", "--repeats=1", "--hold=0.05", "--modes", *modes]

    run = cluster.run(BENCHMARKS / "rendezvous.py", *flags, program=[sys.executable])

    finished = re.findall(r"^\| 4 \| (\w+) \|.*\| 1 of 1 \|$", run.stdout, re.MULTILINE)
    assert finished == modes


def run_benchmark(cluster, name, flags):
    """The rows of its tables, as lists of cells."""
    run = cluster.launch(BENCHMARKS / name, *flags.split(), program=[sys.executable])
    # Some start many jobs in a row, which beside other tests takes longer than one job may.
    assert run.process.wait(280) == run.wait() == 0
    return [line[2:-2].split(" | ") for line in run.stdout.splitlines() if line.startswith("| ")]


@pytest.mark.long
def test_every_kind_in_the_sharding_benchmark_reaches_one_loss(cluster):
    rows = run_benchmark(cluster, "sharding.py", "--tokens=128 --layers=1 --steps=1 --repeats=1")

    losses = [float(row[-1]) for row in rows if row[0] == "128"]
    assert losses == pytest.approx([losses[0]] * 7, abs=1e-3)


@pytest.mark.long
@pytest.mark.parametrize("peer", ["torchrun-tuned", "torchft"])
def test_a_peer_in_the_goodput_benchmark_rides_out_a_kill_with_our_losses(cluster, peer):
    if peer == "torchft" and not importlib.util.find_spec("torchft"):
        pytest.skip("torchft is in the bench extra")
    flags = f"--cases kills --under elastic-run {peer} --kills=1 --kill-every=1 --undisturbed=2"

    rows = run_benchmark(cluster, "goodput.py", f"{flags} --layers=1 --length=8")

    goodput, recovery, *_ = (row for row in rows if row[0] == peer)
    assert float(goodput[-1]) < 1e-3
    assert recovery[-1] == "1"


@pytest.mark.long
def test_paddle_recovers_from_a_crash_under_both_launchers(cluster):
    if not Path(sys.prefix, "paddle-launch").exists():
        pytest.skip("needs `make paddle-launch`")
    names = ["elastic-run-paddle", "paddle-launch-tuned"]
    flags = f"--cases crash --repeats=1 --launchers {' '.join(names)}"

    rows = run_benchmark(cluster, "recovery.py", flags)

    times = [row for row in rows if row[0] == "Worker crash" and len(row) == 6]
    assert [(row[1], row[-1]) for row in times] == [(name, "1") for name in names]


@pytest.mark.long
def test_a_compiled_model_recovers_in_the_benchmark(cluster):
    flags = "--cases compiled --repeats=1 --launchers elastic-run"

    run = cluster.launch(BENCHMARKS / "recovery.py", *flags.split(), program=[sys.executable])

    assert run.process.wait(900) == run.wait() == 0
    assert re.search(r"^\| Worker crash \| elastic-run \|.* \| 1 \|$", run.stdout, re.MULTILINE)


@pytest.mark.long
def test_the_goodput_benchmark_measures_every_cost(cluster):
    flags = "--snapshots=2 --turns=1 --turn-seconds=1 --generations=3 --layers=1 --length=8"

    rows = run_benchmark(cluster, "goodput.py", f"--cases pause no-faults generations {flags}")

    assert {"A memory copy", "A snapshot", "no launcher"} <= {row[0] for row in rows}
    assert [row[1] for row in rows if row[0] == "agent"] == ["1", "3"]


def test_a_section_of_the_page_is_rewritten_and_the_rest_stays(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    everything = runpy.run_path(str(BENCHMARKS / "everything.py"))
    page = everything["PAGE"].read_text()
    output = "- A machine\n\n### Steps\n\n| A |\n| --- |\n| {0} |\n"
    output += "\n### Targets\n\n| Case |\n| --- |\n| case {0} |\n"

    def by_hand(text):
        return re.sub(r"(?s)<!-- make bench: (targets|goodput) -->.*?<!-- end -->", "", text)

    def other_targets(text):
        return re.findall(r"(?m)^\| \[(?!Goodput).*", text)

    first = everything["rewritten"](page, "goodput", {"goodput.py": output.format("old")})
    second = everything["rewritten"](first, "goodput", {"goodput.py": output.format("new")})

    assert second == first.replace("| old |", "| new |").replace("case old", "case new") != first
    assert re.findall(r"(?m)^\| \[Goodput.*", second) == ["| [Goodput](#goodput) | case new |"]
    assert by_hand(second) == by_hand(page) and other_targets(second) == other_targets(page)
    assert all(f"make bench: {name} -->" in page for name in everything["SECTIONS"])
