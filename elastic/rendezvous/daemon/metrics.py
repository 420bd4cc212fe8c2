"""Exports an overview to Prometheus. No series is per node: nodes come and go by the thousand."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from elastic.rendezvous.protocol.admin import JOB_STATES, NODE_STATES, JobView, Overview

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Prometheus keeps the label `job` for the name of the scrape.
_JOB = "elastic_job"

# A value of None leaves the series out.
_GAUGES: dict[str, tuple[str, Callable[[JobView], float | None]]] = {
    "elastic_job_generation": (
        "The number of the latest generation, or 0 before the first.",
        lambda job: job.generations[-1].number if job.generations else 0,
    ),
    "elastic_job_generation_start_time_seconds": (
        "When the latest generation started, in Unix time.",
        lambda job: job.generations[-1].started if job.generations else None,
    ),
    "elastic_job_world_size": (
        "Workers in the latest generation, or 0 before the first.",
        lambda job: job.generations[-1].world_size if job.generations else 0,
    ),
    "elastic_job_min_nodes": ("The fewest nodes that the job runs on.", lambda job: job.min_nodes),
    "elastic_job_max_nodes": ("The most nodes that the job runs on.", lambda job: job.max_nodes),
    "elastic_job_restarts_spent": (
        "Restarts that count against --max-restarts.",
        lambda job: job.restarts_spent,
    ),
    "elastic_job_max_restarts": ("The job's --max-restarts.", lambda job: job.max_restarts),
    "elastic_job_step": (
        "Steps finished. It goes back when steps are repeated.",
        lambda job: job.training.step if job.training else None,
    ),
    "elastic_job_step_time_seconds": (
        "The mean time of the latest steps.",
        lambda job: (job.training.step_time or None) if job.training else None,
    ),
    "elastic_job_snapshot_age_seconds": (
        "Time since the newest committed snapshot was taken.",
        lambda job: job.training.snapshot_age if job.training else None,
    ),
    "elastic_job_goodput_ratio": (
        "Time in steps that were kept, over wall time.",
        lambda job: job.training.goodput if job.training else None,
    ),
    "elastic_job_slow_nodes": (
        "Nodes that are steadily slower than the rest.",
        lambda job: sum(node.slow for node in job.nodes),
    ),
}


def render(overview: Overview) -> bytes:
    """Returns the body of `/metrics`."""
    registry = CollectorRegistry()
    registry.register(_OverviewCollector(overview))
    return generate_latest(registry)


@dataclass(eq=False)
class _OverviewCollector(Collector):
    overview: Overview

    def collect(self) -> Iterator[Metric]:
        jobs = self.overview.jobs
        yield GaugeMetricFamily(
            "elastic_leader",
            "1 if this daemon hosts the jobs, and 0 if it is a standby.",
            value=0 if self.overview.standby else 1,
        )
        yield from _by_state(jobs)

        for name, (meaning, read) in _GAUGES.items():
            gauge = GaugeMetricFamily(name, meaning, labels=[_JOB])
            for job in jobs:
                value = read(job)
                if value is not None:
                    gauge.add_metric([job.name], value)
            yield gauge

        restarts = CounterMetricFamily(
            "elastic_job_restarts_total", "Restarts, whatever their cause.", labels=[_JOB]
        )
        for job in jobs:
            restarts.add_metric([job.name], job.restart_count)
        yield restarts


def _by_state(jobs: tuple[JobView, ...]) -> list[Metric]:
    """Counts by state. Each has its series even at 0, so that no alert need test for absence."""
    totals = GaugeMetricFamily("elastic_jobs", "Jobs in each state.", labels=["state"])
    states = GaugeMetricFamily(
        "elastic_job_state", "1 for the job's state, and 0 for the others.", labels=[_JOB, "state"]
    )
    nodes = GaugeMetricFamily(
        "elastic_job_nodes", "The job's nodes in each state.", labels=[_JOB, "state"]
    )
    for state in JOB_STATES:
        totals.add_metric([state], sum(job.state == state for job in jobs))
    for job in jobs:
        for state in JOB_STATES:
            states.add_metric([job.name, state], int(job.state == state))
        counts = Counter(node.state for node in job.nodes)
        for state in NODE_STATES:
            nodes.add_metric([job.name, state], counts[state])
    return [totals, states, nodes]
