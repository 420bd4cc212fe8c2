import contextlib
import gc
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from benchmarks.support.network import Network
from tests.stacks.table import PARTS
from tests.support.bucket import Bucket, why_no_fuse
from tests.support.cluster import Cluster
from tests.support.etcd import EtcdCluster
from tests.support.puppet_job import KeptJobs

LONG_SHARES = 200


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run all the tests marked long")
    parser.addoption(
        "--long-share",
        metavar="COMMIT",
        type=share_of_commit,
        help=f"also run one of {LONG_SHARES} shares of them, chosen by this hexadecimal number",
    )


def share_of_commit(commit):
    return int(commit, 16) % LONG_SHARES


def pytest_report_header(config):
    if (share := config.getoption("--long-share")) is not None:
        return f"a share of the long tests: --long-share={share:x}"
    return None


def use_throwaway_config_folder(config):
    """So that the default token is not made in the real home. Installers keep their settings."""
    real = Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"))
    folder = tempfile.mkdtemp(prefix="elastic-config-")
    config.add_cleanup(lambda: shutil.rmtree(folder))
    for installer in ("pip", "uv"):
        Path(folder, installer).symlink_to(real / installer)
    os.environ["XDG_CONFIG_HOME"] = folder


def pytest_configure(config):
    use_throwaway_config_folder(config)
    config.addinivalue_line("markers", "long: runs with --long, or in its turn with --long-share")
    config.addinivalue_line("markers", "long_except(*ids): the other cases are long")
    config.addinivalue_line("markers", "root(why): needs root, and never skips in CI")
    for marker, part in PARTS.items():
        config.addinivalue_line("markers", f"{marker}: runs on every stack that has {part.needs}")


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(name):
    made = yield
    if isinstance(made, list) and made and (mark := made[0].get_closest_marker("long_except")):
        cases = {item.callspec.id: item for item in made}
        # Or renaming a case would take it out of CI unseen.
        assert cases.keys() >= set(mark.args), f"the cases of {name} are {list(cases)}"
        for case in cases.keys() - set(mark.args):
            cases[case].add_marker("long")
    return made


def pytest_collection_modifyitems(config, items):
    if config.getoption("--long"):
        return
    # Dealt in turn, so that a file of slow tests is spread over the shares.
    long_tests = sorted(item.nodeid for item in items if item.get_closest_marker("long"))
    share = config.getoption("--long-share")
    left_out = set(long_tests) - set(() if share is None else long_tests[share::LONG_SHARES])
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in left_out])
    items[:] = [item for item in items if item.nodeid not in left_out]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Walking torch's and Paddle's objects would pause a test for longer than its timeouts."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    if (mark := item.get_closest_marker("root")) and os.geteuid() != 0 and not os.getenv("CI"):
        pytest.skip(f"needs root for {mark.args[0]}")


@pytest.fixture
def mounted_bucket(tmp_path_factory):
    if os.geteuid() == 0 and (reason := why_no_fuse()):
        pytest.skip(f"this machine mounts no FUSE filesystem: {reason}")
    bucket = Bucket(tmp_path_factory.mktemp("bucket"))
    yield bucket
    bucket.close()


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path)
    yield cluster
    cluster.close()


@pytest.fixture(scope="module")
def _jobs_of_module(tmp_path_factory):
    with KeptJobs(lambda: tmp_path_factory.mktemp("jobs")) as jobs:
        yield jobs


@pytest.fixture
def kept_jobs(request, _jobs_of_module):
    failures = request.session.testsfailed
    yield _jobs_of_module
    # Their ranks may be out of step, and ending them prints their logs.
    if request.session.testsfailed > failures:
        _jobs_of_module.end()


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
