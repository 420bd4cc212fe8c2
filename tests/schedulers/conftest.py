import pytest

from tests.schedulers.hosts import Hosts
from tests.schedulers.slurm import Slurm


@pytest.fixture
def hosts(network, cluster):
    return Hosts(cluster, network)


@pytest.fixture
def slurm(cluster, hosts):
    return Slurm(cluster, hosts)
