"""Whatever befalls a job, it ends as an undisturbed one does."""

import os

import numpy as np
import pytest

from elastic.checkpoint import load
from elastic.checkpoint.state import discovery
from tests.chaos.storm import Shape, Storm, undisturbed

pytestmark = [pytest.mark.root("network namespaces"), pytest.mark.timeout(1800)]

SHAPES = {
    "sharding": Shape("sharding=auto", workers=1, fewest=2, most=4),
    "fixed": Shape("sharding=3", workers=1, fewest=3, most=3),
    "tp": Shape("sharding=auto,tp=2", workers=2, fewest=1, most=3),
    "pp": Shape("sharding=auto,pp=2", workers=1, fewest=2, most=4),
    "ep": Shape("sharding=auto,ep=2", workers=2, fewest=1, most=2, arguments=("fsdp",)),
}
FIRST_SEED = int(os.environ.get("CHAOS_SEED", 0))
IN_CI = [("pp", "etcd", 1, 4)]
SHORT = [("fixed", "embedded", 2, 4)]
LONG = [
    (name, mode, FIRST_SEED + 10 + 2 * number + (mode == "etcd"), 21)
    for number, name in enumerate(SHAPES)
    for mode in ("embedded", "etcd")
]


@pytest.mark.parametrize(
    "name, mode, seed, faults",
    IN_CI + [pytest.param(*case, marks=pytest.mark.long) for case in [*SHORT, *LONG]],
)
def test_a_storm_of_faults_changes_nothing(network, cluster, start_etcd, name, mode, seed, faults):
    etcd = start_etcd(machines=[network.machine()]) if mode == "etcd" else None
    storm = Storm(cluster, network, etcd, SHAPES[name], seed, faults)

    storm.run()

    found = storm.record
    expected = undisturbed(cluster, SHAPES[name], min(found.worlds), storm.last, "expected")
    assert len(storm.story) == faults
    tolerance = 1e-9 if len(found.worlds) > 1 else 0
    for step in range(storm.last):
        (loss,) = expected.losses[step]
        (whole,) = expected.micro_batches(step)
        assert all(abs(other - loss) <= tolerance for other in found.losses[step]), step
        assert whole in found.micro_batches(step), step
        assert all(run <= whole for run in found.micro_batches(step)), step
    ended, wanted = (
        dict(discovery.leaves(load(cluster.folder / name))) for name in ("result", "expected")
    )
    assert ended.keys() == wanted.keys()
    for key, values in wanted.items():
        if isinstance(values, np.ndarray):
            np.testing.assert_allclose(ended[key], values, rtol=0, atol=tolerance, err_msg=str(key))
