"""Real ranks for the tests of this folder, and holding their results against one process's."""

import functools

import numpy as np
import pytest

from elastic.checkpoint import load
from elastic.mesh import MeshSpec
from tests.integration.torch_jobs.training import Recipe, in_one_process
from tests.support.cluster import PUPPET
from tests.support.puppet_job import PuppetJob

SCRIPT = f"""
    import os, runpy
    import torch
    import torch.distributed.fsdp
    from transformers import LlamaForCausalLM, MixtralForCausalLM
    import elastic

    torch.distributed.init_process_group(os.environ["TEST_BACKEND"])
    runpy.run_path({PUPPET!r})
"""
PRELUDE = """
    import elastic, torch
    from tests.integration.torch_jobs import cases, habits, models, uses
    from tests.integration.torch_jobs.training import *
"""


def start(cluster, size, backend):
    flag = f"--nproc-per-node={size}"
    return PuppetJob(cluster, SCRIPT, PRELUDE, flag, env={"TEST_BACKEND": backend})


def size_of(mesh):
    return MeshSpec.parse(mesh).smallest().world_size


@functools.cache
def _oracle(described):
    return in_one_process(eval(described, {"Recipe": Recipe}))


def assert_agrees(results, saved, recipe, tolerance=1e-4):
    expected = _oracle(repr(recipe))
    assert all(result == results[0] for result in results)
    assert results[0]["losses"] == pytest.approx(expected["losses"], abs=tolerance)
    assert results[0]["norms"] == pytest.approx(expected["norms"], rel=10 * tolerance)
    assert max(expected["norms"]) > 1, "nothing was clipped"
    weights = load(saved)["model"]
    assert weights.keys() == expected["weights"].keys()
    for name, wanted in expected["weights"].items():
        np.testing.assert_allclose(weights[name], wanted, rtol=0, atol=tolerance, err_msg=name)
