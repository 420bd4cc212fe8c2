"""Trains one small model for each habit that a restart could bend, beside one plain process's.

Arguments: the framework, the number of steps, the step in which generation 1 is killed, and any
cases as HABIT:KIND, if not all.
It prints the habits whose weights differ.
"""

import importlib
import os
import signal
import sys

import numpy as np

import elastic

name = sys.argv[1]
total = int(sys.argv[2])
killed_in = int(sys.argv[3])
ml = importlib.import_module(name)
is_torch = name == "torch"
nn = ml.nn
ml.set_default_dtype(ml.float64 if is_torch else "float64")
job = elastic.init()
BATCH = 12
POINTS = np.sin(np.arange(40 * BATCH * 4.0) ** 2).reshape(-1, 4)
to_tensor = ml.tensor if is_torch else ml.to_tensor


Module = nn.Module if is_torch else nn.Layer
PLAN = {"backbone.*": "layer", "backbone.*.up": "column", "backbone.*.down": "row"}


class Block(Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(4, 6)
        self.down = nn.Linear(6, 4)

    def forward(self, hidden):
        return self.down(self.up(hidden).tanh())


class Net(Module):
    def __init__(self, is_sparse):
        super().__init__()
        self.backbone = (nn.ModuleList if is_torch else nn.LayerList)([Block(), Block()])
        self.head = nn.Linear(4, 2)
        self.early = nn.Linear(4, 2)
        self.table = nn.Embedding(50, 2, sparse=is_sparse)
        self.uses_early = True

    def forward(self, rows):
        hidden = rows
        for block in self.backbone:
            hidden = block(hidden)
        output = self.head(hidden) + self.table((rows[:, 0] * 20 + 25).long())
        if not self.table.training:
            output = output / 2
        return output + self.early(rows) if self.uses_early else output


def loss_of(output, _=None):
    return (output - 1).square().mean()


def set_trains(layer, trains):
    for parameter in layer.parameters():
        if is_torch:
            parameter.requires_grad_(trains)
        else:
            parameter.stop_gradient = not trains


def clear(optimizer, *, to_zero=False):
    if is_torch:
        optimizer.zero_grad(set_to_none=not to_zero)
    else:
        optimizer.clear_grad(to_zero)


class Run:
    def __init__(self, habit, kind):
        """`kind` is plain, sharded, whole, fsdp or ddp on the job's mesh, or alone."""
        self.habit = habit
        self.kind = kind
        (ml.manual_seed if is_torch else ml.seed)(0)
        self.net = self.model = Net(is_sparse=habit == "accumulates_sparse")
        if habit in ("thaws", "adds_group") and kind != "sharded":
            set_trains(self.net.backbone, False)
        if kind == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.net)
        elif kind != "alone":
            options = {"shard_parameters": True} if kind == "fsdp" else {}
            self.model = elastic.parallelize(self.net, job.mesh, plan=PLAN, **options)
        self.optimizer = self.inner = self._make_optimizer()
        if kind in ("sharded", "whole"):
            cuts = kind == "sharded"
            self.optimizer = elastic.ShardedOptimizer(self.model, self.optimizer, elementwise=cuts)
            set_trains(self.net.backbone, habit != "thaws")

    def _make_optimizer(self):
        given = self.net.head if self.habit == "adds_group" else self.net
        groups = [{"params": list(given.parameters())}]
        if self.habit == "accumulates_sparse":
            return ml.optim.SGD(groups, 0.1) if is_torch else ml.optimizer.SGD(0.1, groups)
        if is_torch:
            return ml.optim.SGD(groups, 0.05, momentum=0.9, weight_decay=0.1)
        if self.habit.startswith("retunes"):
            self.clip = nn.ClipGradByGlobalNorm(64.0)
            self.rate = ml.optimizer.lr.StepDecay(0.0625, 5, 0.5)
            given = groups if self.habit == "retunes_groups" else groups[0]["params"]
            return ml.optimizer.Momentum(self.rate, 0.875, given, False, 0.125, self.clip)
        return ml.optimizer.Momentum(0.0625, 0.875, groups, weight_decay=0.125)

    def train(self, index, step=None):
        habit = self.habit
        optimizer = self.optimizer
        steps = index % 4 == 3 or not habit.startswith("accumulates")
        if habit in ("thaws", "adds_group") and index == 2:
            set_trains(self.net.backbone, True)
        if habit == "evals" and index == 2:
            self.net.table.eval()
        if habit == "adds_group" and index == 2:
            add = optimizer.add_param_group if is_torch else optimizer._add_param_group
            rate = (
                {"lr": 0.01}
                if is_torch
                else {"learning_rate": 0.25, "weight_decay": 0.0, "grad_clip": None}
            )
            add({"params": list(self.net.backbone.parameters()), **rate})
        if habit.startswith("retunes") and index == 2:
            self._retune()
        self.net.uses_early = "idles" not in habit or index < 3
        if habit == "idles_and_clears_first":
            clear(optimizer, to_zero=True)
        if habit == "has_a_rival":
            clear(optimizer)
        self._backward(index, step, is_last=steps)
        if steps:
            optimizer.step()
        if habit.startswith("retunes"):
            self.rate.step()
        if habit == "has_a_rival":
            # As a GAN's generator leaves gradients in its discriminator.
            self._backward(index, step, is_last=True)
        elif steps and habit != "idles_and_clears_first":
            clear(optimizer, to_zero=habit == "idles")

    def _retune(self):
        """Changes settings that Paddle's state dicts lack."""
        if self.habit == "retunes_groups":
            self.inner._param_groups[0]["momentum"] = 0.5
        else:
            self.inner._momentum = 0.5
            self.inner._regularization_coeff = 0.25
        self.clip.clip_norm = 0.125
        self.rate.base_lr = 0.03125
        for parameter in self.net.backbone.parameters():
            parameter.optimize_attr["learning_rate"] = 0.5

    def _backward(self, index, step, is_last):
        rows = to_tensor(POINTS[index * BATCH : (index + 1) * BATCH])
        own = rows[job.mesh.data_rank :: job.mesh.data_size]
        if self.kind == "alone":
            loss_of(self.model(rows)).backward()
        elif self.kind == "ddp" and not is_last:
            with self.model.no_sync():
                loss_of(self.model(own)).backward()
        elif self.habit == "accumulates_by_hand":
            loss_of(self.model(own)).backward()
        else:
            step.forward_backward(self.model, loss_of)


EITHER = ["accumulates", "accumulates_by_hand", "thaws", "idles", "idles_and_clears_first"]
cases = [(habit, kind) for habit in [*EITHER, "has_a_rival"] for kind in ("plain", "sharded")]
cases += [("adds_group", "plain"), ("evals", "plain"), ("accumulates_sparse", "plain")]
cases += [("accumulates_by_hand", "ddp"), ("accumulates", "fsdp"), ("thaws", "fsdp")] * is_torch
cases = [case.split(":") for case in sys.argv[4:]] or cases
runs = {f"{habit}, {kind}": Run(habit, kind) for habit, kind in cases}
state = {key: {"model": run.model, "optimizer": run.optimizer} for key, run in runs.items()}
batches = {"global_batch": BATCH, "micro_batch": 2, "shuffle": False}
for step in job.steps(total, state, dataset=POINTS, **batches):
    if (job.generation, job.rank, step.index) == (1, 0, killed_in):
        os.kill(os.getpid(), signal.SIGKILL)
    for run in runs.values():
        run.train(step.index, step)

wrong = []
for key, run in runs.items():
    alone = Run(run.habit, "alone")
    for index in range(total):
        alone.train(index)
    whole = run.net.state_dict() if run.kind == "ddp" else job.full_state_dict(run.model)
    pairs = [(ours, whole[name]) for name, ours in alone.net.state_dict().items()]
    if not all(np.allclose(ours.tolist(), its.tolist(), 0, 1e-9) for ours, its in pairs):
        wrong.append(key)
print("wrong:", wrong)
