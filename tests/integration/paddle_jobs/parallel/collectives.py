"""Each differentiable collective on this rank, beside plain Paddle with every rank's tensors."""

import numpy as np
import paddle

from elastic.frameworks.paddle.parallel.comm import AxisComm, SequenceAxisComm
from tests.integration.paddle_jobs.parallel.training import job_on

MESH = "tp=4"
RANKS = range(4)
# The rows that each rank gives to each. Rank 2 gives none, and rank 3 takes none.
GIVEN = [[1, 3, 2, 0], [0, 0, 1, 0], [0, 0, 0, 0], [2, 1, 0, 0]]


def drawn(shape, *seed):
    values = np.random.default_rng(seed).normal(size=shape)
    return paddle.to_tensor(values, "float64", stop_gradient=False)


def loss_of(output, user):
    """Ranks that use an output alike are one user, and its loss counts once."""
    return (output * drawn(output.shape, 1, user).detach()).sum()


def fan_out(group):
    own = drawn([3, 2], 0)
    whole = drawn([3, 2], 0)
    loss_of(AxisComm(group).fan_out(own), group.rank).backward()
    sum(loss_of(whole, rank) for rank in RANKS).backward()
    return own, whole


def summed(group):
    own = drawn([3, 2], 0, group.rank)
    terms = [drawn([3, 2], 0, rank) for rank in RANKS]
    loss_of(AxisComm(group).sum(own), 0).backward()
    loss_of(sum(terms), 0).backward()
    return own, terms[group.rank]


def gather(group, lengths, dim):
    return _gather(AxisComm(group), lengths, dim, users=[0, 0, 0, 0])


def gather_sequence(group, lengths, dim):
    return _gather(SequenceAxisComm(group), lengths, dim, users=RANKS)


def _gather(axis, lengths, dim, users):
    shapes = [[3, 2, 2] for _ in RANKS]
    for shape, length in zip(shapes, lengths, strict=True):
        shape[dim] = length
    own = drawn(shapes[axis.rank], 0, axis.rank)
    parts = [drawn(shapes[r], 0, r) for r in RANKS]
    loss_of(axis.gather(own, dim, sum(lengths)), users[axis.rank]).backward()
    sum(loss_of(paddle.concat(parts, dim), user) for user in set(users)).backward()
    return own, parts[axis.rank]


def exchange(group):
    rank = group.rank
    starts = np.cumsum(GIVEN, axis=1) - GIVEN
    own = drawn([sum(GIVEN[rank]), 2], 0, rank)
    rows = [drawn([sum(GIVEN[r]), 2], 0, r) for r in RANKS]
    taken = [given[rank] for given in GIVEN]
    loss_of(AxisComm(group).exchange(own, taken, GIVEN[rank]), rank).backward()
    for taker in RANKS:
        runs = [(giver, starts[giver][taker], GIVEN[giver][taker]) for giver in RANKS]
        if received := [rows[giver][start : start + n] for giver, start, n in runs if n]:
            loss_of(paddle.concat(received), taker).backward()
    return own, rows[rank]


def gradients(collective, *arguments):
    """This rank's, flat, and what one process has in its place."""
    own, alone = collective(job_on(MESH).mesh.group("tp"), *arguments)
    return [tensor.grad.flatten().tolist() if tensor.size else [] for tensor in (own, alone)]
