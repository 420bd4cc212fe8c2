"""Records each result as it comes, so that a part which is killed at its deadline loses none."""

import json
import os
import re

import pytest

from tests.gpu import hardware as devices

# A plain `pytest` leaves these to `python -m tests.gpu`.
IS_UNDER_RUNNER = devices.VARIABLE in os.environ
collect_ignore_glob = [] if IS_UNDER_RUNNER else ["test_*.py"]


def record(test, outcome, reason=""):
    with open(os.environ["TEST_RESULTS"], "a") as results:
        print(json.dumps([test.partition("::")[2], outcome, reason]), file=results)


def pytest_collection_finish(session):
    for item in session.items if IS_UNDER_RUNNER else ():
        record(item.nodeid, "not reached")


def pytest_runtest_logreport(report):
    if report.skipped:
        record(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))
    elif report.failed:
        print(f"\n{report.longreprtext}")
        crash = getattr(report.longrepr, "reprcrash", None)
        text = crash.message if crash else report.longreprtext
        record(report.nodeid, "failed", last_error(text) or text.strip().partition("\n")[0])
    elif report.when == "setup":
        record(report.nodeid, "cut short")
    elif report.when == "call":
        record(report.nodeid, "passed")
    # The ranks' logs are printed as their launchers are ended.
    if report.when == "teardown" and report.capstdout:
        print(f"\n{report.capstdout}")
        record(report.nodeid, "log", last_error(report.capstdout))


def last_error(text):
    errors = re.findall(r"\b\w*Error: .+", text)
    return errors[-1] if errors else ""


@pytest.fixture(scope="session")
def hardware():
    return devices.current()
