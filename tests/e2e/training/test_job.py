"""`elastic.init` under each launcher, and what a script can get wrong."""

import re
import sys
from pathlib import Path

import pytest

from tests.support.cluster import PUPPET, free_port
from tests.support.puppet_job import PuppetJob

EXAMPLES = Path(__file__).parents[3] / "examples"
TORCHRUN = [Path(sys.executable).with_name("torchrun"), "--nproc-per-node=2"]


# In float32, rounding can break a router's near tie the other way, which changes all later steps.
IN_FLOAT64 = """
    import runpy, sys, torch, transformers, elastic

    def grouped_mm(rows, weights, *, offs, **_):
        ends = offs.tolist()
        parts = [rows[start:end] @ weight for start, end, weight in zip([0, *ends], ends, weights)]
        return torch.cat([*parts, rows.new_zeros(len(rows) - ends[-1], weights.shape[-1])])

    torch.nn.functional.grouped_mm = grouped_mm
    torch.set_default_dtype(torch.float64)
    sys.path.insert(0, {folder!r})
    runpy.run_path({script!r}, run_name="__main__")
"""


def losses(run):
    return [float(loss) for loss in re.findall(r"loss (\S+)", run.stdout)]


@pytest.mark.parametrize(
    "script, mesh",
    [("llama.py", "tp=2"), ("llama.py", "pp=2,sharding=2,tp=2"), ("moe.py", "sharding=4,ep=2")],
)
@pytest.mark.long
def test_an_example_has_one_loss_curve_under_python_and_on_a_mesh(cluster, script, mesh):
    ranks = 2 ** mesh.count("=2") if script == "llama.py" else 4
    path = str(EXAMPLES / script)
    if script == "moe.py":
        path = cluster.write("in_float64.py", IN_FLOAT64.format(folder=str(EXAMPLES), script=path))
    command = path, "--steps=6"
    alone = cluster.launch(*command, program=[sys.executable], env={"OMP_NUM_THREADS": "1"})
    sharded = cluster.run(f"--nproc-per-node={ranks}", f"--mesh={mesh}", *command)

    assert alone.wait() == 0 and "dp=1" in alone.stdout
    assert len(losses(alone)) == 6 and losses(alone)[-1] < losses(alone)[0] - 0.3
    assert losses(sharded) == pytest.approx(losses(alone), abs=1e-4)
    assert "Warning" not in alone.stderr + sharded.stderr


@pytest.mark.long
def test_it_works_under_torchrun(cluster):
    command = EXAMPLES / "llama.py", "--steps=4"
    rendezvous = "--master-addr=127.0.0.1", f"--master-port={free_port()}"
    environment = {"ELASTIC_MESH": "sharding=2", "TMPDIR": str(cluster.folder)}
    theirs = cluster.run(*rendezvous, *command, program=TORCHRUN, env=environment)

    assert "sharding=2" in theirs.stdout and len(losses(theirs)) == 4
    assert losses(theirs) == pytest.approx(losses(cluster.run(*command)), abs=1e-4)


SCRIPT = f"import runpy, torch, elastic; runpy.run_path({PUPPET!r})"
PRELUDE = """
    import elastic, torch
    from elastic import ShardedOptimizer
    from torch.optim import SGD

    def refusal(code):
        global model, sgd, step
        model = torch.nn.Linear(2, 2)
        sgd = SGD(model.parameters())
        step = next(job.steps(1, dataset=torch.ones(4, 2), global_batch=2, micro_batch=1))
        try:
            exec(code)
        except elastic.TrainingError as error:
            return str(error)

    job = elastic.init()
"""


def start(cluster):
    # As a cluster may set them for each node. They are nothing to a torch job.
    script = (
        f"import os; os.environ.update(PADDLE_TRAINER_ID='2', PADDLE_TRAINERS_NUM='3'); {SCRIPT}"
    )
    return PuppetJob(cluster, script, PRELUDE)


def test_a_job_says_where_it_is(kept_jobs):
    job = kept_jobs.get(start)
    where = "[job.rank, job.world_size, job.generation, job.backend, job is elastic.init()]"
    assert job.ask(where) == [[0, 1, 1, "grpc", True]]
    assert job.ask("job.run_id") != [""]


@pytest.mark.parametrize(
    "code, message",
    [
        ("elastic.init(mesh='tp=2')", "needs a multiple of 2 workers, and this job has 1 worker"),
        ("elastic.init(mesh='xp=2')", "mesh 'xp=2'"),
        ("elastic.init(backend='gloo')", "already chosen"),
        ("job.steps(-1)", "the number of steps cannot be -1"),
        ("job.steps(1, global_batch=4)", "Give job.steps dataset= too"),
        ("job.steps(1, dataset=[1], global_batch=4)", "micro_batch="),
        (
            "job.steps(1, dataset=[1], global_batch=4.0, micro_batch=1)",
            "global_batch cannot be 4.0",
        ),
        ("job.steps(1, dataset=[], global_batch=4, micro_batch=1)", "is empty"),
        ("job.steps(1, dataset=iter([1]), global_batch=1, micro_batch=1)", "list_iterator"),
        ("next(job.steps(1)).forward_backward(model)", "needs data"),
        ("step.forward_backward(model)", "needs loss_fn(output, batch)"),
        ("step.forward_backward(sgd)", "not a SGD"),
        ("step.forward_backward(model, lambda out, _: out)", "not shape [1, 2]"),
        ("step.forward_backward(model, max, lambda _: -1)", "weight(batch) gave -1"),
        ("torch.no_grad()(step.forward_backward)(model, max)", "outside torch.no_grad()"),
        ("elastic.parallelize(model, 'tp=2')", "and then job.mesh"),
        ("[elastic.parallelize(model, job.mesh) for _ in 'ab']", "on the mesh already"),
        ("elastic.parallelize(model, job.mesh, expert_capacity=1)", "a model with experts"),
        (
            "elastic.parallelize(torch.nn.PReLU(device='meta'), job.mesh, plan=[])",
            "a plan is a dict",
        ),
        (
            "elastic.parallelize(torch.nn.ParameterList([torch.ones(2).to('meta')]), job.mesh)",
            "nothing gives it values",
        ),
        ("ShardedOptimizer(model, SGD)", "an optimizer or a list of them"),
        ("ShardedOptimizer(model, sgd, stage=3)", "shard_parameters=True"),
        ("ShardedOptimizer(model, sgd, max_grad_norm=0)", "max_grad_norm cannot be 0"),
        (
            "ShardedOptimizer(model, [sgd, SGD([model.bias])])",
            "bias is given to an optimizer twice",
        ),
        ("ShardedOptimizer(torch.nn.Linear(2, 2), sgd)", "that is not the model's"),
        ("ShardedOptimizer(model, torch.optim.LBFGS(model.parameters()))", "LBFGS cannot work"),
        ("ShardedOptimizer(model, sgd).load_state_dict(sgd.state_dict())", "elastic.checkpoint"),
        ("ShardedOptimizer(model, sgd).add_param_group({})", "before you wrap it"),
        (
            "sharded = ShardedOptimizer(model.requires_grad_(False), sgd)\n"
            "model.requires_grad_(); sharded.step()",
            "weight was frozen",
        ),
    ],
)
def test_a_mistake_is_named_with_its_fix(kept_jobs, code, message):
    assert message in kept_jobs.get(start).ask(f"refusal({code!r})")[0]
