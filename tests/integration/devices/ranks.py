"""Real ranks on the strict device, which run what a test sends."""

from tests.integration.torch_jobs import ranks
from tests.support import strict_device
from tests.support.puppet_job import PuppetJob


def start(cluster, size, backend):
    """As the ranks of `torch_jobs`, with the same names at hand, and `strict_device`."""
    environment = strict_device.environment() | {"TEST_BACKEND": backend}
    job = PuppetJob(
        cluster, ranks.SCRIPT, ranks.PRELUDE, f"--nproc-per-node={size}", env=environment
    )
    job.run("from tests.support import strict_device")
    return job
