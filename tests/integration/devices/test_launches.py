"""All ranks launch in one order, from one thread, on communicators that were made beforehand."""

import pytest

from tests.integration.torch_jobs.ranks import assert_agrees
from tests.integration.torch_jobs.training import Recipe
from tests.support.launch_order import assert_one_order

KIND, COMMUNICATOR, RANKS, CALL, THREAD = range(5)


@pytest.fixture
def ask(ranks_for):
    def on_ranks(function, mesh, **options):
        job = ranks_for(mesh, "sccl")
        job.run("from tests.integration.devices import launches")
        return job.ask(f"launches.{function}({mesh!r}, **{options})")

    return on_ranks


def of_kind(kind, events):
    return [event for event in events if event[KIND] == kind]


def assert_orderly(results):
    launches = [of_kind("launch", result["events"]) for result in results]
    assert_one_order([[(e[COMMUNICATOR], e[CALL]) for e in own] for own in launches])
    for result in results:
        assert {event[THREAD] for event in result["events"]} <= {"MainThread", "autograd"}
        assert not of_kind("connect", result["events"][result["before_steps"] :])
        assert not result.get("waits")


def communicators(result):
    """Their ranks, as in "01 01 02"."""
    connected = of_kind("connect", result["events"])
    return " ".join(sorted("".join(map(str, event[RANKS])) for event in connected))


FSDP = {"stage": 2, "shard_parameters": True}
# With the communicators of rank 0. Ranks that sum gradients have one for that and one for the rest.
MESHES = {
    "dp": ("dp=2", {"how": "as it is"}, "01 01"),
    "ddp": ("dp=2", {"how": "ddp"}, "01"),
    "stage-1": ("sharding=2", {"stage": 1}, "01 01"),
    "stage-2": ("sharding=2", {"stage": 2}, "01 01"),
    "fsdp": ("sharding=2", FSDP, "01"),
    "tp": ("tp=2", {}, "01 01"),
    "sp": ("sp=2", {}, "01 01"),
    "pp": ("pp=2", {}, "01 01"),
    "ep": ("ep=2", {}, "01 01"),
    "tied": ("pp=4", {"is_tied": True}, "01 0123 0123 03"),
    "hybrid": ("dp=2,sharding=2", {"stage": 2}, "01 01 0123 02"),
    "dp-tp": ("dp=2,tp=2", {}, "01 0123 0123 02 02"),
    "sp-tp": ("sp=2,tp=2", {}, "01 0123 0123 02 02"),
    "fsdp-tp": ("sharding=2,tp=2", FSDP, "01 01 0123 02"),
    "triple": ("pp=2,sharding=2,ep=2", {"stage": 2, "is_tied": True}, "01 01 0123 02 02"),
}


@pytest.mark.long_except("dp", "pp", "tp")
@pytest.mark.parametrize("name", MESHES)
def test_each_mesh(ask, name):
    mesh, options, expected = MESHES[name]

    results = ask("train", mesh, **options)

    assert_orderly(results)
    assert communicators(results[0]) == expected


UNEVEN = {
    "dp": ("dp=2", {}),
    "ep": ("ep=2", {}),
    "sp": ("sp=2", {"check_plan": False}),
    "ep-stage-2": ("sharding=2,ep=2", {"stage": 2}),
    "fsdp": ("sharding=2", FSDP),
    "batch-norm": ("dp=2", {"synchronizes": True}),
}


@pytest.mark.long_except("ep")
@pytest.mark.parametrize("name", UNEVEN)
def test_a_rank_that_lacks_a_gradient_keeps_the_order(ask, name):
    mesh, options = UNEVEN[name]

    assert_orderly(ask("train", mesh, odd_rank=1, **options))


@pytest.mark.long
@pytest.mark.parametrize("name", ["ep", "batch-norm"])
def test_on_the_host_nobody_waits_for_a_rank_that_lacks_a_gradient(ask, name):
    ask("train", EARLY[name][0], stage=2, backend="grpc", odd_rank=1, **EARLY[name][1])


@pytest.mark.long
def test_buckets_overlap_with_backward_where_that_keeps_the_order(ask):
    (result, _) = ask("train", "dp=2")

    assert "autograd" in {event[THREAD] for event in result["events"]}


EARLY = {
    "ep": ("sharding=2,ep=2", {}),
    "batch-norm": ("sharding=2", {"synchronizes": True}),
    "sp": ("sharding=2,sp=2", {}),
}


@pytest.mark.long_except("sccl-ep")
@pytest.mark.parametrize("name", EARLY)
@pytest.mark.parametrize("backend", ["sccl", "grpc"])
def test_stage_2_holds_few_whole_gradients_beside_collectives_in_backward(ask, backend, name):
    mesh, options = EARLY[name]

    results = ask("train", mesh, stage=2, backend=backend, **options)

    if backend == "sccl":
        assert_orderly(results)
    # The model has four layers.
    assert 0 < max(result["most_staged"] for result in results) < 0.5


@pytest.mark.long
def test_data_ranks_that_run_different_layers_keep_the_order(ask):
    assert_orderly(ask("train", "sharding=2,sp=2", stage=2, skips_layers=True, check_plan=False))


def test_no_group_is_split_off_a_default_group_that_has_a_device_id(ask):
    assert ask("bound_devices", "dp=2") == [["strict:0", "None"]] * 2


@pytest.mark.long
def test_one_call_aborts_every_communicator_at_once(ask, kept_jobs):
    result = ask("abort", "sharding=2,tp=2")[0]
    kept_jobs.end()

    connected, aborted = (
        {event[COMMUNICATOR] for event in of_kind(kind, result["events"])}
        for kind in ("connect", "abort")
    )
    assert len(connected) > 4 and aborted == connected
    assert len(result["errors"]) == 3
    for error in result["errors"]:
        assert "rank 0 has aborted the group: enough" in error


@pytest.mark.long
def test_an_attached_trainer(ask):
    results = ask("attached_trainer", "dp=2")

    assert_orderly(results)
    assert communicators(results[0]) == "01"


@pytest.mark.long
@pytest.mark.parametrize("mesh", ["pp=2", "sharding=2,tp=2", "pp=2,sharding=2,ep=2"])
def test_the_result_is_that_of_one_process(ranks_for, tmp_path, mesh):
    recipe = Recipe("own", steps=3)

    results = ranks_for(mesh, "sccl").ask(f"on_mesh({mesh!r}, {recipe!r}, 'end')")

    assert_agrees(results, tmp_path / "end", recipe)
