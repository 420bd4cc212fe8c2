"""The metrics, as Prometheus's own parser reads them."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from elastic.mesh import Mesh
from elastic.rendezvous.daemon.metrics import render
from elastic.rendezvous.protocol.admin import Overview
from tests.unit.rendezvous.daemon.made_up import SLOW, SPARE, STARTED, TRAINING, made_up_job


def scrape(*jobs, standby=""):
    families = text_string_to_metric_families(render(Overview(jobs, standby)).decode())
    return {
        (sample.name, sample.labels.get("elastic_job"), sample.labels.get("state")): sample.value
        for family in families
        for sample in family.samples
    }


def test_a_running_job_is_described_in_full():
    samples = scrape(made_up_job(others=[SPARE], restart_count=5, restarts_spent=2))

    assert {series: value for series, value in samples.items() if value} == {
        ("elastic_leader", None, None): 1,
        ("elastic_jobs", None, "running"): 1,
        ("elastic_job_state", "llama", "running"): 1,
        ("elastic_job_nodes", "llama", "member"): 2,
        ("elastic_job_nodes", "llama", "spare"): 1,
        ("elastic_job_generation", "llama", None): 2,
        ("elastic_job_generation_start_time_seconds", "llama", None): STARTED + 90,
        ("elastic_job_world_size", "llama", None): 4,
        ("elastic_job_min_nodes", "llama", None): 1,
        ("elastic_job_max_nodes", "llama", None): 2,
        ("elastic_job_restarts_total", "llama", None): 5,
        ("elastic_job_restarts_spent", "llama", None): 2,
        ("elastic_job_max_restarts", "llama", None): 3,
    }
    assert samples["elastic_job_state", "llama", "failed"] == 0
    assert samples["elastic_job_nodes", "llama", "set-aside"] == 0


def test_only_a_job_that_takes_steps_has_their_series():
    plain = scrape(made_up_job())
    samples = scrape(made_up_job(training=TRAINING, others=[SLOW]))

    assert {series[0]: samples[series] for series in samples.keys() - plain.keys()} == {
        "elastic_job_step": 1200,
        "elastic_job_step_time_seconds": 0.4126,
        "elastic_job_snapshot_age_seconds": 4.2,
        "elastic_job_goodput_ratio": 0.9731,
    }
    assert samples["elastic_job_slow_nodes", "llama", None] == 1


def test_a_job_has_no_start_time_before_its_first_generation():
    samples = scrape(made_up_job(state="waiting", nodes=(), generations=()))

    assert samples["elastic_job_generation", "llama", None] == 0
    assert ("elastic_job_generation_start_time_seconds", "llama", None) not in samples


def test_a_standby_is_not_the_leader():
    assert scrape(standby="b leads")["elastic_leader", None, None] == 0


def test_more_nodes_make_no_more_series():
    assert scrape(made_up_job(mesh=Mesh(dp=2048))).keys() == scrape(made_up_job()).keys()


@pytest.mark.parametrize(
    "name", ['a"} 1\nelastic_leader 7', "a\\", "a\\n", 'a\\"', "{a,b=}", "模型"]
)
def test_any_name_survives_the_parser(name):
    samples = scrape(made_up_job(name))

    assert {job for _, job, _ in samples} == {None, name}
    assert samples["elastic_leader", None, None] == 1
