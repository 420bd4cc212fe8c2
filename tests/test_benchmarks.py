"""The benchmarks still run. How fast is for them to say."""

import re
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


@pytest.mark.parametrize(
    "modes",
    [["sqlite", "etcd", "elected"], pytest.param(["c10d"], marks=pytest.mark.long)],
    ids=["ours", "torch's"],
)
def test_the_rendezvous_benchmark_finishes_in_every_mode(cluster, modes):
    flags = ["--sizes=4", "--repeats=1", "--hold=0.05", "--modes", *modes]

    run = cluster.run(BENCHMARKS / "rendezvous.py", *flags, program=[sys.executable])

    finished = re.findall(r"^\| 4 \| (\w+) \|.*\| 1 of 1 \|$", run.stdout, re.MULTILINE)
    assert finished == modes
