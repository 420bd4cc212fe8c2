import pytest

from tests.e2e.schedulers.hosts import Hosts
from tests.e2e.schedulers.slurm import Slurm


@pytest.fixture
def hosts(network, cluster):
    return Hosts(cluster, network)


@pytest.fixture
def slurm(cluster, hosts):
    return Slurm(cluster, hosts)
