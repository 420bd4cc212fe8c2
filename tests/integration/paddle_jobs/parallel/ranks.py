"""Real ranks for the tests of this folder, and holding their results against one process's."""

import functools

import numpy as np

from elastic.checkpoint import load
from elastic.mesh import MeshSpec
from tests.integration.paddle_jobs.parallel.training import Recipe, in_one_process
from tests.support.cluster import PUPPET
from tests.support.puppet_job import PuppetJob

SCRIPT = f"""
    import runpy
    import paddle
    import elastic

    runpy.run_path({PUPPET!r})
"""
PRELUDE = """
    import elastic, paddle
    from tests.integration.paddle_jobs.parallel import cases, models
    from tests.integration.paddle_jobs.parallel.training import *
"""


def start(cluster, size, backend, **env):
    env |= {"TEST_BACKEND": backend, "OMP_NUM_THREADS": "1"}
    return PuppetJob(cluster, SCRIPT, PRELUDE, f"--nproc-per-node={size}", env=env)


def size_of(mesh):
    return MeshSpec.parse(mesh).smallest().world_size


@functools.cache
def _oracle(described):
    return in_one_process(eval(described, {"Recipe": Recipe}))


def assert_agrees(results, saved, recipe, tolerance=1e-4):
    expected = _oracle(repr(recipe))
    assert all(result == results[0] for result in results)
    np.testing.assert_allclose(results[0]["losses"], expected["losses"], rtol=0, atol=tolerance)
    np.testing.assert_allclose(results[0]["norms"], expected["norms"], rtol=10 * tolerance)
    assert max(expected["norms"]) > 1, "nothing was clipped"
    weights = load(saved)["model"]
    assert weights.keys() == expected["weights"].keys()
    for name, wanted in expected["weights"].items():
        np.testing.assert_allclose(weights[name], wanted, rtol=0, atol=tolerance, err_msg=name)
