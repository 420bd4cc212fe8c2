"""What scripts built on `tuning.py` leave behind, and how two runs are compared."""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest

# On a busy machine, threads that wait for each other make a tiny model ten times slower.
HERE = {"PYTHONPATH": str(Path(__file__).parent), "OMP_NUM_THREADS": "1"}
_TIMES = ("runtime", "per_second", "preparation_time")


def run_plain(cluster, *command, code=0, env=None):
    return cluster.run(*command, program=[sys.executable], env=HERE | (env or {}), code=code)


def outcome(cluster, name, rank=0):
    return json.loads((cluster.folder / f"{name}-{rank}.json").read_text())


def assert_same_weights(found, expected):
    assert found["weights"].keys() == expected["weights"].keys()
    for name, values in expected["weights"].items():
        np.testing.assert_allclose(found["weights"][name], values, rtol=0, atol=1e-4, err_msg=name)


def assert_same(found, expected):
    """In the weights, and in all that was logged but times."""
    assert_same_weights(found, expected)
    for entry, oracle in zip(found["logs"], expected["logs"], strict=True):
        assert entry.keys() == oracle.keys()
        kept = {name: value for name, value in oracle.items() if not name.endswith(_TIMES)}
        assert {name: entry[name] for name in kept} == pytest.approx(kept, rel=1e-4), (entry, kept)


def samples_seen(*nodes):
    """By generation and step, on all ranks together."""
    seen = defaultdict(set)
    for node in nodes:
        for generation, step, samples in re.findall(r"n (\d+) step (\d+) saw (.*)\n", node.stdout):
            seen[int(generation), int(step)].update(json.loads(samples))
    return dict(sorted(seen.items()))
