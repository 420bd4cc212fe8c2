"""The benchmarks still run. How fast is for them to say."""

import re
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def test_the_rendezvous_benchmark_finishes_in_every_mode(cluster):
    flags = ["--sizes=4", "--repeats=1", "--hold=0.05"]

    run = cluster.run(BENCHMARKS / "rendezvous.py", *flags, program=[sys.executable])

    finished = re.findall(r"^\| 4 \| (\w+) \|.*\| 1 of 1 \|$", run.stdout, re.MULTILINE)
    assert finished == ["sqlite", "etcd", "elected", "c10d"]
