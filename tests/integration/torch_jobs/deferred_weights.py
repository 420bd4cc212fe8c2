"""What a script may do with a meta model between `parallelize` and a load that replaces it."""

import copy
import gc
import io
import random
import weakref
from unittest import mock

import torch
from torch import nn

import elastic
from elastic.checkpoint.state import deferred
from elastic.concurrency.backoff import wait_until
from elastic.frameworks.torch.parallel import init
from elastic.frameworks.torch.state.tensors import local_of, local_tensor
from tests.integration.torch_jobs.training import Recipe, job_on
from tests.support.cluster import DEADLINE

PLAN = {"*.up": "column", "*.down": "row"}
# The names of the layers whose weights have been drawn.
drawn = []


class Logged(nn.Linear):
    name = None

    def reset_parameters(self):
        if not self.weight.is_meta:
            drawn.append(self.name)
        super().reset_parameters()
        nn.init.constant_(self.bias, random.random())


class Block(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.up = nn.Linear(4, 8)
        self.down = nn.Linear(8, 4)
        self.out = Logged(4, 4)
        self.out.name = name

    def forward(self, states):
        return self.out(self.down(self.up(states).tanh()))


def built(job, *, defers, seed=0, **options):
    torch.manual_seed(seed)
    random.seed(seed)
    with torch.device("meta"):
        model = nn.Sequential(Block("first"), Block("second"))
    drawn.clear()
    with mock.patch.object(init, "expects_restore", lambda: defers):
        return elastic.parallelize(model, job.mesh, plan=PLAN, **options)


def values_of(parameters):
    return [local_of(parameter.detach()).cpu().flatten().tolist() for parameter in parameters]


def _evaluate(model, points):
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        return model(points).float().tolist()


def _compile(model, points):
    # One layer, so that the plan's check does not run it first.
    return torch.compile(model[0].out, backend="eager", fullgraph=True)(points).tolist()


def _initialize_a_head(model, _):
    model[1].out.weight.data.mul_(2)
    nn.init.zeros_(model[1].out.bias)


def _read_a_shard(model, _):
    with torch.no_grad():
        return model[0].up.weight.to_local().tolist()


def _pickle(model, _):
    file = io.BytesIO()
    torch.save(model[0].out.weight, file)
    file.seek(0)
    loaded = torch.load(file)
    return type(loaded) is nn.Parameter, loaded.tolist()


def _save(model, _):
    elastic.checkpoint.save({"model": model}, "early")
    return [weight.tolist() for weight in elastic.checkpoint.load("early")["model"].values()]


def _broadcast_from_one_rank(model, _):
    weight = model[0].out.weight
    with torch.no_grad():
        if elastic.init().rank == 0:
            weight.fill_(3)
        torch.distributed.group.WORLD.broadcast([weight]).wait()


def _sum_over_the_ranks(model, _):
    weight = model[0].out.weight
    with torch.no_grad():
        if elastic.init().rank == 0:
            weight.fill_(3)
        torch.distributed.group.WORLD.allreduce([weight]).wait()


def _wrap_in_ddp(model, points):
    return nn.parallel.DistributedDataParallel(model[0].out)(points).tolist()


def _use_on_one_rank(model, _):
    return values_of(model.parameters()) if elastic.init().rank == 1 else None


def _step_outside_a_loop(model, points):
    optimizer = elastic.ShardedOptimizer(model, torch.optim.AdamW(model.parameters(), 0.1))
    model(points).sum().backward()
    optimizer.step()


def _draw_from_the_generators(model, points):
    model(points)
    return torch.rand(()).item() if elastic.init().mesh.tp == 1 else None, random.random()


USES = {
    "evaluate": _evaluate,
    "compile": _compile,
    "copy": lambda model, _: values_of(copy.deepcopy(model).parameters()),
    "master weights": lambda model, _: values_of(p.double() for p in model.parameters()),
    "state dict": lambda model, _: values_of(model.state_dict().values()),
    "in a list": lambda model, _: torch.cat([model[0].out.bias, model[1].out.bias]).tolist(),
    "initialize a head": _initialize_a_head,
    "read a shard": _read_a_shard,
    "pickle": _pickle,
    "save": _save,
    "broadcast": _broadcast_from_one_rank,
    "sum": _sum_over_the_ranks,
    "DDP": _wrap_in_ddp,
    "one rank": _use_on_one_rank,
    "step": _step_outside_a_loop,
    "generators": _draw_from_the_generators,
}


def after_use(mesh, use, defers, **options):
    """Returns what the use gave, and the weights afterwards."""
    job = job_on(mesh)
    torch.compiler.reset()
    model = built(job, defers=defers, **options)
    assert (drawn == []) == defers
    result = USES[use](model, torch.arange(8.0, device=job.device).view(2, 4))
    for module in model.modules():
        if hasattr(module, "reshard"):
            module.reshard()
    return result, values_of(model.parameters())


def loaded(mesh, *, part=slice(None), sharded=False, **options):
    """Loads a part of a model. Returns what was drawn by then, and whether all is right."""
    job = job_on(mesh)

    def state_of(model):
        optimizer = torch.optim.AdamW(model.parameters())
        if sharded:
            return {"model": model, "optimizer": elastic.ShardedOptimizer(model, optimizer)}
        return {"model": model, "optimizer": optimizer}

    def part_of(model):
        return state_of(model) if part == slice(None) else {"blocks": list(model)[part]}

    trained = built(job, defers=False, seed=1, **options)
    elastic.checkpoint.save(part_of(trained), "saved")
    expected = list(built(job, defers=False, **options))
    expected[part] = list(trained)[part]

    model = built(job, defers=True, **options)
    elastic.checkpoint.load("saved", into=part_of(model))
    drawn_by_then = list(drawn)
    is_done = not deferred.has_any()
    wanted = values_of(parameter for block in expected for parameter in block.parameters())
    return drawn_by_then, is_done, values_of(model.parameters()) == wanted, drawn


def after_a_failed_read(mesh):
    job = job_on(mesh)
    expected = values_of(built(job, defers=False).parameters())
    model = built(job, defers=True)

    def fail_halfway(out):
        out[0] = 7
        raise OSError

    try:
        local_tensor(model[0].out.weight, is_buffer=False).memory.write(fail_halfway)
    except OSError:
        return values_of(model.parameters()) == expected


def drawn_once_deleted(mesh):
    """A thread of ours lets go of a deleted model's weights."""
    weight = weakref.ref(built(job_on(mesh), defers=True)[0].out.weight)
    assert wait_until(lambda: gc.collect() >= 0 and weight() is None, DEADLINE)
    return drawn


def lora_on_a_file(mesh, defers):
    """Returns how far a meta model's logits are from the file's, and the adapters' maxima."""
    import peft

    job = job_on(mesh)
    base = Recipe().model()
    if job.rank == 0:
        base.save_pretrained("base")
    torch.distributed.barrier()
    with torch.device("meta"):
        model = type(base)(base.config)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))
    with mock.patch.object(init, "expects_restore", lambda: defers):
        elastic.parallelize(model, job.mesh, weights="base")
    words = torch.arange(6)[None]
    with torch.no_grad():
        distance = (model(words.to(job.device)).logits.cpu() - base(words).logits).abs().max()
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    largest = [matrix.default.weight.abs().max().item() for matrix in (layer.lora_A, layer.lora_B)]
    return distance.item(), *largest
