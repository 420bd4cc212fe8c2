"""Real ranks on gloo, with torch's own parallelism."""

import signal

import pytest

from elastic.checkpoint import load
from tests.support.cluster import PUPPET
from tests.support.puppet_job import PuppetJob
from tests.unit.checkpoint import parallel

SCRIPT = f"""
    import runpy
    import torch
    import torch.distributed as dist
    import torch.distributed.fsdp
    import torch.distributed.optim
    import torch.distributed.tensor.parallel
    import elastic.checkpoint

    dist.init_process_group("gloo")
    runpy.run_path({PUPPET!r})
"""
PRELUDE = """
    import elastic, torch
    from elastic.checkpoint import *
    from tests.unit.checkpoint.parallel import *

    def refusal(call, *arguments, **options):
        try:
            call(*arguments, **options)
        except CheckpointError as error:
            return str(error)
"""


def start(cluster, size):
    return PuppetJob(cluster, SCRIPT, PRELUDE, f"--nproc-per-node={size}")


@pytest.fixture
def world_of(kept_jobs, tmp_path):
    def find(size):
        (world := kept_jobs.get(start, size)).run(f"os.chdir({str(tmp_path)!r})")
        return world

    return find


def gather(world):
    """Each rank's findings together, since under ZeRO each has only some of the moments."""
    return {name: value for found in world.ask("gathered(state)") for name, value in found.items()}


def test_every_parallelism_opens_what_every_other_has_saved(world_of, tmp_path):
    four = world_of(4)
    three = world_of(3)
    kinds = [
        (four, "fsdp+tp"),
        (three, "fsdp"),
        (four, "tp"),
        (three, "ddp"),
        (four, "hsdp"),
        (four, "zero"),
    ]
    oracle = parallel.gathered(parallel.train(parallel.build("plain", 0), 3))
    saved = {}
    for world, kind in kinds:
        world.run(f"save(state := train(build({kind!r}, 0), 2), {kind!r})")
        saved[kind] = gather(world)

    # A forward pass alone leaves FSDP2's parameters whole.
    three.run("""
        state = train(build("fsdp", 0), 2)
        with torch.no_grad():
            state["model"](torch.ones(5))
        save(dict(reversed(state.items())), "after evaluation")
    """)
    saved["after evaluation"] = saved["fsdp"]

    for source, expected in saved.items():
        load(tmp_path / source, into=(alone := parallel.build("plain", 1)))
        assert parallel.gathered(alone) == expected, source
        for world, kind in kinds:
            world.run(f"load({source!r}, into=(state := build({kind!r}, 1)))")
            assert gather(world) == expected, (source, kind)
    for world, kind in kinds:
        world.run(f"load('fsdp+tp', into=(state := build({kind!r}, 1))); train(state, 1)")
        assert gather(world)["out.bias "] == pytest.approx(oracle["out.bias "], abs=1e-5), kind


def test_dtensors_of_every_placement_match_torchs_own_shards(world_of, tmp_path):
    world = world_of(4)
    world.run("""
        import itertools
        from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
        from torch.distributed.tensor.placement_types import _StridedShard

        mesh, whole = init_device_mesh("cpu", (2, 2)), torch.arange(36.0).view(3, 12)
        pairs = [*itertools.product([Replicate(), Shard(0), Shard(1)], repeat=2)]
        pairs += [(Replicate(), _StridedShard(1, split_factor=3))]
        pairs += [(_StridedShard(1, split_factor=2), Shard(1))]
        def spread(tensor):
            return [distribute_tensor(tensor.clone(), mesh, pair) for pair in pairs]
        terms = DTensor.from_local(whole / 2, mesh, [Replicate(), Partial()])

        save([*spread(whole), terms], "c")
        load("c", into := [terms.clone().zero_(), *spread(whole * 0)])
    """)

    assert world.ask("all(torch.equal(t.full_tensor(), whole) for t in into)") == [True] * 4
    assert {tensor.tobytes() for tensor in load(tmp_path / "c")} == {
        parallel.torch.arange(36.0).numpy().tobytes()
    }


def test_stages_buffers_and_ranks_with_nothing(world_of, tmp_path):
    world = world_of(3)
    world.run("""
        rank = dist.get_rank()
        def stage(seed):
            torch.manual_seed(seed)
            model = nn.ModuleDict({f"layer{rank}": nn.Linear(2, 2)} if rank else {})
            groups = [{"params": list(model.parameters())}]
            optimizer = torch.optim.Adam(groups)
            return {"model": model, "optimizer": optimizer, "norm": nn.BatchNorm1d(1)}
        first, second = stage(rank), stage(9)
        first["norm"].running_mean.fill_(10 + rank)
        for parameter in first["model"].parameters():
            parameter.grad = parameter.detach().clone()
        first["optimizer"].step()
        future = save(first, "run/1", background=True)
        dist.barrier()
        future.result()
        load(latest("run"), into=second)
        save({}, "nothing")
    """)

    assert world.ask("gathered(first) == gathered(second)") == [True] * 3
    assert world.ask("second['norm'].running_mean.item()") == [10] * 3
    assert load(tmp_path / "nothing") == {}
    (group,) = load(tmp_path / "run/1")["optimizer"]["param_groups"]
    assert group["params"] == ["layer1.weight", "layer1.bias", "layer2.weight", "layer2.bias"]


def test_a_rank_that_fails_or_never_comes_is_named_and_the_next_save_works(
    world_of, kept_jobs, tmp_path
):
    world = world_of(3)

    errors = world.ask("refusal(save, {'x': object() if dist.get_rank() == 1 else 0}, 'c')")
    assert errors[0] == errors[2] == f"rank 1 failed to save c: {errors[1]}"
    errors = world.ask("refusal(save, {}, f'c{dist.get_rank() // 2}')")
    assert "rank 0 came to save c0, and rank 2 to save c1" in errors[0]
    errors = world.ask("refusal(save, {}, 'c', timeout=2)", ranks=[0, 1])
    assert all(error.startswith("rank 2 did not come to save c within 2 s") for error in errors)

    assert (
        world.ask("refusal(save, {'long': 'x' * 9_000_000, dist.get_rank(): 1}, 'c')") == [None] * 3
    )
    assert world.ask("refusal(save, {'mine': 1}, 'alone', alone=True)", ranks=[1]) == [None]
    assert len(load(tmp_path / "c")) == 4

    world.workers[2].do("""
        elastic.checkpoint.writer.write_file = lambda *_: os.kill(os.getpid(), signal.SIGSTOP)
    """)
    # A busy disk could keep rank 1 as silent as rank 2.
    world.run("os.fsync = os.fstat")
    world.run("error = refusal(save, {dist.get_rank(): torch.ones(1)}, 'c', timeout=2)")
    assert "rank 2 began to save c, and then said nothing" in world.ask("error", ranks=[0])[0]
    assert len(load(tmp_path / "c")) == 4
    world.workers[2].process.send_signal(signal.SIGCONT)
    kept_jobs.end()
