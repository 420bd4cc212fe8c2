"""What the ranks of test_saving.py run."""

import copy
import gc
import io
import os
import pickle
import weakref
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file, save_model
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

import elastic
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.export import barrier
from tests.integration.torch_jobs import models
from tests.integration.torch_jobs.training import Recipe, job_on

PLAN = models.OWN_PLAN | {"norm": "last"}


class Counter(nn.Module):
    """Has extra state that no checkpoint could hold."""

    def __init__(self, start):
        super().__init__()
        self.seen = range(start)

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, seen):
        self.seen = seen


def build(family="own", seed=0):
    """The own model gets buffers, extra state, and a tie that no pipeline stage sees."""
    model = Recipe(family).model(seed)
    if family == "own":
        model.norm = nn.BatchNorm1d(4)
        model.blocks[2].norm.weight = model.blocks[0].norm.weight
        for number, block in enumerate(model.blocks):
            block.register_buffer("scale", torch.rand(()).bfloat16())
            block.counter = Counter(seed + number)
    return model


def cut(mesh, family="own", seed=0, **options):
    job = job_on(mesh)
    plan = PLAN if family == "own" else None
    return job, elastic.parallelize(build(family, seed), job.mesh, plan=plan, **options)


def assert_same(found, expected):
    assert list(found) == list(expected)
    for key, value in expected.items():
        if isinstance(value, torch.Tensor):
            assert type(found[key]) is torch.Tensor
            torch.testing.assert_close(found[key], value, rtol=0, atol=0)
        else:
            assert found[key] == value


def ties_in(state_dict):
    firsts = {}
    tensors = {key: value for key, value in state_dict.items() if torch.is_tensor(value)}
    return [firsts.setdefault(value.data_ptr(), key) for key, value in tensors.items()]


def gathers_and_loads_the_whole(mesh, family, **options):
    job, model = cut(mesh, family, **options)
    expected = build(family).state_dict()
    whole = job.full_state_dict(model)
    assert_same(whole, expected)
    assert ties_in(whole) == ties_in(expected)
    assert dict(whole._metadata) == dict(expected._metadata)
    build(family, seed=1).load_state_dict(whole)

    other = build(family, seed=2).state_dict()
    model.load_state_dict(other)
    assert_same(whole, expected)
    assert_same(job.full_state_dict(model), other)


def gathers_through_wrappers(mesh, wrapper):
    job = job_on(mesh)
    model = build()
    if wrapper == "fsdp":
        model = fully_shard(model, mesh=job.mesh.device_mesh["sharding"])
    elif wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        model = elastic.parallelize(model, job.mesh, plan=PLAN)
        for number, block in enumerate(model.blocks):
            model.blocks[number] = checkpoint_wrapper(block)
        model = torch.compile(model)
    assert_same(job.full_state_dict(model), build().state_dict())


def saves_pretrained(mesh, has_adapter, **options):
    import peft

    def make():
        config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(build("llama"), config) if has_adapter else build("llama")

    job = job_on(mesh)
    model = elastic.parallelize(make(), job.mesh, **options)
    weights = job.full_state_dict(model)
    if job.rank == 0:
        model.save_pretrained("ours", state_dict=weights)
        make().save_pretrained("theirs")
    return refusal(lambda: model.save_pretrained("part"))


def refusal(call):
    try:
        call()
    except (elastic.TrainingError, elastic.checkpoint.CheckpointError) as error:
        return str(error)
    return None


def tensors_of(model):
    return {key: value for key, value in model.state_dict().items() if torch.is_tensor(value)}


def transposed(model):
    return [local_of(value).transpose(0, -1).contiguous() for value in tensors_of(model).values()]


def under_new_keys(tensors):
    return {f"w{number}": tensor for number, tensor in enumerate(tensors)}


def fused(tensors):
    flat = [tensor.flatten() for tensor in tensors if tensor.ndim]
    return [torch.cat(flat[:3]), *flat[3:]]


WAYS_TO_SAVE = {
    "plain": lambda model, path: torch.save(model.state_dict(), path),
    "nested": lambda model, path: torch.save({"step": 1, "all": [model.state_dict()]}, f=path),
    "copied": lambda model, path: torch.save(
        {key.replace("blocks", "layers"): value.half() for key, value in tensors_of(model).items()},
        path,
    ),
    "prefixed": lambda model, path: torch.save(
        {f"model.{key}": local_of(value).clone() for key, value in tensors_of(model).items()}, path
    ),
    "numbered": lambda model, path: save_file(
        {str(n): local_of(value).half() for n, value in enumerate(tensors_of(model).values())}, path
    ),
    "transposed": lambda model, path: save_file(under_new_keys(transposed(model)), path),
    "fused": lambda model, path: torch.save(under_new_keys(fused(transposed(model))), path),
    "less one": lambda model, path: torch.save(under_new_keys(transposed(model)[1:]), path),
    "tree": lambda model, path: torch.save([{"kernel": one} for one in transposed(model)], path),
    "selection": lambda model, path: torch.save(
        {name: local_of(p) for name, p in model.named_parameters() if p.ndim == 2}, path
    ),
    "list": lambda model, path: torch.save([local_of(p).cpu() for p in model.parameters()], path),
    "buffer": lambda model, path: torch.save(model.state_dict(), io.BytesIO()),
    "module": lambda model, path: torch.save(model, path),
    "submodule": lambda model, path: torch.save(model.head.state_dict(), path),
    "deep copy": lambda model, path: torch.save(copy.deepcopy(model).state_dict(), path),
    "safetensors": lambda model, path: save_file(tensors_of(model), path),
    "safetensors of module": lambda model, path: save_model(model, path),
    "pickle": lambda model, path: pickle.dumps(model.state_dict()),
    "pickle of module": lambda model, path: pickle.dumps(model.blocks),
}


def saves_on_rank_0(mesh, ways, **options):
    """The other ranks are in a collective meanwhile."""
    job, model = cut(mesh, **options)
    with impatient():
        savers = [WAYS_TO_SAVE[way] for way in ways] if job.rank == 0 else []
        found = [refusal(lambda save=save: save(model, "model.pt")) for save in savers]
    job.mesh.group().barrier()
    return found


def saves_a_student_like_the_teachers_first_stage(mesh):
    def layers(count):
        return nn.Sequential(*(nn.Linear(5, 5) for _ in range(count)))

    job = job_on(mesh)
    teacher = elastic.parallelize(layers(4), job.mesh, plan={"*": "layer"})
    student = layers(2)
    found = None
    if job.rank == 0:
        torch.save({"student": student.state_dict(), "losses": torch.ones(3)}, "student.pt")
        with impatient():
            found = refusal(lambda: torch.save(teacher.state_dict(), "teacher.pt"))
    cut_student = elastic.parallelize(layers(2), job.mesh, plan={"*": "layer"})
    whole = job.full_state_dict(cut_student)
    if job.rank == 0:
        torch.save(under_new_keys(value.t() for value in whole.values()), "converted.pt")
        # All that this rank has of it, and yet a whole module.
        torch.save(cut_student[0].state_dict(), "layer.pt")
    job.mesh.group().barrier()
    return found


def saves_own_fsdp_on_rank_0(mesh):
    job = job_on(mesh)
    model = fully_shard(build(), mesh=job.mesh.device_mesh["dp"])
    # As a script does that has a loop of its own.
    job.steps(0, {"model": model})
    with impatient():
        found = refusal(lambda: WAYS_TO_SAVE["plain"](model, "model.pt")) if job.rank == 0 else None
    job.mesh.group().barrier()
    return found


def impatient():

    return mock.patch.object(barrier, "longest_timeout", lambda _: 0.05)


def calls_full_state_dict_on_rank_0(mesh):
    job, model = cut(mesh)
    with impatient():
        found = refusal(lambda: job.full_state_dict(model)) if job.rank == 0 else None
    job.mesh.group().barrier()
    assert_same(job.full_state_dict(model), build().state_dict())
    return found


def keeps_what_is_right_working(mesh, **options):
    job, model = cut(mesh, "llama", **options)
    expected = build("llama").state_dict()

    def comes_back_by(load):
        model.load_state_dict(build("llama", seed=1).state_dict())
        load()
        assert_same(job.full_state_dict(model), expected)

    kept = copy.deepcopy(model.state_dict())
    comes_back_by(lambda: model.load_state_dict(kept))

    dcp.save({"model": model.state_dict()}, checkpoint_id="dcp")
    comes_back_by(lambda: dcp.load({"model": model.state_dict()}, checkpoint_id="dcp"))

    elastic.checkpoint.save({"model": model.state_dict()}, "ours")
    comes_back_by(lambda: elastic.checkpoint.load("ours", into={"model": model}))

    torch.save(model.state_dict(), f"rank-{job.rank}.pt")
    comes_back_by(lambda: model.load_state_dict(torch.load(f"rank-{job.rank}.pt")))

    buffer = io.BytesIO()
    buffer.name = f"rank-{job.rank}.pt"
    torch.save(model.state_dict(), buffer)
    comes_back_by(lambda: model.load_state_dict(torch.load(io.BytesIO(buffer.getvalue()))))

    if job.mesh.pp > 1:
        parts = [None] * job.world_size
        dist.all_gather_object(parts, model.state_dict())
        by_hand = {
            key: value for part in [model.state_dict(), *parts] for key, value in part.items()
        }
    else:
        by_hand = {
            key: value.full_tensor() if hasattr(value, "full_tensor") else value
            for key, value in model.state_dict().items()
        }
    if job.rank == 0:
        torch.save(by_hand, "by-hand.pt")
        build("llama").load_state_dict(torch.load("by-hand.pt"))
        build("llama").load_state_dict(pickle.loads(pickle.dumps(by_hand)))
        torch.save({f"model.{key}": value.half() for key, value in by_hand.items()}, "renamed.pt")
        turned = [value.transpose(0, -1) for value in by_hand.values()]
        torch.save(under_new_keys(fused(turned)), "converted.pt")
        torch.save([{"kernel": value} for value in turned], "tree.pt")
        torch.save([value.clone() for value in by_hand.values()], "listed.pt")
        if job.mesh.pp > 1:
            torch.save(model.model.layers[0].state_dict(), "layer.pt")
    return refusal(lambda: torch.save(model.state_dict(), "one-file.pt"))


def saves_on_one_replica(mesh):
    job, model = cut(mesh)
    if job.mesh.data_rank == 0:
        torch.save(model.state_dict(), f"stage-{job.mesh.coordinates['pp']}.pt")
    job.mesh.group().barrier()


def trained(mesh, kind, sharded):
    job, model = cut(mesh, "llama")
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    else:
        optimizer = getattr(torch.optim, kind)(model.parameters(), foreach=False)
    if sharded:
        optimizer = elastic.ShardedOptimizer(model, optimizer)
    data = {"dataset": models.Sentences(), "collate": models.pad}
    for step in job.steps(1, global_batch=4, micro_batch=2, **data):
        step.forward_backward(model)
        optimizer.step()
    return job, model, optimizer


def is_freed_once_deleted(mesh, sharded):
    _, model, optimizer = trained(mesh, "AdamW", sharded)
    reference = weakref.ref(model)
    del model, optimizer
    gc.collect()
    return reference() is None


def saves_optimizer(mesh, kind, sharded):
    """Returns the refusals of three ways to save only rank 0's part."""
    job, model, optimizer = trained(mesh, kind, sharded)
    state = {"model": model, "optimizer": optimizer}
    found = {}
    if job.rank == 0:
        found["alone"] = refusal(lambda: elastic.checkpoint.save(state, "alone", alone=True))
    if job.rank == 0 and kind != "zero":
        with impatient():
            found["file"] = refusal(lambda: torch.save(optimizer.state_dict(), "optimizer.pt"))
    job.mesh.group().barrier()
    given = state if job.rank == 0 else {"model": model}
    found["lacking"] = refusal(lambda: elastic.checkpoint.save(given, "lacking"))
    if kind != "zero":
        torch.save(optimizer.state_dict(), f"optimizer-{job.rank}.pt")
        optimizer.load_state_dict(torch.load(f"optimizer-{job.rank}.pt"))
    assert not any(map(os.path.exists, ("alone", "lacking", "optimizer.pt")))
    return found


def grouped(model, keeps_frozen, reverse=False):
    """A tied matrix in one group, and a frozen vector in the other."""
    parameters = [weight for weight in model.parameters() if keeps_frozen or weight.requires_grad]
    parameters = parameters[::-1] if reverse else parameters
    matrices = [weight for weight in parameters if weight.ndim == 2]
    vectors = [weight for weight in parameters if weight.ndim != 2]
    return torch.optim.AdamW([{"params": matrices}, {"params": vectors, "lr": 0.5}])


def partly_frozen(family):
    model = build(family)
    model.model.layers[0].input_layernorm.weight.requires_grad_(False)
    return model


def resumes_numbered(mesh, family, sharded, reverse=False):
    job = job_on(mesh)
    model = elastic.parallelize(partly_frozen(family), job.mesh)
    optimizer = grouped(model, keeps_frozen=True, reverse=reverse)
    if sharded:
        optimizer = elastic.ShardedOptimizer(model, optimizer)
    state = {"model": model, "optimizer": optimizer}
    found = refusal(lambda: elastic.checkpoint.load("converted", into=state))
    elastic.checkpoint.save(state, "resumed")
    return found
