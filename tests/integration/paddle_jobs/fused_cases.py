"""Blocks of fleet's layers, for four ranks to save on one `mp` degree and load on another.

Fleet's layers have no kernels for a CPU. So a rank multiplies by its shards alone, and the terms of
a group's ranks add up to the block's output.
"""

import functools
import itertools
import random
from unittest import mock

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn
from paddle.distributed import fleet
from paddle.nn import functional

import elastic
from elastic.checkpoint.errors import CheckpointError
from elastic.frameworks.paddle.state import layouts

WIDTH = 6
HEADS = 8
HEAD_DIM = 4
INNER = HEADS * HEAD_DIM
# The number of ways for a model of `nn.Linear` layers.
PLAIN = 0


@functools.cache
def group_of(ways):
    groups = [dist.new_group(list(range(first, first + ways))) for first in range(0, 4, ways)]
    return groups[dist.get_rank() // ways]


def column(width, ways, gathers=False):
    if ways == PLAIN:
        return nn.Linear(WIDTH, width)
    return fleet.meta_parallel.ColumnParallelLinear(
        WIDTH, width, has_bias=True, gather_output=gathers, mp_group=group_of(ways)
    )


def row(ways):
    if ways == PLAIN:
        return nn.Linear(INNER, WIDTH, bias_attr=False)
    return fleet.meta_parallel.RowParallelLinear(
        INNER, WIDTH, has_bias=False, input_is_parallel=True, mp_group=group_of(ways)
    )


def heads(states):
    return states.reshape([0, 0, -1, HEAD_DIM])


def attend(query, key, value):
    key = key.repeat_interleave(query.shape[2] // key.shape[2], axis=2)
    value = value.repeat_interleave(query.shape[2] // value.shape[2], axis=2)
    query, key, value = (each.transpose([0, 2, 1, 3]) for each in (query, key, value))
    weights = functional.softmax(paddle.matmul(query, key, transpose_y=True) / 2)
    return (weights @ value).transpose([0, 2, 1, 3]).flatten(2)


def rotated(states):
    first, second = states.chunk(2, -1)
    return paddle.concat([-second, first], -1)


def gated(both):
    gate, up = both.chunk(2, -1)
    return functional.silu(gate) * up


def grouped(qkv):
    quarter = qkv.shape[-1] // 4
    return attend(*map(heads, qkv.split([2 * quarter, quarter, quarter], -1)))


def joined(both):
    first, second = both.chunk(2, -1)
    return paddle.concat([first.tanh(), second.sin()], -1)


# By kind: the columns' widths, and what makes the row's input of their outputs.
KINDS = {
    "mlp": ([INNER], functional.relu),
    "gate and up": ([INNER, INNER], lambda gate, up: gate.tanh() * up),
    "gate_up": ([2 * INNER], gated),
    "swiglu": ([2 * INNER], functional.swiglu),
    "interleaved": ([2 * INNER], lambda both: gated(both.reshape([0, 0, -1, 2])).flatten(2)),
    "q, k and v": (
        [INNER, INNER // 2, INNER // 2],
        lambda q, k, v: attend(rotated(heads(q)), rotated(heads(k)), heads(v)),
    ),
    "qkv": ([3 * INNER], lambda qkv: attend(*map(heads, qkv.chunk(3, -1)))),
    "qkv by reshape": (
        [3 * INNER],
        lambda qkv: attend(*qkv.reshape([0, 0, 3, -1, HEAD_DIM]).unbind(2)),
    ),
    "qkv by head": (
        [3 * INNER],
        lambda qkv: attend(*qkv.reshape([0, 0, -1, 3 * HEAD_DIM]).chunk(3, -1)),
    ),
    "qkv with groups": ([2 * INNER], grouped),
    # Each is as wide as the row.
    "q and kv": ([INNER, INNER], lambda q, kv: attend(heads(q), *map(heads, kv.chunk(2, -1)))),
    "joined": ([INNER], joined),
}


class Block(nn.Layer):
    def __init__(self, kind, ways):
        super().__init__()
        widths, self.mix = KINDS[kind]
        self.columns = nn.LayerList(column(width, ways) for width in widths)
        self.out = row(ways)

    def forward(self, states):
        return self.out(self.mix(*(layer(states) for layer in self.columns)))


class Attention(nn.Layer):
    """It counts its heads, of which a rank of four has one, and needs its caller's arguments."""

    def __init__(self, ways):
        super().__init__()
        self.num_heads = 4 // max(ways, 1)
        self.qkv = column(3 * INNER, ways)
        self.out = row(ways)

    def forward(self, states, rotation):
        qkv = self.qkv(states).reshape([0, 0, 3, self.num_heads, INNER // 4])
        query, key, value = qkv.unbind(2)
        return self.out(attend(query * rotation["cos"], key, value))


class Rotary(nn.Layer):
    def __init__(self, ways):
        super().__init__()
        self.attention = Attention(ways)

    def forward(self, states):
        return self.attention(states, {"cos": paddle.arange(INNER // 4, dtype="float32").cos()})


class NoRow(nn.Layer):
    def __init__(self, ways):
        super().__init__()
        self.both = column(2 * INNER, ways)

    def forward(self, states):
        return gated(self.both(states)).sum(-1)


class NeedsMask(Block):
    """No made-up argument will do."""

    def __init__(self, ways):
        super().__init__("q, k and v", ways)

    def forward(self, states):
        assert states.shape[1] == 3
        return super().forward(states)


class HandMade(nn.Layer):
    """The script shards its weights itself, over fleet's group of two."""

    def __init__(self, parts, ways):
        super().__init__()
        self.mix = gated if parts == 2 else functional.relu
        self.up = nn.Linear(WIDTH, parts * INNER // max(ways, 1))
        self.down = nn.Linear(INNER // max(ways, 1), WIDTH, bias_attr=False)
        for parameter, dim in zip(self.parameters(), (1, 0, 0), strict=True):
            parameter.is_distributed = ways != PLAIN
            parameter.split_axis = dim

    def forward(self, states):
        return self.down(self.mix(self.up(states)))


def build(kind, ways, declared=None):
    special = {
        "rotary": Rotary,
        "no row": NoRow,
        "needs a mask": NeedsMask,
        "hand-made mlp": functools.partial(HandMade, 1),
        "hand-made gate_up": functools.partial(HandMade, 2),
    }
    model = special[kind](ways) if kind in special else Block(kind, ways)
    for name, parameter in model.named_parameters():
        if ratio := (declared or {}).get(name.rpartition(".")[0]):
            parameter.fused_parts = ratio
    return {"model": model, "optimizer": paddle.optimizer.Momentum(0.01, 0.9, model.parameters())}


def term_after_a_step(state):
    """Trains for a step, on a loss that is a sum over the ranks. Returns this rank's next term."""

    def multiply(layer, given):
        return functional.linear(given, layer.weight, layer.bias)

    states = paddle.to_tensor(np.random.default_rng(0).normal(size=(2, 3, WIDTH)), "float32")
    with (
        mock.patch.object(fleet.meta_parallel.ColumnParallelLinear, "forward", multiply),
        mock.patch.object(fleet.meta_parallel.RowParallelLinear, "forward", multiply),
    ):
        state["model"](states).sum().backward()
        state["optimizer"].step()
        state["optimizer"].clear_grad()
        return state["model"](states).flatten().tolist()


def save(path, kind, ways, declared=None):
    """Returns the term that a run which goes on gives next."""
    state = build(kind, ways, declared)
    generator = np.random.default_rng(dist.get_rank() % max(ways, 1))
    for parameter in state["model"].parameters():
        parameter.set_value(generator.normal(0, 0.3, parameter.shape).astype("float32"))
    term_after_a_step(state)
    elastic.checkpoint.save(state, path)
    return term_after_a_step(state)


def load(path, kind, ways, declared=None, **options):
    state = build(kind, ways, declared)
    try:
        elastic.checkpoint.load(path, into=state, **options)
    except CheckpointError as error:
        return str(error)
    return term_after_a_step(state)


def save_with_a_head(path, width, gathers):
    words = fleet.meta_parallel.VocabParallelEmbedding(10, WIDTH, mp_group=group_of(2))
    model = nn.Sequential(words, Block("mlp", 2), column(width, 2, gathers))
    elastic.checkpoint.save(model, path)


class Busy(Block):
    """Changes all that a forward pass may."""

    def __init__(self, communicates):
        super().__init__("gate_up", 2)
        self.communicates = communicates
        self.calls = 0
        self.seen = []
        self.register_buffer("total", paddle.zeros([1]))
        self.register_buffer("cache", paddle.zeros([100_000]))
        self.gain = self.create_parameter([3])
        self.out.register_forward_post_hook(lambda *_: self.seen.append("hook"))

    def forward(self, states):
        self.calls += 1
        self.seen.append(random.random() + np.random.rand())
        self.total.add_(paddle.ones([1]))
        self.cache.add_(paddle.ones([100_000]))
        self.gain.set_value(self.gain + 1)
        # The test plug-in has no random kernels.
        with paddle.device.device("cpu"):
            paddle.rand([1])
        if self.communicates:
            dist.all_reduce(states, group=group_of(2))
        return super().forward(states)


def traces_of_a_trial(communicates):
    """Returns what is not as it was. Only one rank calls it."""
    model = Busy(communicates)

    def everything():
        found = {name: repr(vars(layer)) for name, layer in model.named_sublayers("", True)}
        found |= {name: value.tolist() for name, value in model.state_dict().items()}
        found["paddle"] = [state.__getstate__() for state in paddle.get_rng_state("cpu")]
        return found | {"random": random.getstate(), "numpy": repr(np.random.get_state())}

    before = everything()
    elastic.checkpoint.state.flatten.FlatState(model, dist.get_rank(), 4).describe()
    return [name for name, value in everything().items() if value != before[name]]


def calls_in_a_trial(layers):
    calls = itertools.count()

    class Counted(Block):
        def forward(self, states):
            next(calls)
            return super().forward(states)

    model = nn.Sequential(*(Counted("qkv", 2) for _ in range(layers)))
    for number, layer in enumerate(model):
        layer.layer_idx = number
    elastic.checkpoint.state.flatten.FlatState(model, dist.get_rank(), 4).describe()
    assert all(layouts.parts_of(layer.columns[0].weight) == (1, 1, 1) for layer in model)
    return next(calls)
