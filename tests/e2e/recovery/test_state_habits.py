"""What a script's objects have beyond their state dicts comes through a restart."""

import json
import random
import sys
from pathlib import Path

import numpy as np
import pytest

import elastic
from tests.support.learning import EVERY_STEP, FOLDER, learner

HABITS = str(Path(__file__).with_name("state_habits.py"))
OBJECTS = str(Path(__file__).with_name("state_objects.py"))
RESTARTS = ("--max-restarts", 1, *EVERY_STEP, *FOLDER)


def newest(cluster):
    return max((cluster.folder / "saved").glob("step-*"))


def test_a_kill_keeps_accumulated_gradients_and_an_added_group(cluster):
    cases = ("accumulates:plain", "accumulates:sharded", "adds_group:plain", "idles:plain")
    cases += ("evals:plain",)

    node = cluster.run(*RESTARTS, HABITS, "torch", 8, 6, *cases)

    assert "from memory" in node.stderr and "wrong: []" in node.stdout


@pytest.mark.long
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_pending_gradients_go_from_one_sharding_of_the_model_to_another(cluster, framework):
    cases = ("accumulates:plain", "accumulates:sharded", "accumulates:whole", "thaws:sharded")

    for mesh, total in (("tp=2", 6), ("pp=2", 10), ("sharding=2", 12)):
        flags = ("--nproc-per-node", 2, "--mesh", mesh, *FOLDER)
        node = cluster.run(*flags, HABITS, framework, total, -1, *cases)

        assert node.stdout.count("wrong: []") == 2


@pytest.mark.long
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_gradients_thawed_layers_and_added_groups_outlast_a_kill_and_a_resize(cluster, framework):
    sharded = ("--mesh", "sharding=auto", *RESTARTS, HABITS, framework)

    killed = cluster.run("--nproc-per-node", 2, *sharded, 10, 7)
    index = json.loads((newest(cluster) / "index.json").read_text())
    resized = cluster.run("--nproc-per-node", 3, *sharded, 16, -1)

    assert killed.stdout.count("wrong: []") == 2 and resized.stdout.count("wrong: []") == 3
    keys = [row["key"] for row in index["entries"]]
    copied = [key[2] for key in keys if key[:2] == ["__elastic__", "pending"] and len(key) > 2]
    # A layer that is in no optimizer is never stepped, so its gradient is pending too.
    pending = ("accumulates", "has_a_rival", "adds_group")
    assert copied and all(name.startswith(pending) for name in copied)
    assert all(", " in key for key in elastic.checkpoint.load(newest(cluster)))


@pytest.mark.long
def test_what_the_loop_sets_on_paddles_optimizer_outlasts_a_kill_and_another_mesh(cluster):
    cases = ("retunes:plain", "retunes:sharded", "retunes_groups:plain", "retunes_groups:sharded")
    staged = ("--nproc-per-node", 2, "--mesh", "pp=2")

    killed = cluster.run(*staged, *RESTARTS, HABITS, "paddle", 7, 4, *cases)
    resized = cluster.run(*FOLDER, HABITS, "paddle", 10, -1, *cases)

    assert killed.stdout.count("wrong: []") == 2
    assert "wrong: []" in resized.stdout


SWITCHES = """
import paddle
import elastic

job = elastic.init()
model = paddle.nn.Linear(1, 1)
optimizer = paddle.optimizer.SGD(0.1, model.parameters())
for epoch in job.epochs(3, {"model": model, "optimizer": optimizer}):
    if epoch < 2:
        optimizer.set_lr_scheduler(paddle.optimizer.lr.StepDecay(0.1, 1))
    for step in job.steps(2):
        print("epoch", epoch)
"""


@pytest.mark.long
def test_paddles_scheduler_may_be_replaced_only_by_code_that_a_restart_repeats(cluster):
    node = cluster.run(*EVERY_STEP, cluster.write("train.py", SWITCHES), code=1)

    assert "epoch 2" in node.stdout
    assert "has given optimizer another scheduler" in node.stderr


AVERAGE = {
    "settings": "total = 12",
    "before": "state['average'] = {'a': np.zeros(50), 'b': np.zeros(60)}; state['best'] = 0",
    "early": """
if rank == 0 and index >= 2:
    for array in state['average'].values():
        array[index] = index
    state['best'] = index
if at(1, 7):
    die()
""",
}


def test_what_only_rank_0_changes_is_kept_as_rank_0_has_it(cluster):
    cluster.run("--nproc-per-node", 2, *RESTARTS, *learner(**AVERAGE))

    saved = elastic.checkpoint.load(newest(cluster))
    assert saved["best"] == 11
    for array in saved["average"].values():
        assert array[:13].tolist() == [0, 0, *range(2, 12), 0]


def test_a_tensor_that_the_ranks_come_to_change_differently_is_refused(cluster):
    before = "state['seen'] = np.zeros(9000)"
    late = "state['seen'][77] += (rank + 1) * (index > 3)"

    node = cluster.run("--nproc-per-node", 2, *RESTARTS, *learner(before=before, late=late), code=1)

    assert "seen differs between ranks 0 and 1" in node.stderr
    assert not elastic.checkpoint.load(newest(cluster))["seen"].any()


def test_a_value_that_the_ranks_come_to_change_differently_is_refused_until_it_is_wrapped(cluster):
    flags = ("--nproc-per-node", 2, *EVERY_STEP, *FOLDER)
    settings = "total = 8"
    plain = {"before": "state['n'] = 0", "late": "state['n'] += 1 + rank * (index > 3)"}
    wrapped = {
        "before": "state['n'] = elastic.PerRank(0)",
        "late": "state['n'].value += 1 + rank * (index > 3)",
    }

    refused = cluster.run(*flags, *learner(settings=settings, **plain), code=1)
    cluster.run(*flags, *learner(settings=settings, **wrapped))

    assert "n differs between ranks 0 and 1: 5 and 6" in refused.stderr
    assert elastic.checkpoint.load(newest(cluster))["n"] == {0: 8, 1: 12}


@pytest.mark.long
def test_workers_that_write_checkpoints_themselves_keep_rank_0s_value(cluster):
    hooks = {"before": "state['best'] = 0", "late": "state['best'] += rank == 0 and index > 0"}
    without_agent = "total = 4; os.environ.pop('ELASTIC_AGENT')"
    env = {"ELASTIC_CHECKPOINT_DIR": "saved"}

    cluster.run("--nproc-per-node", 2, *learner(settings=without_agent, **hooks), env=env)

    assert elastic.checkpoint.load(newest(cluster))["best"] == 3


def test_entries_that_the_loop_adds_or_reshapes_come_back(cluster):
    hooks = {
        "settings": "total = 6",
        "before": """
rows_so_far = [np.zeros(1)]
state |= {'queue': np.zeros(0), 'best': np.array(9.0), 'rows': rows_so_far}
state['own'] = elastic.PerRank(np.zeros(0))
""",
        "late": """
state['queue'] = np.append(state['queue'], index)
state['own'].value = np.append(state['own'].value, index)
state['best'] = float(min(state['best'], 5 - index))
rows_so_far.append(np.full(1, index))
if index == 1:
    state['copy'] = {'w': np.full(2, 7)}
if at(0, 4):
    die()
""",
    }

    cluster.run(*RESTARTS, *learner(**hooks))

    saved = elastic.checkpoint.load(newest(cluster))
    assert saved["queue"].tolist() == saved["own"][0].tolist() == list(range(6))
    assert (saved["best"], len(saved["rows"]), saved["copy"]["w"].tolist()) == (0, 7, [7, 7])


@pytest.mark.long
def test_a_global_batch_that_follows_the_size_is_refused_on_another(cluster):
    data = "data = dict(dataset=range(99), global_batch=4 * size, micro_batch=2)"
    cluster.run(*FOLDER, *learner(settings=f"total = 3; {data}"))
    resized = ("--nproc-per-node", 2, *FOLDER)
    longer = learner(settings=f"total = 5; {data}")

    refused = cluster.run(*resized, *longer, code=1)
    cluster.run(*resized, "--resume-from", 3, *longer)

    assert "global_batch was 4 and is 8" in refused.stderr and "did step" not in refused.stdout


@pytest.mark.long
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_objects_inside_others_outlast_a_kill_and_a_resize(cluster, framework):
    killed = cluster.run("--nproc-per-node", 2, *RESTARTS, OBJECTS, framework, 10, 6)
    refused = cluster.run(*FOLDER, OBJECTS, framework, 12, -1, code=1)
    cluster.run("--nproc-per-node", 2, *FOLDER, OBJECTS, framework, 12, -1)
    resized = cluster.run(*FOLDER, OBJECTS, framework, 16, -1)

    assert "from memory" in killed.stderr and killed.stdout.count("wrong: []") == 2
    assert "the loop changes" not in killed.stderr
    assert "unused gradients inside an elastic.PerRank" in refused.stderr
    assert "wrong: []" in resized.stdout


CHANGES = """
import sys
import torch
from torch.optim.lr_scheduler import LambdaLR
import elastic

job = elastic.init()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD([model.weight], 1)
warm_up = lambda steps: lambda step: min(1, step / steps)
scheduler = LambdaLR(optimizer, warm_up(2))
state = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
for step in job.steps(4, state):
    if step.index == 2:
        exec(sys.argv[1])
"""


@pytest.mark.long
@pytest.mark.parametrize(
    ("change", "refusal"),
    [
        ("scheduler.lr_lambdas.append(lambda step: 2)", "given scheduler a new function"),
        ("scheduler.lr_lambdas.append(warm_up(3))", "one with other numbers"),
        ("state['scheduler'] = LambdaLR(optimizer, warm_up(3))", "one with other numbers"),
        ("state['optimizer'] = torch.optim.Adam([model.weight])", "another kind of object"),
        ("state['average'] = torch.nn.Linear(1, 1)", "put a Linear in the state as average"),
        ("model.head = torch.nn.Linear(1, 1)", "added or removed model/head.bias"),
    ],
)
def test_a_change_that_a_restart_could_not_repeat_is_refused_at_once(cluster, change, refusal):
    script = cluster.write("train.py", CHANGES)
    env = {"ELASTIC_CHECKPOINT_DIR": "saved"}

    node = cluster.run(script, change, program=[sys.executable], env=env, code=1)

    assert refusal in node.stderr


REMADE = """
import os, signal, sys
import torch
from torch.optim.lr_scheduler import LambdaLR
import elastic

job = elastic.init()
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD([model.weight], 1)
decay = lambda base: lambda step: base**step
state = {"model": model, "optimizer": optimizer, "scheduler": LambdaLR(optimizer, decay(1))}
for epoch in job.epochs(3, state):
    if epoch == 1:
        optimizer.add_param_group({"params": [model.bias], "lr": 2})
    if str(epoch) in sys.argv[1]:
        state["scheduler"] = LambdaLR(optimizer, decay(epoch + 2))
    for step in job.steps(4):
        if (job.generation, epoch, step.index) == (1, 2, 2):
            os.kill(os.getpid(), signal.SIGKILL)
        optimizer.step()
        state["scheduler"].step()
print("rates", [group["lr"] for group in optimizer.param_groups])
"""


@pytest.mark.long
def test_a_scheduler_with_a_new_function_must_be_made_in_every_epoch(cluster):
    script = ("--max-restarts", 1, *EVERY_STEP, cluster.write("train.py", REMADE))

    killed = cluster.run(*script, "012")
    refused = cluster.run(*script, "1", code=1)

    assert "from memory" in killed.stderr and "rates [256, 512]" in killed.stdout
    assert "one with other numbers" in refused.stderr


def test_generators_in_per_rank_go_on_on_another_size(cluster):
    hooks = {
        "before": """
import elastic
numpy, others = np.random.default_rng(rank), {'python': random.Random(rank)}
merge = lambda saved, rank, size: saved[rank % len(saved)]
state |= {'own': elastic.PerRank(numpy, merge), 'others': elastic.PerRank(others, merge)}
python = others['python']
""",
        "late": "rank or print('drew', numpy.integers(10**6), python.randrange(10**6))",
    }

    cluster.run(*FOLDER, *learner(settings="total = 3", **hooks))
    node = cluster.run("--nproc-per-node", 2, *FOLDER, *learner(settings="total = 4", **hooks))

    numpy = np.random.default_rng(0)
    python = random.Random(0)
    draws = [(numpy.integers(10**6), python.randrange(10**6)) for _ in range(4)]
    assert "drew {} {}\n".format(*draws[3]) in node.stdout


TUNED = """
import os, signal, sys
import torch
import elastic

job = elastic.init()
total, rate, frozen = int(sys.argv[1]), eval(sys.argv[2]), sys.argv[3]
model = torch.nn.ModuleDict({name: torch.nn.Linear(1, 1) for name in "abc"})
for parameter in model.parameters():
    torch.nn.init.zeros_(parameter)
for name in frozen:
    model[name].requires_grad_(False)
optimizer = torch.optim.SGD(model.parameters(), rate)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
for step in job.steps(total, {"model": model, "optimizer": optimizer, "scheduler": scheduler}):
    if step.index == 1:
        model["a"].requires_grad_()
    trained = [name for name in model if model[name].weight.requires_grad]
    print("step", step.index, "rate", optimizer.param_groups[0]["lr"], "trains", *trained)
    optimizer.step()
    scheduler.step()
"""


@pytest.mark.long
def test_an_edit_between_launches_is_obeyed_unless_the_size_has_changed_too(cluster):
    script = (*FOLDER, cluster.write("train.py", TUNED))
    cluster.run(*script, 3, 8, "ab")

    refused = cluster.run("--nproc-per-node", 2, *script, 5, 4, "ab", code=1)
    edited = cluster.run(*script, 5, 4, "ac")
    resized = cluster.run("--nproc-per-node", 2, *script, 7, 4, "ac")

    assert "optimizer/0/lr was 8 and is now 4" in refused.stderr and not refused.stdout
    assert "step 3 rate 2.0 trains a b\n" in edited.stdout
    assert "step 6 rate 0.5 trains a b\n" in resized.stdout
