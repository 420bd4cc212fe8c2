"""Small scripts that use a sharded model in unusual ways. With no mesh, each is plain torch."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import elastic
from tests.integration.torch_jobs import models
from tests.integration.torch_jobs.cases import refusal
from tests.integration.torch_jobs.training import Recipe, job_on, steps_of

WORDS = torch.randint(11, (12, 5), generator=torch.Generator().manual_seed(0))
GLOBAL_BATCH = 4
MICRO_BATCH = 2
PLAN = {
    "words": "embedding",
    "blocks.*": "layer",
    "blocks.*.up": "column:2",
    "blocks.*.gain": "headwise",
    "blocks.*.down": "row",
    "blocks.*.attend": "attention",
    "blocks.*.experts": "experts",
    "head": "head",
}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 6, 6) / 4)

    def forward(self, states, chosen, weights):
        return torch.einsum("tkio,ti,tk->to", self.weight[chosen], states, weights)


class Block(nn.Module):
    stores_balance = True

    def __init__(self):
        super().__init__()
        self.up = nn.Linear(6, 16)
        self.down = nn.Linear(8, 6)
        self.gain = nn.Linear(2, 2)
        self.attend = models.Attend()
        self.after = nn.Identity()
        self.router = nn.Linear(6, 4)
        self.experts = Experts()

    def forward(self, states):
        halves = self.up(states).chunk(2, -1)
        keys, values = (half.unflatten(-1, (-1, 2)).transpose(1, 2) for half in halves)
        mixed = self.attend(self.gain(keys), keys, values).transpose(1, 2).flatten(2)
        states = self.after(states + self.down(mixed))
        odds = self.router(states.flatten(0, 1)).softmax(-1)
        if self.stores_balance:
            self.balance = odds.mean(0).square().sum()
        weights, chosen = odds.topk(2)
        return states + self.experts(states.flatten(0, 1), chosen, weights).view_as(states)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(11, 6)
        self.head = nn.Linear(6, 11)
        self.blocks = nn.ModuleList(Block() for _ in range(2))

    def forward(self, words):
        states = self.words(words)
        for block in self.blocks:
            states = block(states)
        return self.head(states)


def squared(output, batch):
    return output.square().mean()


@dataclass
class Script:
    model: nn.Module = field(default_factory=Net)
    plan: dict | None = field(default_factory=PLAN.copy)
    loss_fn: Callable = squared
    data: torch.Tensor = WORDS
    # Called after parallelize, and before each step with its index.
    after: Callable = lambda: None
    before_step: Callable = lambda index: None
    # What is reported beside the losses.
    report: Callable = list
    optimizer: torch.optim.Optimizer | None = None


def outcome(mesh, name, *arguments, **options):
    """The losses of three steps and the script's report, or the text of its refusal."""
    job = mesh and job_on(mesh)
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        script = globals()[name](*arguments)
        return [*(_on_mesh(script, job, options) if job else _plain(script)), *script.report()]
    except elastic.TrainingError as error:
        return str(error)
    finally:
        torch.set_default_dtype(torch.float32)


def _plain(script):
    script.after()
    optimizer = _sgd(script)
    for index, batch in enumerate(script.data.split(GLOBAL_BATCH)):
        script.before_step(index)
        total = 0
        for part in batch.split(MICRO_BATCH):
            loss = script.loss_fn(script.model(part), part) * MICRO_BATCH / GLOBAL_BATCH
            loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        yield total


def _on_mesh(script, job, options):
    elastic.parallelize(script.model, job.mesh, plan=script.plan, **options)
    script.after()
    optimizer = _sgd(script)
    sizes = {"global_batch": GLOBAL_BATCH, "micro_batch": MICRO_BATCH}
    for step in job.steps(3, dataset=script.data, shuffle=False, **sizes):
        script.before_step(step.index)
        loss = step.forward_backward(script.model, script.loss_fn)
        optimizer.step()
        optimizer.zero_grad()
        yield loss.item()


def _sgd(script):
    parameters = script.model.parameters()
    return script.optimizer or torch.optim.SGD(parameters, 0.1, weight_decay=0.1)


# What hangs on a parameter


def _without_first_rows(gradient):
    return gradient * (torch.arange(len(gradient)) >= 3).view(-1, *[1] * (gradient.ndim - 1))


def gradient_hooks(when):
    def register():
        for parameter in script.model.parameters():
            parameter.register_hook(_without_first_rows)
            handles.append(parameter.register_hook(torch.zeros_like))

    def remove_the_second():
        for handle in handles:
            handle.remove()

    script = Script(before_step=lambda _: remove_the_second())
    handles = []
    if when == "before":
        register()
    else:
        script.after = register
    return script


def normalising_hooks(skipped="nothing"):
    script = Script()
    for name, parameter in script.model.named_parameters():
        if skipped not in name:
            parameter.register_hook(lambda gradient: gradient / (1 + gradient.norm()))
    return script


def hook_on_a_tie(kind):
    """The first and the last stage both use the weight. It reports how often the hook has run."""
    script = Script()
    calls = []

    def hook(gradient):
        calls.append(kind)
        return gradient / 2 if kind == "halves" else gradient.clamp(-1, 1)

    script.model.head.weight = script.model.words.weight
    script.model.words.weight.register_hook(hook)
    script.report = lambda: [len(calls)]
    return script


def hook_on_rank_0():
    def register():
        if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
            script.model.head.weight.register_hook(lambda _: None)

    script = Script(after=register)
    return script


def post_accumulate_hooks():
    def mask(parameter):
        parameter.grad[: parameter.frozen_rows] = 0

    script = Script()
    for parameter in script.model.parameters():
        parameter.frozen_rows = 1
        parameter.register_post_accumulate_grad_hook(mask)
    return script


def attribute_read_in_forward():
    script = Script()
    for block in script.model.blocks:
        block.down.weight.scale = 0.5
        block.down.register_forward_hook(lambda down, _, output: output * down.weight.scale)
    return script


def computed_weights():
    script = Script()
    first, second = script.model.blocks
    parametrizations.weight_norm(first.up)
    parametrizations.weight_norm(first.down)
    prune.l1_unstructured(second.up, "weight", 0.3)
    prune.l1_unstructured(second.up, "bias", 0.3)
    parametrizations.spectral_norm(second.down).eval()
    return script


def pruned_embedding():
    script = Script()
    prune.l1_unstructured(script.model.words, "weight", 0.3)
    return script


def tie(through_data):
    script = Script()
    if through_data:
        script.model.head.weight.data = script.model.words.weight.data
    else:
        script.model.head.weight = script.model.words.weight
    return script


def early_optimizer():
    script = Script()
    script.optimizer = _sgd(script)
    return script


def module_hooks():
    script = Script()
    script.model.register_forward_hook(lambda _, __, output: output.tanh())
    for block in script.model.blocks:
        block.register_forward_hook(lambda _, __, output: output * 0.9)
        block.up.register_forward_pre_hook(lambda _, arguments: (arguments[0] + 1,))
        block.down.register_full_backward_pre_hook(lambda _, gradients: (gradients[0] * 2,))
    return script


class Noting(nn.Linear):
    def __init__(self, reads, number=None):
        super().__init__(6, 6)
        self.number = number
        self.reads = reads

    def forward(self, states, notes, norms):
        result = super().forward(states)
        if self.number is None:
            first = notes.setdefault("first", result.detach())
        else:
            notes[self.number] = result.detach()
            first = notes.get(0, 0)
        norms.append(result.detach().norm())
        return result + first if self.reads else result


class NotingNet(Net):
    def forward(self, words):
        states = self.words(words)
        notes = {}
        norms = []
        for block in self.blocks:
            states = block(states, notes, norms=norms)
        return self.head(states)


def notes_between_layers(are_read, by_number=False):
    model = NotingNet()
    model.blocks = nn.ModuleList(Noting(are_read, n if by_number else None) for n in range(2))
    return Script(model, {"words": "embedding", "blocks.*": "layer", "head": "head"})


# Autograd beyond one backward pass


def gradient_penalty(create_graph=True):
    def penalised(scores, points):
        points = points.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(points).sum(), points, create_graph=create_graph)
        return scores.mean() * slope.norm() + (slope.norm(dim=-1) - 1).square().mean()

    model = nn.Sequential(Block(), Block(), nn.Linear(6, 1))
    for block in model[:2]:
        # The fused kernel has no second derivative.
        block.attend.forward = lambda query, key, value: (query @ key.mT).softmax(-1) @ value
    plan = {name.replace("blocks.*", "[01]"): role for name, role in PLAN.items() if "*" in name}
    return Script(model, plan, penalised, torch.randn(12, 5, 6))


# Plans


def with_role(pattern, role):
    """None takes the role away."""
    plan = PLAN | {pattern: role}
    return Script(plan={name: role for name, role in plan.items() if role})


def missing_headwise(kind):
    script = with_role("blocks.*.gain", None)
    for block in script.model.blocks:
        if kind == "behind zeros":
            nn.init.zeros_(block.down.weight)
        elif kind == "behind dropout":
            block.after = nn.Dropout(0.5)
        elif kind in ("frozen", "thawed"):
            block.gain.requires_grad_(False)
    if kind == "thawed":
        script.before_step = lambda index: script.model.requires_grad_() if index == 2 else None
    return script


def always_random(has_headwise):
    """Noise and dropout that eval mode does not turn off. Only the check's trials draw any."""

    def disturb(down, given):
        if isinstance(down.bias, nn.Parameter):
            return None
        return nn.functional.dropout(given[0], 0.5, training=True) + torch.randn_like(given[0])

    script = Script() if has_headwise else with_role("blocks.*.gain", None)
    for block in script.model.blocks:
        block.down.register_forward_pre_hook(disturb)
    return script


def wrapped_forwards(has_headwise):
    def wrap():
        for block in script.model.blocks:
            for module in (block.up, block.down, block.experts):
                module.forward = lambda *given, inner=module.forward: inner(*given) * 0.9

    script = Script() if has_headwise else with_role("blocks.*.gain", None)
    script.after = wrap
    return script


def failing_unsharded():
    def insist(up, _, output):
        assert isinstance(up.bias, nn.Parameter), "a copy"

    script = Script()
    script.model.blocks[0].up.register_forward_hook(insist)
    return script


def hook_across_features():
    script = Script()
    script.model.blocks[1].up.register_forward_hook(lambda _, __, output: output.softmax(-1))
    return script


def fixed_size():
    script = Script()
    script.model.blocks[1].gain.register_forward_pre_hook(
        lambda _, given: given[0].view(2, 4, 5, 2)
    )
    return script


class TokenNorm(nn.BatchNorm1d):
    def forward(self, states):
        return super().forward(states.flatten(0, 1)).view_as(states)


def batch_statistics():
    script = Script()
    norm = script.model.blocks[1].after = TokenNorm(6)
    script.report = lambda: [int(norm.num_batches_tracked), *norm.running_mean.tolist()]
    return script


def statistics_outside_the_layers():
    script = Script()
    norms = [TokenNorm(6), TokenNorm(11)]
    script.model.first_norm, script.model.last_norm = norms
    script.model.forward = lambda words: norms[1](
        script.model.head(nn.Sequential(*script.model.blocks)(norms[0](script.model.words(words))))
    )
    script.report = lambda: [value for norm in norms for value in norm.running_var.tolist()]
    return script


def experts_that_normalise():
    script = Script()
    experts = script.model.blocks[0].experts
    forward = experts.forward
    experts.forward = lambda states, chosen, odds: forward(states, chosen, odds.softmax(-1))
    return script


def balancing_loss():
    def balanced(output, batch):
        blocks = [block for block in script.model.blocks if hasattr(block, "balance")]
        return squared(output, batch) + sum(block.balance for block in blocks)

    script = Script(loss_fn=balanced)
    return script


def late_balancing_loss(is_stored_late):
    def balanced(output, batch):
        blocks = [block for block in script.model.blocks if hasattr(block, "balance")]
        return squared(output, batch) + sum(block.balance for block in blocks if steps[-1] == 2)

    def begin_step(index):
        steps.append(index)
        for block in script.model.blocks:
            block.stores_balance = index == 2 or not is_stored_late

    steps = []
    script = Script(loss_fn=balanced, before_step=begin_step)
    return script


def captured_features():
    script = Script()
    seen = []
    script.model.blocks[0].up.register_forward_hook(lambda _, __, output: seen.append(output))
    script.loss_fn = lambda output, batch: squared(output, batch) + seen.pop().abs().max()
    return script


CALLS = 0


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
        self.lengths = []
        self.total = torch.zeros(())
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, states):
        global CALLS
        CALLS += 1
        self.calls += 1
        self.lengths.append(len(states))
        self.total += 1
        return states * self.calls**-0.1 + torch.rand((), generator=self.generator)


def counters():
    global CALLS
    CALLS = 0
    script = Script()
    seen = []
    counting = script.model.blocks[0].after = Counting()
    for module in (script.model, script.model.blocks[1], script.model.head):
        module.register_forward_hook(lambda *_: seen.append(1))
    script.model.head.weight.register_hook(lambda _: seen.append(1))
    script.report = lambda: [
        *(CALLS, counting.calls, len(counting.lengths), float(counting.total), len(seen))
    ]
    return script


class Adapted(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.first = nn.Linear(base.in_features, 2, bias=False)
        self.second = nn.Linear(2, base.out_features, bias=False)
        nn.init.zeros_(self.second.weight)

    def forward(self, states):
        return self.base(states) + self.second(self.first(states))


def adapters():
    script = Script()
    for block in script.model.blocks:
        block.up = Adapted(block.up)
        block.down = Adapted(block.down)
    del script.plan["blocks.*.up"], script.plan["blocks.*.down"]
    script.plan |= dict.fromkeys(("blocks.*.up.base", "blocks.*.up.second"), "column:2")
    script.plan |= dict.fromkeys(("blocks.*.down.base", "blocks.*.down.first"), "row")
    return script


def layers_that_are_open():
    """A column and its row are in different layers."""
    model = nn.Sequential(nn.Linear(6, 8), nn.ReLU(inplace=True), nn.Linear(8, 2))
    return Script(model, {"*": "layer", "0": "column", "2": "row"}, data=torch.randn(12, 6))


def shape_read_from_a_weight():
    script = Script()
    script.model.head.register_forward_hook(lambda head, _, logits: logits / len(head.weight))
    return script


def evaluated_encoder_layer():
    def evaluate():
        with torch.no_grad():
            return [script.model.eval()(script.data).square().sum().item()]

    model = nn.TransformerEncoderLayer(6, 2, 8, dropout=0, batch_first=True)
    plan = {"linear1": "column", "linear2": "row"}
    script = Script(model, plan, data=torch.randn(12, 5, 6), report=evaluate)
    return script


def checkpointed_whole():
    def wrap():
        forward = script.model.forward
        script.model.forward = lambda words: checkpoint(forward, words, use_reentrant=False)

    script = Script(after=wrap)
    return script


def first_use(mesh, use):
    """The refusal of a wrong plan, when the script does not begin with `forward_backward`."""
    job = job_on(mesh)
    model = elastic.parallelize(Net(), job.mesh, plan=PLAN | {"blocks.*.up": "column"})
    try:
        if use == "evaluate":
            job.evaluate(model, WORDS, squared, micro_batch=2)
        with torch.inference_mode(use == "inference"):
            model(WORDS)
    except elastic.TrainingError as error:
        return str(error)
    return "accepted"


def call_on_own_inputs(mesh):
    job = job_on(mesh)
    model = elastic.parallelize(Recipe().model(), job.mesh)
    with torch.no_grad():
        return [refusal(model, WORDS[:1]), refusal(model, WORDS[job.rank, None])]


def generated(mesh, rank=None):
    """The ranks' texts differ in length."""
    model = Recipe("mixtral", {"output_router_logits": False}).model()
    if mesh:
        job = job_on(mesh)
        elastic.parallelize(model, job.mesh)
        rank = job.rank
    return model.generate(WORDS[rank, None], max_new_tokens=1 + 2 * rank, do_sample=False).tolist()


class ResetThroughData(nn.Linear):
    def reset_parameters(self):
        self.weight.data.fill_(3)
        nn.init.trunc_normal_(self.bias)


INITIALISATIONS = {
    "nn.init": lambda linear: nn.init.zeros_(linear.weight),
    "data": lambda linear: linear.weight.data.mul_(0.1),
    "a row of data": lambda linear: linear.weight.data[0].zero_(),
    "assignment": lambda linear: setattr(linear.weight, "data", torch.zeros(2, 2)),
    "replacement": lambda linear: setattr(linear, "weight", nn.Parameter(torch.zeros(2, 2))),
    "cast": lambda linear: linear.double(),
}


def initialised_in_init(mesh, how):
    job = job_on(mesh)
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(2, 2), ResetThroughData(2, 2))
        INITIALISATIONS[how](model[1])
    return refusal(elastic.parallelize, model, job.mesh) or model[1].weight.tolist()


def changed_after_post_init(mesh, how):
    job = job_on(mesh)
    with torch.device("meta"):
        model = Recipe().model()
        INITIALISATIONS[how](model.model.layers[0].mlp.up_proj)
    return refusal(elastic.parallelize, model, job.mesh)


# FSDP2


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.unused = (nn.Linear(6, 6) for _ in range(3))

    def forward(self, points):
        return self.left(points) if points[0, 0] > 0 else self.right(points)


def branches(are_layers):
    points = torch.randn(12, 6)
    points[:, 0] = torch.tensor([1, 1, -1, -1] * 2 + [1] * 4)
    model = nn.Sequential(Branching(), nn.Linear(6, 1))
    return Script(model, {"0.*" if are_layers else "*": "layer"}, data=points)


# transformers


def recorded(field_name, index):
    def loss_fn(output, batch):
        tensor = output[field_name][index]
        places = torch.arange(tensor.numel()).view(tensor.shape)
        return (tensor * places.sin()).sum().square()

    family = "mixtral" if field_name == "router_logits" else "llama"
    settings = {"attn_implementation": "eager", f"output_{field_name}": True}
    return Script(Recipe(family, settings, "float64").model(), None, loss_fn)


def changed_llama():
    model = Recipe(dtype="float64").model()
    model.model.layers[1].mlp.act_fn = nn.Softmax(-1)
    return Script(model, None, lambda output, batch: squared(output.logits, batch))


def hook_on_sharded_logits():
    model = Recipe(dtype="float64").model()
    model.lm_head.register_forward_hook(lambda _, __, logits: logits / logits.std())
    return Script(model, None, None, [{"input_ids": words} for words in WORDS])


def other_family(name):
    import transformers

    sizes = {"vocab_size": 11, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"bos_token_id": 1, "eos_token_id": 2, "initializer_range": 0.1}
    if name == "gpt2":
        no_dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **no_dropout))
        roles = {"attn.c_attn": "column:3", "mlp.c_fc": "column", "*.c_proj": "row"}
        plan = {f"transformer.h.*.{key}": role for key, role in roles.items()}
        plan["transformer.wte"] = "embedding"
    else:
        sizes |= {"intermediate_size": 8, "num_key_value_heads": 2, "head_dim": 8}
        model = transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**sizes))
        roles = dict.fromkeys(("q", "k", "v", "gate", "up"), "column") | {"o": "row", "down": "row"}
        plan = {f"model.layers.*.*.{key}_proj": role for key, role in roles.items()}
        plan["model.embed_tokens"] = "embedding"
    plan["lm_head"] = "head"
    return Script(model, plan, lambda output, batch: squared(output.logits, batch))


def warnings_of_a_right_plan(mesh, family, technique, **options):
    """The plan is checked, since a hook makes the model an untested one."""
    job = job_on(mesh)
    settings = {"attention_dropout": 0.3} if technique == "dropout" else {}
    dtype = "bfloat16" if technique == "bfloat16" else "float32"
    recipe = Recipe(family, settings, dtype, steps=1, recomputes=technique == "recomputation")
    model = recipe.model()
    model.model.norm.register_forward_hook(lambda *_: None)
    plan = None
    if technique == "lora":
        import peft

        config = peft.LoraConfig(target_modules=["q_proj", "o_proj"], lora_dropout=0.1)
        model = peft.get_peft_model(model, config)
        roles = {"[kv]_proj": "column", "q_proj.base_layer": "column", "q_proj.lora_B.*": "column"}
        roles |= {"o_proj.base_layer": "row", "o_proj.lora_A.*": "row"}
        plan = {f"*.*.*.layers.*.self_attn.{key}": role for key, role in roles.items()}
    model = elastic.parallelize(model, job.mesh, plan=plan, **options)
    optimizer = elastic.ShardedOptimizer(model, torch.optim.SGD(model.parameters()))
    if technique == "compile":
        model = torch.compile(model, backend="eager")
    with (
        mock.patch.object(logging.getLogger("elastic"), "warning") as warning,
        torch.autocast("cpu", enabled=technique == "autocast"),
    ):
        next(steps_of(recipe)).forward_backward(model)
        optimizer.step()
        with torch.no_grad():
            model.eval()(input_ids=WORDS, use_cache=job.mesh.pp * job.mesh.sp == 1)
    return [str(call) for call in warning.call_args_list]


def gradient_on_the_meta_device(mesh):
    job = job_on(mesh)
    with torch.device("meta"):
        model = nn.Linear(2, 4)
    seen = []
    model.bias.register_hook(_without_first_rows)
    model.bias.register_post_accumulate_grad_hook(lambda bias: seen.append(bias is model.bias))
    elastic.parallelize(model, job.mesh)
    model(torch.ones(2)).sum().backward()
    return model.bias.grad.tolist(), seen


def use_of_an_earlier_stages_hidden_states(mesh):
    job = job_on(mesh)
    model = elastic.parallelize(Recipe().model(), job.mesh)
    with torch.no_grad():
        states = model(WORDS, output_hidden_states=True).hidden_states
    uses = (torch.stack, lambda all_states: all_states[0].mean(), sum)
    return len(states), [refusal(use, states) for use in uses]
