"""Whose settings a job goes by after its host has restarted."""

import asyncio
from dataclasses import replace

import pytest

from elastic.rendezvous.client.participant import Participant
from elastic.rendezvous.daemon.sqlite import DataDir
from elastic.rendezvous.protocol.messages import JobSpec, Reconnect, Rejection, Size
from elastic.rendezvous.protocol.stored import StoredJob
from elastic.rendezvous.server.job_registry import JobRegistry
from elastic.rendezvous.server.session import JobSession, NodeStream
from tests.support.cluster import DEADLINE
from tests.unit.rendezvous.coordinator.harness import hello, running_job

SIZE = Size(1, 2)
TYPO = hello("typo", JobSpec(2, 5), Participant())


@pytest.fixture
def registry(tmp_path):
    storage = DataDir(tmp_path)
    yield JobRegistry("", storage)
    storage.close()


def restart(registry, **changes):
    """Returns the hello of a survivor."""
    job = running_job(2, 4, "ab")
    job.coordinator.resize(SIZE)
    job.settle()
    registry.restore([StoredJob("job", job.spec, replace(job.record, **changes), 0.0)])
    return hello("a", job.spec, job.nodes["a"])


def test_a_newcomer_with_a_typo_waits_for_the_survivors_and_is_then_refused(registry):
    survivor = restart(registry)

    assert isinstance(registry.admit(TYPO, NodeStream(1)), Reconnect)
    assert registry.admit(survivor, NodeStream(1)).coordinator.record.resized == SIZE
    assert isinstance(registry.admit(TYPO, NodeStream(2)), Rejection)


def test_a_late_survivor_waits_out_a_save_and_brings_its_resize_back(registry):
    survivor = restart(registry, gone_seats=(0, 1))
    typos_stream = NodeStream(1)

    async def story():
        job = registry.admit(TYPO, typos_stream)
        assert job.coordinator.spec == TYPO.spec
        registry._advance(job, 0.0)

        assert isinstance(registry.admit(survivor, NodeStream(1)), Reconnect)
        await asyncio.wait_for(job.saving, DEADLINE)
        return registry.admit(survivor, NodeStream(2))

    job = asyncio.run(story())

    assert isinstance(job, JobSession)
    assert (job.coordinator.launched_spec, job.coordinator.record.resized) == (survivor.spec, SIZE)
    assert typos_stream.ended
