"""What each rank runs in the tests that are not a plain training."""

import copy
from functools import partial
from math import prod

import numpy as np
import paddle
from paddle import nn

import elastic
from tests.integration.paddle_jobs.parallel import models
from tests.integration.paddle_jobs.parallel.training import (
    Recipe,
    adamw,
    job_on,
    state_on,
    steps_of,
)

WORDS = [[3, 60, 0, 31, 30, 40, 7]]


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except elastic.TrainingError as error:
        return str(error)


def elements(model):
    return sum(prod(parameter.shape) for parameter in model.parameters())


def evaluated(mesh, recipe):
    """The loss and the logits, from a model that is called directly."""
    model = state_on(mesh, recipe)["model"] if mesh else recipe.model()
    words = paddle.to_tensor(WORDS)
    with paddle.no_grad():
        loss, logits = model(words, labels=words)
    return [loss.item(), *logits.flatten().tolist()]


def with_its_own_loop(mesh, save):
    """The script calls backward, and has a plain optimizer. With no mesh, it is plain Paddle."""
    job = mesh and job_on(mesh)
    recipe = Recipe("own", dtype="float64")
    model = recipe.model()
    words = paddle.to_tensor(WORDS)
    if job:
        elastic.parallelize(model, job.mesh, plan=recipe.plan)
    optimizer, _ = adamw(model)
    for _ in range(2):
        model(words, words)[0].backward()
        optimizer.step()
        optimizer.clear_grad()
    if job:
        return elastic.checkpoint.save({"model": copy.deepcopy(model)}, save)
    return {name: tensor.numpy() for name, tensor in model.state_dict().items()}


def dropout_masks(mesh):
    """Of each layer: between a column and its row, and after them."""
    recipe = Recipe("own", {"dropout": 0.5}, global_batch=2, steps=1)
    model = state_on(mesh, recipe)["model"]
    masks = {"inner": [], "outer": []}

    def note(seen, layer, arguments, output):
        seen.append(str((output == 0).flatten()[:64].tolist()))

    for name, layer in model.named_sublayers():
        if isinstance(layer, nn.Dropout):
            seen = masks[name.rpartition(".")[2].removesuffix("_dropout")]
            layer.register_forward_post_hook(partial(note, seen))
    next(steps_of(recipe)).forward_backward(model)
    return masks


def norm_with_dropout(mesh, reentrant):
    recipe = Recipe("own", {"dropout": 0.5, "reentrant": reentrant}, global_batch=2, steps=1)
    model, optimizer, _ = state_on(mesh, recipe).values()
    next(steps_of(recipe)).forward_backward(model)
    optimizer.step()
    return optimizer.grad_norm


def order_of_passes(mesh):
    recipe = Recipe(settings={"num_hidden_layers": 4}, global_batch=5, micro_batch=1)
    seen = []
    model = state_on(mesh, recipe)["model"]

    def note(layer, arguments, output):
        seen.append("F")
        output.register_hook(lambda _: seen.append("B"))

    next(layer for layer in model.llama.layers if hasattr(layer, "mlp")).register_forward_post_hook(
        note
    )
    next(steps_of(recipe)).forward_backward(model)
    return "".join(seen)


def widths_of_logits(mesh, family):
    """The length of a sequence, and then the tokens and the words that this rank scores."""
    recipe = Recipe(family, global_batch=1, micro_batch=1)
    seen = []
    model = state_on(mesh, recipe)["model"]
    words, head = (
        (model.words, model.head) if family == "own" else (model.llama.embed_tokens, model.lm_head)
    )
    words.register_forward_post_hook(lambda _, __, output: seen.append(output.shape[1]))
    head.register_forward_post_hook(lambda _, __, output: seen.extend(output.shape[1:]))
    next(steps_of(recipe)).forward_backward(model)
    return seen


def pretrained_and_generated(mesh, folder):
    """With no mesh, PaddleNLP saves the model."""
    if job := mesh and job_on(mesh):
        with paddle.LazyGuard():
            model = models.of_paddlenlp()
        elastic.parallelize(model, job.mesh, weights=folder)
    else:
        model = Recipe("paddlenlp").model()
        model.save_pretrained(folder, safe_serialization=True)
    model.eval()
    how = {"decode_strategy": "greedy_search"}
    words = paddle.to_tensor(WORDS)
    mask = paddle.ones([1, 7], "int64")
    return model.generate(words, attention_mask=mask, max_new_tokens=5, **how)[0][0].tolist()


def built_lazily(mesh, recipe, save, **options):
    """Returns the share of the weights that this rank holds."""
    job = job_on(mesh)
    with paddle.LazyGuard():
        model = recipe.model(seed=job.rank)
    whole = elements(model)
    elastic.parallelize(model, job.mesh, plan=recipe.plan, **options)
    elastic.checkpoint.save({"model": model}, save)
    return elements(model) / whole


def experts_with_capacity(mesh, capacity):
    """Each of four tokens wants expert 3 first, and then the expert of its own number."""
    job = job_on(mesh)
    model = nn.LayerDict({"experts": models.StackedExperts()})
    powers = np.eye(32, dtype="float32") * np.float32([1, 10, 100, 1000])[:, None, None]
    model["experts"].weight.set_value(powers)
    elastic.parallelize(model, job.mesh, plan={"experts": "experts"}, expert_capacity=capacity)
    chosen = paddle.to_tensor([[3, 0], [3, 1], [3, 2], [3, 0]])
    return model["experts"](paddle.ones([4, 32]), chosen, paddle.ones([4, 2]))[:, 0].tolist()


def experts_that_nobody_chose(mesh):
    """All tokens go to expert 0. Returns their gradient, and the experts that have one."""
    job = job_on(mesh)
    recipe = Recipe(settings={"num_experts": 4, "num_experts_per_tok": 1})
    model = recipe.model().llama.layers[0].mlp
    model.gate.weight.set_value(np.tile(np.float32([1, 0, 0, 0]), (32, 1)))
    elastic.parallelize(model, job.mesh, plan={"experts": "experts"})
    (states := paddle.ones([1, 3, 32])).stop_gradient = False
    model(states).sum().backward()
    used = {
        name[0]
        for name, parameter in model.experts.named_parameters()
        if parameter.grad is not None
    }
    return states.grad.flatten().tolist(), sorted(used)


class Skipping(nn.Layer):
    def __init__(self):
        super().__init__()
        # With two, the second stage would find all that it needs in the batch.
        self.layers = nn.LayerList([nn.Linear(4, 4) for _ in range(4)])

    def forward(self, points):
        for layer in self.layers:
            points = points + layer(points)
        return points


def with_a_path_around_the_layers(mesh):
    job = job_on(mesh)
    model = elastic.parallelize(Skipping(), job.mesh, plan={"layers.*": "layer"})
    step = next(job.steps(1, dataset=np.ones((2, 4), "float32"), global_batch=2, micro_batch=2))
    step.forward_backward(model, lambda output, _: output.mean())


def changed(model, name, value):
    path, _, last = name.rpartition(".")
    target = model
    for step in filter(None, path.split(".")):
        target = getattr(target, step)
    setattr(target, last, value)
    return model
