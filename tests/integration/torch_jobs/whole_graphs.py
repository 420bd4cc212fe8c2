"""Models under tp and sp, trained eagerly and as whole graphs of torch.compile."""

import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import elastic
from tests.integration.torch_jobs import models
from tests.integration.torch_jobs.training import Recipe, job_on

PLAN = {"*.gate": "column", "*.up": "column", "*.down": "row"}
STEPS = 3


class Gated(nn.Module):
    """`recomputes` is the block or each column. `drops` is inside the sharded part, or after it."""

    def __init__(self, recomputes=None, drops=None):
        super().__init__()
        self.recomputes = recomputes
        self.gate = nn.Linear(8, 16)
        self.up = nn.Linear(8, 16)
        self.down = nn.Linear(16, 8)
        self.inner = nn.Dropout(0.5) if drops == "layer inside" else nn.Identity()
        self.outer = nn.Dropout(0.5) if drops == "after" else nn.Identity()
        self.is_noisy = drops == "function inside"

    def forward(self, states):
        if self.recomputes == "block":
            return checkpoint(self._run, states, use_reentrant=False)
        return self._run(states)

    def _run(self, states):
        if self.recomputes == "columns":
            gate = checkpoint(self.gate, states, use_reentrant=False)
            up = checkpoint(self.up, states, use_reentrant=False)
        else:
            gate = self.gate(states)
            up = self.up(states)
        hidden = self.inner(gate.tanh() * up)
        if self.is_noisy:
            hidden = functional.dropout(hidden, 0.5)
        return states + self.outer(self.down(hidden))


def _gated(**options):
    torch.manual_seed(0)
    return nn.Sequential(Gated(**options), Gated(**options))


def _squared(output, batch):
    return output.square().mean()


def _compiled(model, where, backend):
    torch.compiler.reset()
    if where == "whole":
        return torch.compile(model, backend=backend, fullgraph=True)
    for module in model.model.layers if where == "layers" else [model]:
        module.compile(backend=backend, fullgraph=True)
    return model


def trained(mesh, where=None, *, own=None, calls_backward=False, backend=None):
    """Returns the losses, how many graphs there were after each step, and their all-reduces."""
    job = job_on(mesh)
    all_reduces = []

    def count(graph, _):
        all_reduces.append(sum("all_reduce" in str(node.target) for node in graph.graph.nodes))
        return make_boxed_func(graph)

    if own is None:
        model = elastic.parallelize(Recipe().model(), job.mesh)
        words = torch.randint(models.VOCABULARY, (16, 9), generator=torch.manual_seed(1))
        data = [{"input_ids": row, "labels": row} for row in words]
    else:
        model = elastic.parallelize(_gated(**own), job.mesh, plan=PLAN)
        data = torch.randn(16, 8, generator=torch.manual_seed(1))
    if where:
        # As aot_eager, which cannot be made to show its graphs.
        counting = aot_autograd(fw_compiler=count, partition_fn=min_cut_rematerialization_partition)
        model = _compiled(model, where, backend or counting)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    losses = []
    graphs = []
    for step in job.steps(STEPS, dataset=data, global_batch=4, micro_batch=2):
        if calls_backward:
            for batch in step.batches:
                loss = model(**batch, use_cache=False).loss
                loss.backward()
        else:
            loss = step.forward_backward(model, None if own is None else _squared)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        graphs.append(len(all_reduces))
    return {"losses": losses, "graphs": graphs, "all_reduces": all_reduces}


def dropped(mesh, drops, how):
    """Returns which of this rank's sharded features a compiled block drops, and its output."""
    job = job_on(mesh)
    check_plan = how != "unchecked"
    model = elastic.parallelize(_gated(drops=drops)[:1], job.mesh, plan=PLAN, check_plan=check_plan)
    torch.compiler.reset()
    compiled = torch.compile(model[0] if how == "block alone" else model, backend="aot_eager")
    if how == "off at first":
        model[0].inner.p = 0.0
        compiled(torch.ones(1, 8))
        model[0].inner.p = 0.5
    output = compiled(torch.ones(1, 8))
    output.sum().backward()
    is_dropped = model[0].down.weight.grad.to_local().sum(0) == 0
    return is_dropped.tolist(), output.tolist()
