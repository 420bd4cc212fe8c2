"""A drawn script, killed or resized at a drawn moment, ends with its undisturbed files."""

import contextlib
import signal

import numpy as np
import pytest

from tests.differential.draws import FRAMEWORKS
from tests.differential.faults.draws import FAULTS, HABITS, SHAPES, draw_from
from tests.differential.faults.undisturbed import ROOT, Undisturbed
from tests.support.cluster import read_events
from tests.support.learning import FOLDER, TOGETHER

SEEDS = range(150)
TOLERANCE = 1e-9
# The import lets the launcher preload the framework.
TRAIN = """
    import {framework}
    from tests.differential.faults.script import main

    main()
"""


@pytest.fixture(scope="module", params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture(scope="module")
def undisturbed(framework):
    with contextlib.closing(Undisturbed(framework)) as server:
        yield server


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.long_except("torch-0")
def test_a_fault_changes_no_file_that_the_script_writes(undisturbed, cluster, framework, seed):
    draw = draw_from(framework, seed)
    plain = cluster.folder / "plain"
    moments = draw.moments(undisturbed.run(seed, plain))
    print(f"{draw}; at {moments}")
    (cluster.folder / "results").mkdir()
    (cluster.folder / "faults").mkdir()
    for moment in moments:
        (cluster.folder / "faults" / moment).touch()
    cluster.environment["PYTHONPATH"] = str(ROOT)

    _run_with_fault(cluster, draw)

    assert not list((cluster.folder / "faults").iterdir())
    expected = _read_results(plain)
    found = _read_results(cluster.folder)
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=TOLERANCE, err_msg=name)


def test_the_seeds_draw_everything():
    draws = [draw_from("torch", seed) for seed in SEEDS]

    assert {habit for draw in draws for habit in draw.habits} == set(HABITS)
    assert {(draw.shape, draw.fault) for draw in draws} >= {(shape, "join") for shape in SHAPES}
    assert {draw.fault for draw in draws} == set(FAULTS)


def _read_results(folder):
    return {file.name: np.load(file) for file in sorted((folder / "results").iterdir())}


def _run_with_fault(cluster, draw):
    path = cluster.write("train.py", TRAIN.format(framework=draw.framework))
    script = path, draw.framework, draw.seed
    flags = ["--max-restarts", 9, "--mesh", "sharding=auto" if draw.has("sharded") else "dp=auto"]
    if draw.snapshots_each_step:
        flags += ["--snapshot-every", 1]
    before, after = draw.workers

    if draw.fault == "kill a worker":
        cluster.run("--nproc-per-node", before, *flags, *script)
    elif draw.fault.endswith("the job"):
        flags += [*FOLDER, "--checkpoint-every", 3]
        node = cluster.launch("--nproc-per-node", before, *flags, *script)
        _strike(cluster, lambda: _end(node, draw))
        node.wait()
        cluster.run("--nproc-per-node", after, *flags, *script)
    elif draw.fault == "join":
        nodes = cluster.start(1, "1:2", *flags, script=script)
        _strike(cluster, lambda: nodes.append(_join(cluster, flags, script)))
        assert [node.wait() for node in nodes] == [0, 0]
    else:
        staying, leaving = cluster.start(2, "1:2", *flags, conf=TOGETHER, script=script)
        _strike(cluster, lambda: _end(leaving, draw))
        assert staying.wait() == 0


def _strike(cluster, deal):
    def is_waiting():
        return any("waiting for the fault" in node.stdout for node in cluster.nodes)

    def has_ended():
        return any(node.process.poll() is not None for node in cluster.nodes)

    cluster.wait_until(lambda: is_waiting() or has_ended(), "the drawn point", recheck=0.1)
    assert is_waiting()
    deal()
    for fault in (cluster.folder / "faults").iterdir():
        fault.unlink()


def _end(node, draw):
    if draw.fault.startswith("kill"):
        node.kill()
    else:
        node.signal(signal.SIGTERM)


def _join(cluster, flags, script):
    node = cluster.add_node("1:2", *flags, script=script)

    def has_joined():
        events = read_events(cluster.folder / "events-0.jsonl")
        return any(event.get("node") == node.name for event in events)

    cluster.wait_until(has_joined, "the job to hear of the newcomer", recheck=0.01)
    return node
