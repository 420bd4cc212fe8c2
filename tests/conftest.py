import contextlib
import os

import pytest

from tests.cluster import Cluster
from tests.etcd import EtcdCluster
from tests.network import Network


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run what is too slow for CI")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: runs only with --long")
    config.addinivalue_line("markers", "root(why): needs root, and never skips in CI")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--long"):
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("long")])
        items[:] = [item for item in items if not item.get_closest_marker("long")]


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("root")) and os.geteuid() != 0 and not os.getenv("CI"):
        pytest.skip(f"needs root for {mark.args[0]}")


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture
def start_etcd(cluster, tmp_path):
    """It needs `cluster`, so that etcd is gone before that looks for stray processes."""
    with contextlib.ExitStack() as running:
        yield lambda *size, **how: running.enter_context(EtcdCluster(tmp_path, *size, **how))


@pytest.fixture
def network():
    network = Network()
    yield network
    network.close()
