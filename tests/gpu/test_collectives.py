"""The conformance suite, with tensors on the device."""

import pytest

from tests.integration.collectives.suite import Ranks, Suite
from tests.integration.collectives.test_conformance import start


@pytest.fixture(
    scope="module",
    params=[("grpc", 4), ("library", 1), ("library", 4)],
    ids=["grpc", "library-alone", "library"],
)
def placement(request, hardware):
    choice, size = request.param
    if choice == "library":
        size = min(size, max(hardware.count, 2))
    return hardware.backend(choice, size), size


@pytest.fixture
def ranks(placement, hardware, kept_jobs):
    backend, size = placement
    job = kept_jobs.get(start, size)
    return Ranks(job, backend, hardware.device_for(size))


class TestDevice(Suite):
    pass
