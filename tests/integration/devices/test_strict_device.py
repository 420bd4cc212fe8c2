"""The strict device itself: each of its checks fires, and what CUDA allows runs."""

import pytest

from tests.integration.devices.strict_cases import CASES


@pytest.mark.parametrize("case", CASES)
def test_the_device(ranks_for, case):
    job = ranks_for("dp=1")
    job.run("from tests.integration.devices.strict_cases import CASES")
    assert job.ask(f"CASES[{case!r}]()") == [None]
