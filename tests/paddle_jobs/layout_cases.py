"""What each of four ranks runs in the tests of layouts. Paddle itself does all the cutting."""

import numpy as np
import paddle
import paddle.distributed as dist
from paddle.distributed import Partial, Replicate, Shard, fleet  # noqa: F401

import elastic
from elastic.checkpoint.errors import CheckpointError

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


def start_fleet():
    strategy = fleet.DistributedStrategy()
    strategy.hybrid_configs = {"dp_degree": 2, "mp_degree": 2}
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
