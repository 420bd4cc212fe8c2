"""What the ranks of test_saving.py run."""

import copy
import os
import pickle
from unittest import mock

import numpy as np
import paddle

import elastic
from elastic.runtime.export import barrier
from tests.integration.paddle_jobs.parallel import models
from tests.integration.paddle_jobs.parallel.training import Recipe, job_on


class ListedExperts(paddle.nn.LayerList):
    def forward(self, states, chosen, weights):
        raise NotImplementedError("nothing here runs the experts")


def build(recipe, seed=0):
    model = recipe.model(seed)
    if recipe.family == "own":
        model.blocks[0].experts = ListedExperts([paddle.nn.Linear(2, 2) for _ in range(4)])
    model.register_buffer("scale", paddle.rand([]).astype("bfloat16"))
    return model


def cut(mesh, recipe):
    job = job_on(mesh)
    return job, elastic.parallelize(build(recipe), job.mesh, plan=recipe.plan)


def assert_same(found, expected):
    assert list(found) == list(expected)
    for key, value in expected.items():
        assert (found[key].dtype, found[key].shape) == (value.dtype, value.shape), key
        np.testing.assert_array_equal(found[key].numpy(), value.numpy(), err_msg=key)


def ties_in(state_dict):
    firsts = {}
    return [firsts.setdefault(value.data_ptr(), key) for key, value in state_dict.items()]


def gathers_and_loads_the_whole(mesh, recipe):
    job, model = cut(mesh, recipe)
    expected = build(recipe).state_dict()
    whole = job.full_state_dict(model)
    assert_same(whole, expected)
    assert ties_in(whole) == ties_in(expected)
    if job.rank == 0:
        paddle.save(whole, "whole.pdparams")
        assert build(recipe, 1).set_state_dict(paddle.load("whole.pdparams")) == ([], [])

    other = build(recipe, seed=2).state_dict()
    assert model.set_state_dict(other) == ([], [])
    assert_same(whole, expected)
    assert_same(job.full_state_dict(model), other)

    paddle.save(model.state_dict(), f"rank-{job.rank}.pdparams")
    model.set_state_dict({key: value.numpy() for key, value in expected.items()})
    assert_same(job.full_state_dict(model), expected)
    assert model.set_state_dict(paddle.load(f"rank-{job.rank}.pdparams")) == ([], [])
    assert_same(job.full_state_dict(model), other)


def refusal(call):
    try:
        with mock.patch.object(barrier, "longest_timeout", lambda _: 0.05):
            call()
    except (elastic.TrainingError, elastic.checkpoint.CheckpointError) as error:
        return str(error)
    return None


def as_arrays(model):
    return {key: value.numpy() for key, value in model.state_dict().items()}


WAYS_TO_SAVE = {
    "plain": lambda model, path: paddle.save(model.state_dict(), path),
    "nested": lambda model, path: paddle.save({"step": 1, "model": model.state_dict()}, path),
    "arrays": lambda model, path: np.savez(path, **as_arrays(model)),
    "prefixed": lambda model, path: paddle.save(
        {f"model.{key}": value.clone() for key, value in model.state_dict().items()}, path
    ),
    "numbered": lambda model, path: paddle.save(
        {str(number): array for number, array in enumerate(as_arrays(model).values())}, path
    ),
    "transposed": lambda model, path: paddle.save(
        {str(number): array.T for number, array in enumerate(as_arrays(model).values())}, path
    ),
    "wrapped": lambda model, path: paddle.save(paddle.nn.Sequential(model).state_dict(), path),
    "deep copy": lambda model, path: paddle.save(copy.deepcopy(model).state_dict(), path),
    "pickle": lambda model, path: pickle.dumps(as_arrays(model)),
}


def saves_on_rank_0(mesh, recipe, ways):
    """The other ranks are in a collective meanwhile."""
    job, model = cut(mesh, recipe)
    found = []
    for way in ways if job.rank == 0 else ():
        found.append(refusal(lambda way=way: WAYS_TO_SAVE[way](model, "model.pdparams")))
        whole = found[-1].rpartition(" wrote ")[2].removesuffix(".")
        assert_same(paddle.load(whole, keep_name_table=False), build(recipe).state_dict())
    job.mesh.group().barrier()
    return found


def saves_optimizer(mesh, kind, sharded):
    """Returns the refusals of three ways to save only rank 0's part."""
    job, model = cut(mesh, Recipe())
    optimizer = getattr(paddle.optimizer, kind)(parameters=model.parameters())
    if sharded:
        optimizer = elastic.ShardedOptimizer(model, optimizer)
    data = {"dataset": models.Sentences(), "collate": models.pad}
    for step in job.steps(1, global_batch=4, micro_batch=2, **data):
        step.forward_backward(model)
        optimizer.step()

    state = {"model": model, "optimizer": optimizer}
    found = {}
    if job.rank == 0:
        found["alone"] = refusal(lambda: elastic.checkpoint.save(state, "alone", alone=True))
        found["file"] = refusal(lambda: paddle.save(optimizer.state_dict(), "one.pdopt"))
    job.mesh.group().barrier()
    given = state if job.rank == 0 else {"model": model}
    found["lacking"] = refusal(lambda: elastic.checkpoint.save(given, "lacking"))
    paddle.save(optimizer.state_dict(), f"rank-{job.rank}.pdopt")
    optimizer.set_state_dict(paddle.load(f"rank-{job.rank}.pdopt"))
    assert not any(map(os.path.exists, ("alone", "lacking", "one.pdopt")))
    return found
