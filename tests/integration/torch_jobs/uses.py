"""What scripts do around a plain training. With no mesh, each is plain torch in one process."""

import dataclasses
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import elastic
from tests.integration.torch_jobs import models
from tests.integration.torch_jobs.cases import POINTS, Branching, flat, refusal
from tests.integration.torch_jobs.training import Recipe, job_on, steps_of

WORDS = torch.randint(models.VOCABULARY, (8, 6), generator=torch.Generator().manual_seed(0))


class LowRank(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.down = nn.Linear(base.in_features, 2)
        self.up = nn.Linear(2, base.out_features)

    def forward(self, states):
        return self.base(states) + self.up(self.down(states))


class Around(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, **batch):
        output = self.inner(**batch)
        output.loss = output.loss * self.gain
        return output


def variant(kind):
    """A model, and what its batches hold."""
    import transformers

    model = Recipe().model()
    columns = {"input_ids": WORDS, "labels": WORDS}
    if kind == "classifier":
        model = transformers.LlamaForSequenceClassification(model.config)
        columns["labels"] = WORDS[:, 0] % 2
    elif kind == "subclass":

        class PenalisedForCausalLM(transformers.LlamaForCausalLM):
            def forward(self, input_ids, labels=None):
                output = super().forward(input_ids, labels=labels)
                output.loss = output.loss + output.logits.square().mean()
                return output

        model = PenalisedForCausalLM(model.config)
    elif kind == "low rank":
        for layer in model.model.layers:
            layer.self_attn.q_proj = LowRank(layer.self_attn.q_proj)
    elif kind == "around":
        model = Around(model)
    elif kind == "in place":
        layer = model.model.layers[-1]
        for module in (model.model.embed_tokens, layer.mlp.down_proj, layer, model.lm_head):
            module.register_forward_hook(lambda _, __, output: output.mul_(2))
        model = Around(model)
    elif kind == "packed":
        columns["position_ids"] = (torch.arange(6) % 3).expand(8, 6)
    return model, columns


def loss_and_norm(mesh, kind, **options):
    model, columns = variant(kind)
    if not mesh:
        (
            loss := model(**columns, **{"use_cache": False} if kind == "packed" else {}).loss
        ).backward()
        return [loss.item(), nn.utils.clip_grad_norm_(model.parameters(), 1).item()]
    job = job_on(mesh)
    if options.pop("ddp", False):
        model = DistributedDataParallel(model)
    else:
        elastic.parallelize(model, job.mesh, **options)
    optimizer = elastic.ShardedOptimizer(model, torch.optim.SGD(model.parameters()))
    rows = [{key: column[n] for key, column in columns.items()} for n in range(8)]
    for step in job.steps(1, dataset=rows, global_batch=8, micro_batch=2):
        loss = step.forward_backward(model)
        optimizer.step()
    return [loss.item(), optimizer.grad_norm]


def norms_of_a_sequential(mesh, autocasts, **options):
    job = job_on(mesh)
    torch.manual_seed(0)
    layers = [nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Linear(8, 8), nn.ReLU(inplace=True)]
    model = elastic.parallelize(nn.Sequential(*layers, nn.Linear(8, 1)), job.mesh, **options)
    optimizer = elastic.ShardedOptimizer(model, torch.optim.SGD(model.parameters(), lr=0.1))
    norms = []
    sizes = {"global_batch": 8, "micro_batch": 2}
    with torch.autocast("cpu", enabled=autocasts):
        for step in job.steps(2, dataset=POINTS.float().view(-1, 2, 4), **sizes):
            step.forward_backward(model, lambda output, _: output.float().square().mean())
            optimizer.step()
            norms.append(optimizer.grad_norm)
    return norms


def compiled_gradients(mesh):
    torch.manual_seed(0)
    model = run = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4)).double()
    if mesh:
        elastic.parallelize(model, job_on(mesh).mesh, plan={"0": "column", "2": "row"})
        run = torch.compile(model, backend="aot_eager")
    run(POINTS).square().mean().backward()
    return flat(parameter.grad for parameter in model.parameters())


def norm_under_autocast(mesh, **options):
    job = job_on(mesh)
    recipe = Recipe(steps=1)
    model = elastic.parallelize(recipe.model(), job.mesh, **options)
    optimizer = elastic.ShardedOptimizer(model, recipe.optimizers(model))
    with torch.autocast("cpu"):
        next(steps_of(recipe)).forward_backward(model)
    optimizer.step()
    return optimizer.grad_norm


def gradients_through_a_part(mesh):
    job = mesh and job_on(mesh)
    torch.manual_seed(0)
    model = Branching().double().requires_grad_(False)
    if job:
        elastic.parallelize(model, job.mesh)
    model.first.requires_grad_()
    model.first(POINTS[job.rank :: job.world_size] if job else POINTS).square().mean().backward()
    return flat(parameter.grad for parameter in model.first.parameters())


class Optional(nn.Module):
    """Its last layer is for few samples."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(50, 50) for _ in range(5))

    def forward(self, states, is_deep):
        for layer in self.layers[: 4 + is_deep]:
            states = layer(states).tanh()
        return states


def two_models(mesh):
    """On one rank the second's gradients come first, and on the other they wait for a layer."""
    job = mesh and job_on(mesh)
    torch.manual_seed(0)
    pair = [Optional().double(), Optional().double()]
    states = torch.randn(2, 50).double()
    optimizers = [torch.optim.SGD(model.parameters(), lr=1) for model in pair]
    if job:
        optimizers = list(map(elastic.ShardedOptimizer, pair, optimizers))
    for rank in [job.rank] if job else range(2):
        loss = pair[1](pair[0](states[rank], True), bool(rank)).square().sum()
        (loss if job else loss / 2).backward()
    for optimizer in optimizers:
        optimizer.step()
    return flat(layer.bias for model in pair for layer in model.layers)


def evaluated(mesh, family):
    model = Recipe(family).model()
    if mesh:
        elastic.parallelize(model, job_on(mesh).mesh)
    mask = (torch.arange(6) < torch.tensor([[6], [4]])).long()
    with torch.no_grad():
        output = model.eval()(WORDS[:2], mask, labels=WORDS[:2])
    model.config.output_router_logits = False
    options = {"max_new_tokens": 3, "do_sample": False}
    words = model.generate(WORDS[:1], use_cache=False, **options)
    cached = refusal(model.generate, WORDS[:1], **options)
    return flat([output.loss, output.logits[0], words]), cached


@dataclasses.dataclass
class Scores:
    values: torch.Tensor


class Scoring(nn.Linear):
    def forward(self, points):
        return Scores(super().forward(points))


def gradient_with_nothing_to_score(mesh):
    job = job_on(mesh)
    model = Scoring(4, 1).double()

    def counted(points):
        return (points[:, 0] > 1).sum()

    def loss_of(output, points):
        return (output.values[:, 0] * (points[:, 0] > 1)).sum() / counted(points)

    step = next(job.steps(1, dataset=POINTS, global_batch=64, micro_batch=2))
    step.forward_backward(model, loss_of, counted)
    return model.bias.grad.item()


class Initialising(nn.Module):
    def __init__(self, flaw):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2)
        self.last = nn.Linear(8, 8)
        self.last.weight.decays = False
        self.register_buffer("places", torch.arange(3))
        if flaw == "buffer":
            self.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool).tril())
        if flaw == "attribute":
            self.angles = torch.ones(3)

    def reset_parameters(self):
        self.places.copy_(torch.arange(3))
        nn.init.constant_(self.last.weight, 7)


def initialised(mesh, flaw=None):
    job = job_on(mesh)
    with torch.device("meta"):
        model = Initialising(flaw)
    if message := refusal(elastic.parallelize, model, job.mesh, shard_parameters=True):
        return message
    parts = model.last.weight, model.attention.out_proj.bias, model.places
    return [sorted({*flat([part])}) for part in parts], model.last.weight.decays


def with_weights(mesh, kind, save):
    job = job_on(mesh)
    with torch.device("meta"):
        model = Recipe().model().model if kind == "headless" else variant(kind)[0]
    if kind == "around":
        model.gain = nn.Parameter(torch.tensor(2.0))
    elastic.checkpoint.save(
        {"model": elastic.parallelize(model, job.mesh, weights="weights")}, save
    )


def layers_left_wrapped(mesh):
    job = job_on(mesh)
    recipe = Recipe(settings={"output_hidden_states": True}, steps=1)
    model = elastic.parallelize(recipe.model(), job.mesh)
    before = [layer.forward for layer in model.model.layers]
    next(steps_of(recipe)).forward_backward(model)
    return sum(layer.forward != own for layer, own in zip(model.model.layers, before, strict=True))


def norm_of_plain_clipping(mesh):
    model = Recipe("mixtral").model()
    columns = {"input_ids": WORDS, "labels": WORDS}
    model.config.output_router_logits = False
    if mesh:
        job = job_on(mesh)
        elastic.parallelize(model, job.mesh)
        rows = [{"input_ids": row} for row in WORDS]
        next(job.steps(1, dataset=rows, global_batch=8, micro_batch=2)).forward_backward(model)
    else:
        model(**columns).loss.backward()
    return nn.utils.clip_grad_norm_(model.parameters(), 1).item()


def mistake(mesh, kind):
    job = job_on(mesh)
    model = Recipe().model()
    if kind == "wrapped layer":
        model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
    elif kind == "wrapped experts":
        model = Around(Recipe("mixtral").model())
    elif kind in ("low rank", "classifier"):
        model = variant(kind)[0]
    elif kind == "save adapter":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    elif kind == "old transformers":
        with mock.patch("transformers.__version__", "4.46.3"):
            return refusal(elastic.parallelize, model, job.mesh)
    if message := refusal(elastic.parallelize, model, job.mesh):
        return message
    if kind in ("save", "save adapter"):
        return refusal(model.save_pretrained, "part")
    if kind == "inner step":
        elastic.ShardedOptimizer(model, inner := torch.optim.SGD(model.parameters()))
        return refusal(inner.step)
    if kind == "other stage":
        try:
            return model.model.layers[1 - dist.get_rank()].mlp
        except AttributeError as error:
            return str(error)
    step = next(job.steps(1, dataset=[{"input_ids": WORDS[0]}], global_batch=1, micro_batch=1))
    return refusal(step.forward_backward, model)
