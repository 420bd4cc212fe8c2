"""What each of four ranks runs in the tests of layouts. Paddle itself does all the cutting."""

from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import Partial, Replicate, Shard, fleet  # noqa: F401

import elastic
from elastic.checkpoint.errors import CheckpointError
from elastic.runtime.export import barrier
from elastic.runtime.recovery.state.rng import RngState
from tests.integration.paddle_jobs import fused_cases  # noqa: F401

MESHES = {
    "line": [0, 1, 2, 3],
    "square": [[0, 1], [2, 3]],
    "turned": [[3, 1], [2, 0]],
    "half": [1, 3],
}


def whole(shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def distributed(values, mesh, placements):
    # The CPU wheel cannot cut a tensor on a custom device.
    with paddle.device.device("cpu"):
        return dist.shard_tensor(
            paddle.to_tensor(values), dist.ProcessMesh(MESHES[mesh]), placements
        )


def save_distributed(path, shape, mesh, placements):
    try:
        elastic.checkpoint.save({"it": distributed(whole(shape), mesh, placements)}, path)
    except CheckpointError as error:
        return str(error)


def loads_as_paddle_cuts(path, shape, mesh, placements):
    tensor = distributed(np.full(shape, -1, np.float32), mesh, placements)
    elastic.checkpoint.load(path, into={"it": tensor})
    if dist.get_rank() not in tensor.process_mesh.process_ids:
        return True
    expected = distributed(whole(shape), mesh, placements)
    return tensor._local_value().tolist() == expected._local_value().tolist()


def start_fleet(axis="mp"):
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 2, f"{axis}_degree": 2}
    fleet.init(is_collective=True, strategy=strategy)


def parallel_layers(group=None):
    layers = fleet.meta_parallel
    return paddle.nn.Sequential(
        layers.VocabParallelEmbedding(8, 4, mp_group=group),
        layers.ColumnParallelLinear(4, 12, has_bias=True, gather_output=False, mp_group=group),
        layers.RowParallelLinear(12, 3, input_is_parallel=True, mp_group=group),
    )


def reload_layers(source, target, is_own_group):
    """What this rank holds of each parameter."""
    model = parallel_layers(dist.new_group([0, 1, 2, 3]) if is_own_group else None)
    elastic.checkpoint.load(source, into={"model": model})
    elastic.checkpoint.save({"model": model}, target)
    return {name: parameter.tolist() for name, parameter in model.named_parameters()}


def save_without_split_axis(path):
    del (weight := parallel_layers()[1].weight).split_axis
    try:
        elastic.checkpoint.save({"it": weight}, path)
    except CheckpointError as error:
        return str(error)


class Gated(paddle.nn.Layer):
    """Each rank halves the output of one column. With 1 way, it is one process's model.

    It has no `forward`, so no trial can find that out.
    """

    def __init__(self, ways, parts=None):
        super().__init__()
        layers = fleet.meta_parallel
        self.ways = ways
        if ways == 1:
            self.gate_up = paddle.nn.Linear(4, 16)
            self.down = paddle.nn.Linear(8, 3)
            return
        group = dist.new_group([0, 1, 2, 3]) if ways == 4 else None
        self.gate_up = layers.ColumnParallelLinear(
            4, 16, has_bias=True, gather_output=False, mp_group=group
        )
        self.down = layers.RowParallelLinear(8, 3, input_is_parallel=True, mp_group=group)
        if parts:
            self.gate_up.weight.fused_parts = parts
            self.gate_up.bias.fused_parts = parts

    def own_term(self):
        """This rank's term of the output for one input. Those of `ways` ranks add up to it."""
        hidden = whole((4,)) @ self.gate_up.weight.numpy() + self.gate_up.bias.numpy()
        gate, up = np.split(hidden, 2)
        return ((np.tanh(gate) * up) @ self.down.weight.numpy()).tolist()


def save_gated(path, ways, parts=None, as_state_dict=False):
    model = Gated(ways, parts)
    random = np.random.default_rng(dist.get_rank() % ways)
    for parameter in (model.gate_up.weight, model.gate_up.bias, model.down.weight):
        parameter.set_value(random.normal(0, 0.3, parameter.shape).astype("float32"))
    elastic.checkpoint.save(model.state_dict() if as_state_dict else model, path)
    return model.own_term()


def load_gated(path, ways, parts=None):
    model = Gated(ways, parts)
    try:
        elastic.checkpoint.load(path, into=model)
    except CheckpointError as error:
        return str(error)
    return model.own_term()


def gather_gated(folder, parts):
    """Returns the output of one process that has the gathered weights."""
    job = elastic.init(framework="paddle")
    model = Gated(2, parts)
    elastic.checkpoint.load(folder, into=model)
    plain = Gated(1)
    try:
        plain.set_state_dict(job.full_state_dict(model))
    except elastic.TrainingError as error:
        return str(error)
    return plain.own_term()


def draws_across_a_restart(seed_after):
    """Returns the second draw from fleet's tracker, and the first after a restore from there."""
    tracker = fleet.meta_parallel.get_rng_state_tracker()
    of_fleet = dict(vars(tracker))

    def draw():
        with tracker.rng_state("local seed"):
            return paddle.rand([2]).tolist()

    # The test plug-in has no random kernels.
    with paddle.device.device("cpu"):
        tracker.reset()
        tracker.add("local seed", 7)
        draw()
        saved = RngState("cpu").dump()
        undisturbed = draw()
        tracker.reset()
        tracker.add("local seed", seed_after)
        RngState("cpu").load(saved)
        resumed = draw()
    vars(tracker).update(of_fleet)
    return undisturbed, resumed


def draws_after_two_restarts():
    """Returns step 0's draw, one after loading another seed's state, and the next one twice."""
    tracker = fleet.meta_parallel.get_rng_state_tracker()
    of_fleet = dict(vars(tracker))

    def start(seed, saved=None):
        tracker.reset()
        tracker.add("local seed", seed)
        if saved:
            RngState("cpu").load(saved, step=5)

    def draw():
        with tracker.rng_state("local seed"):
            return paddle.rand([2]).tolist()

    with paddle.device.device("cpu"):
        start(7)
        of_other = RngState("cpu").dump()
        start(8)
        draws = [draw()]
        start(8, of_other)
        draws.append(draw())
        own = RngState("cpu").dump()
        draws.append(draw())
        start(8, own)
        draws.append(draw())
    vars(tracker).update(of_fleet)
    return draws


def restores_fleets_own_generator():
    """Returns whether the generator that `fleet.init` has made on the device is saved."""
    state = RngState(elastic.init(framework="paddle").device)
    saved = state.dump()
    state.load(saved)
    return b"model_parallel_rng" in saved and state.dump() == saved


def saves_fleets_model(folder, has_stages):
    """Returns rank 0's refusals to save its part, and the shapes of what it wrote instead."""
    job = elastic.init(framework="paddle")
    model = parallel_layers()
    if has_stages:
        linears = [fleet.meta_parallel.LayerDesc(paddle.nn.Linear, 3, 3) for _ in range(4)]
        model = fleet.meta_parallel.PipelineLayer(linears, num_stages=2)
    job.steps(0, {"model": model})
    if job.rank < 2:
        paddle.save(model.state_dict(), f"{folder}/part-{job.rank}.pdparams")
    refusals = []
    renamed = {f"model.{key}": value.numpy() for key, value in model.state_dict().items()}
    for state_dict in (model.state_dict(), renamed) if job.rank == 0 else ():
        try:
            with mock.patch.object(barrier, "longest_timeout", lambda _: 0.05):
                paddle.save(state_dict, f"{folder}/model.pdparams")
        except elastic.TrainingError as error:
            refusals.append(str(error))
    job.mesh.group().barrier()
    instead = paddle.load(f"{folder}/model.whole.pdparams")
    gathered = job.full_state_dict(model)
    assert {key: value.tolist() for key, value in gathered.items()} == {
        key: value.tolist() for key, value in instead.items()
    }
    return refusals, {key: value.shape for key, value in instead.items()}
