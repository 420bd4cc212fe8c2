"""The cases of the conformance suite, which every rank runs.

All ranks draw everybody's data from one seed, so each can work out with NumPy what it must get.
What differs between frameworks is in the module that `TEST_TENSORS` names.
"""

import functools
import hashlib
import importlib
import itertools
import os
import random
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import ml_dtypes
import numpy as np

from elastic import dtypes
from elastic.collectives.errors import (
    AbortedError,
    CallMismatchError,
    CollectiveError,
    CollectiveTimeoutError,
)
from elastic.collectives.group import Message
from elastic.collectives.world import World
from elastic.concurrency.backoff import wait_until
from elastic.mesh import Mesh

RANK = int(os.environ.get("RANK", 0))
SIZE = int(os.environ.get("WORLD_SIZE", 1))
TIMEOUT = int(os.environ.get("TEST_DEADLINE", 120)) / 2
framework = importlib.import_module(os.environ["TEST_TENSORS"])
DTYPES = framework.DTYPES
FLOAT32 = dtypes.BY_NAME["float32"]
INT64 = dtypes.BY_NAME["int64"]
UFUNCS = {
    "sum": np.add,
    "avg": np.add,
    "product": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
REDUCING = ("all_reduce", "reduce", "reduce_scatter")
MOVING = ("broadcast", "all_gather", "gather", "scatter", "all_to_all")
SHAPES = [(), (1,), (7,), (3, 5), (2, 3, 4), (1031,)]
EMPTY = [(0,), (3, 0)]
LAYOUTS = ["plain", "offset", "strided", "transposed"]


def make_world(backend, device, mesh=None, timeout=TIMEOUT):
    """`gloo-as-nccl` is gloo, composing and refusing whatever NCCL would."""
    backend, _, model = backend.partition("-as-")
    framework.imitate(backend, model or backend)
    store = framework.job_store()
    return World(store, RANK, mesh or Mesh(dp=SIZE), backend, device, framework.NAME, timeout)


def run(case, backend, device):
    """For the test: what went wrong, or what the case returns."""
    # Ranks share a device that has an index already.
    if device != "cpu" and ":" not in device:
        device = f"{device}:{os.environ['LOCAL_RANK']}"
    world = None
    try:
        world = make_world(backend, device, Mesh(dp=2, tp=2) if SIZE == 4 else None)
        result = (globals().get(case) or getattr(framework, case))(world, device)
        world.close()
        return {"result": result}
    except Exception:
        if world:
            world.abort("a case has failed")
        return {"failure": traceback.format_exc()}


def ops_for(dtype):
    if dtype.numpy.kind == "c":
        return ["sum", "avg", "product"]
    shared = ["sum", "product", "min", "max"]
    return [*shared, "avg"] if dtype.is_floating else [*shared, "and", "or", "xor"]


def reduced(terms, op):
    dtype = terms[0].dtype
    is_narrow = dtypes.BY_NUMPY[dtype].is_floating and dtype.itemsize < 4
    with np.errstate(all="ignore"):
        total = functools.reduce(
            UFUNCS[op], [term.astype(np.float32) if is_narrow else term for term in terms]
        )
        return np.asarray(total / len(terms) if op == "avg" else total).astype(dtype)


def tensor_of(values, device, dtype=np.float32):
    return framework.tensor(np.array(values, dtype), device, "plain")


def raised(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except (CollectiveError, TypeError, ValueError) as error:
        return error
    raise AssertionError("the call did not raise")


class Envelope(NamedTuple):
    sender: int
    receiver: int
    tag: int
    array: np.ndarray


class Cases:
    """Each operation makes its call, and returns what waits for it and checks the outcome."""

    def __init__(self, group, device, seed, shapes=SHAPES + EMPTY, layouts=LAYOUTS):
        self.group = group
        self.device = device
        self.shapes = shapes
        self.layouts = layouts
        self.rank = group.rank
        self.ranks = range(group.size)
        self.values = np.random.default_rng([seed, *group.ranks])
        self.shared = random.Random(seed)
        # Ranks need not agree on options their tensors lie in memory.
        self.own = random.Random(f"{seed} {self.rank}")

    def draw(self, dtype, shape, op=None):
        """For a reduction, numbers whose sums and products are exact in float32 in any order."""
        integers = functools.partial(self.values.integers, size=shape)
        if dtype.name == "bool":
            return np.asarray(integers(0, 2), bool)
        if op is None or dtype.numpy.kind in "iu":
            data = bytearray(self.values.bytes(int(np.prod(shape)) * dtype.size))
            return np.frombuffer(data, dtype.numpy).reshape(shape)
        if dtype.numpy.kind == "c":
            return np.asarray(integers(-9, 10) + 1j * integers(-9, 10), dtype.numpy)
        if dtype.name == "float8_e8m0fnu":
            return np.asarray(2.0 ** integers(-4, 5)).astype(dtype.numpy)
        # Their partial sums do not fit a narrow type, and their totals stay finite in float8.
        drawn = integers(-7, 8) / 2 if op == "product" else integers(-3000, 3000) / 64
        return np.asarray(drawn, np.float32).astype(dtype.numpy)

    def tensor(self, array, layout=None):
        return framework.tensor(array, self.device, layout or self.own.choice(self.layouts))

    def tensors(self, arrays):
        """Half the time, they are parts of one buffer."""
        if self.own.random() < 0.5:
            return [self.tensor(array) for array in arrays]
        whole = self.tensor(np.concatenate([array.reshape(-1) for array in arrays]), "offset")
        return framework.split(whole, [array.shape for array in arrays])

    def parts(self, dtype, op=None, shapes=None):
        return [self.draw(dtype, shape, op) for shape in shapes or self.part_shapes()]

    def part_shapes(self):
        """Half the time, they are uneven."""
        if self.shared.random() < 0.5:
            return [self.shared.choice(self.shapes)] * len(self.ranks)
        return [self.shared.choice(self.shapes) for _ in self.ranks]

    def checker(self, work, tensors, arrays, op=None):
        call = self.group.recent_calls()[-1]

        def check():
            work.result()
            assert work.done(), call
            for tensor, expected in zip(tensors, arrays, strict=True):
                found = framework.numbers(tensor)
                if op is None:
                    is_right = found.tobytes() == expected.tobytes()
                elif op == "avg" and expected.itemsize >= 4:
                    # Dividing by three is not the same as multiplying by a third.
                    is_right = np.allclose(found, expected, 2 * np.finfo(found.dtype).eps, 0)
                else:
                    is_right = np.array_equal(found, expected, equal_nan=True)
                assert is_right, f"{call} gave\n{found}\nand not\n{expected}"

        return check

    def start(self, name, dtype, op=None, blocking=True):
        arguments = [dtype, op] if op else [dtype]
        return getattr(self, name)(*arguments, blocking=blocking)

    def start_any(self, blocking=True):
        name = self.shared.choice(REDUCING + MOVING)
        dtype = self.shared.choice(DTYPES)
        op = self.shared.choice(ops_for(dtype)) if name in REDUCING else None
        return self.start(name, dtype, op, blocking)

    def terms(self, dtype, op):
        return self.parts(dtype, op, [self.shared.choice(self.shapes)] * len(self.ranks))

    def all_reduce(self, dtype, op, **options):
        terms = self.terms(dtype, op)
        tensor = self.tensor(terms[self.rank])
        work = self.group.all_reduce(tensor, op, **options)
        return self.checker(work, [tensor], [reduced(terms, op)], op)

    def reduce(self, dtype, op, **options):
        terms = self.terms(dtype, op)
        root = self.shared.choice(self.ranks)
        tensor = self.tensor(terms[self.rank])
        work = self.group.reduce(tensor, root, op, **options)
        if self.rank == root:
            return self.checker(work, [tensor], [reduced(terms, op)], op)
        return self.checker(work, [tensor], [terms[self.rank]])

    def reduce_scatter(self, dtype, op, **options):
        shapes = self.part_shapes()
        parts = [self.parts(dtype, op, shapes) for _ in self.ranks]
        junk = self.parts(dtype, op, shapes)
        inputs = self.tensors(parts[self.rank])
        output = self.tensor(junk[self.rank])
        work = self.group.reduce_scatter(output, inputs, op, **options)
        total = reduced([theirs[self.rank] for theirs in parts], op)
        return self.checker(work, [output, *inputs], [total, *parts[self.rank]], op)

    def broadcast(self, dtype, **options):
        terms = self.terms(dtype, None)
        root = self.shared.choice(self.ranks)
        tensor = self.tensor(terms[self.rank])
        work = self.group.broadcast(tensor, root, **options)
        return self.checker(work, [tensor], [terms[root]])

    def all_gather(self, dtype, **options):
        shapes = self.part_shapes()
        parts = self.parts(dtype, None, shapes)
        outputs = self.tensors(self.parts(dtype, None, shapes))
        own = self.tensor(parts[self.rank])
        work = self.group.all_gather(outputs, own, **options)
        return self.checker(work, [own, *outputs], [parts[self.rank], *parts])

    def gather(self, dtype, **options):
        shapes = self.part_shapes()
        root = self.shared.choice(self.ranks)
        parts = self.parts(dtype, None, shapes)
        junk = self.parts(dtype, None, shapes)
        outputs = self.tensors(junk) if self.rank == root else []
        own = self.tensor(parts[self.rank])
        work = self.group.gather(outputs, own, root, **options)
        return self.checker(work, [own, *outputs], [parts[self.rank], *parts[: len(outputs)]])

    def scatter(self, dtype, **options):
        shapes = self.part_shapes()
        root = self.shared.choice(self.ranks)
        parts = self.parts(dtype, None, shapes)
        junk = self.parts(dtype, None, shapes)
        inputs = self.tensors(parts) if self.rank == root else []
        own = self.tensor(junk[self.rank])
        work = self.group.scatter(own, inputs, root, **options)
        return self.checker(work, [own, *inputs], [parts[self.rank], *parts[: len(inputs)]])

    def all_to_all(self, dtype, **options):
        parts = [self.parts(dtype) for _ in self.ranks]
        sent_values = parts[self.rank]
        received_values = [theirs[self.rank] for theirs in parts]
        inputs = self.tensors(sent_values)
        outputs = self.tensors([np.zeros_like(part) for part in received_values])
        work = self.group.all_to_all(outputs, inputs, **options)
        return self.checker(work, outputs + inputs, received_values + sent_values)

    def exchange(self, dtype, tags, **options):
        """Everyone to everyone and to itself. Only the order within a tag is kept."""
        envelopes = [
            Envelope(sender, receiver, tag, self.draw(dtype, self.shared.choice(self.shapes)))
            for sender, receiver, tag in itertools.product(self.ranks, self.ranks, tags)
        ]
        sends = [
            Message(self.tensor(array), receiver, tag)
            for sender, receiver, tag, array in envelopes
            if sender == self.rank
        ]
        order = {tag: self.own.random() for tag in tags}
        incoming = [envelope for envelope in envelopes if envelope.receiver == self.rank]
        incoming.sort(key=lambda envelope: order[envelope.tag])
        receives = [
            Message(self.tensor(np.zeros_like(array)), sender, tag)
            for sender, _, tag, array in incoming
        ]
        works = self.group.exchange(sends, receives, **options)

        def check():
            senders = [work.result() for work in works][len(sends) :]
            assert senders == [message.peer for message in receives]
            tensors = [message.tensor for message in receives]
            self.checker(works[-1], tensors, [envelope.array for envelope in incoming])()

        return check


def every_reduction_of_every_dtype(world, device):
    cases = Cases(world.along(), device, 1, SHAPES[2:])
    for dtype, name in itertools.product(DTYPES, REDUCING):
        for op in ops_for(dtype):
            cases.start(name, dtype, op)()


def every_dtype_moves_bit_for_bit(world, device):
    cases = Cases(world.along(), device, 2)
    for dtype, name in itertools.product(DTYPES, MOVING):
        cases.start(name, dtype)()


def empty_and_single_elements(world, device):
    for shapes in (EMPTY, [*EMPTY, (), (1,)]):
        cases = Cases(world.along(), device, 3, shapes)
        for dtype in map(dtypes.BY_NAME.get, ("bfloat16", framework.UNSIGNED, "complex64")):
            for name in MOVING:
                cases.start(name, dtype)()
            for name, op in itertools.product(REDUCING, ops_for(dtype)[-2:]):
                cases.start(name, dtype, op)()


def megabytes(world, device):
    whole = Cases(world.along(), device, 4, [(1201, 1013)])
    parts = Cases(world.along(), device, 4, [(601, 499), (270_001,), (5,)])
    bfloat16 = dtypes.BY_NAME["bfloat16"]
    whole.all_reduce(FLOAT32, "sum")()
    whole.all_reduce(bfloat16, "sum")()
    whole.reduce(dtypes.BY_NAME["int32"], "xor")()
    whole.broadcast(FLOAT32)()
    parts.reduce_scatter(FLOAT32, "max")()
    parts.reduce_scatter(bfloat16, "avg")()
    for name in MOVING[1:]:
        parts.start(name, INT64)()
    parts.exchange(FLOAT32, [1, 2])()


def a_nan_wins_and_infinities_compare(world, device):
    cases = Cases(world.along(), device, 5)
    special = [np.nan, -np.nan, np.inf, -np.inf, -2, 3]
    for name, op in itertools.product(("bfloat16", "float32", "float64"), ("min", "max", "sum")):
        terms = cases.values.choice(special, (SIZE, 200), p=[0.05, 0.05, 0.1, 0.1, 0.35, 0.35])
        terms = terms.astype(dtypes.BY_NAME[name].numpy)
        tensor = cases.tensor(terms[RANK])
        work = cases.group.all_reduce(tensor, op)
        cases.checker(work, [tensor], [reduced(terms, op)], op)()


def in_place(world, device):
    group = world.along()
    whole = tensor_of([RANK + 1] * 3 * SIZE, device)
    parts = framework.split(whole, [(3,)] * SIZE)
    group.all_gather(parts, parts[RANK])
    assert whole.tolist() == [rank + 1 for rank in range(SIZE) for _ in range(3)]
    group.reduce_scatter(parts[RANK], parts)
    assert parts[RANK].tolist() == [SIZE * (RANK + 1)] * 3


def calls_under_way_together(world, device):
    cases = Cases(world.along(), device, 6)
    checks = [cases.start_any(blocking=turn % 7 == 6) for turn in range(30)]
    checks += [
        cases.exchange(INT64, [0], blocking=False),
        cases.group.barrier(blocking=False).result,
    ]
    cases.own.shuffle(checks)
    for check in checks:
        check()


def a_call_does_not_wait_for_a_late_rank(world, device):
    """The last rank comes only when the others are back from starting their calls."""
    group = world.along()
    tensor = tensor_of([1] * 3, device)
    group.connect()
    side = world.host_group(range(SIZE), "side")
    is_late = RANK == SIZE - 1
    if is_late:
        side.barrier()
    works = [group.barrier(blocking=False), group.all_reduce(tensor, blocking=False)]
    if not is_late:
        assert not any(work.done() for work in works)
        side.barrier()
    assert wait_until(lambda: all(work.done() for work in works), TIMEOUT)
    works[1].result()
    assert tensor.tolist() == [SIZE] * 3


def messages_find_their_tags(world, device):
    cases = Cases(world.along(), device, 7)
    cases.exchange(FLOAT32, [0, 5, 0, -1, 2**63 - 1, 5, -(2**63)])()
    for name in ("bool", framework.UNSIGNED, "float8_e5m2", "complex128"):
        cases.exchange(dtypes.BY_NAME[name], [1, 2])()


def a_message_needs_only_its_two_ranks(world, device):
    if RANK < 2 <= SIZE:
        group = world.group(range(SIZE), "that the others never make", purpose="unmade")
        peer = 1 - RANK
        sent_values = tensor_of([RANK] * 3, device)
        received_values = tensor_of([-1] * 3, device)
        sent = group.send(sent_values, peer, blocking=False)
        assert group.receive(received_values, peer).result() == peer
        sent.result()
        assert received_values.tolist() == [peer] * 3


def receive_from_anyone(world, device):
    group = world.along()
    tensor = tensor_of([RANK], device)
    senders = []
    if RANK == 0:
        for _ in range(1, SIZE):
            senders.append(group.receive(tensor, None, 3).result())
            assert tensor.item() == senders[-1]
        assert sorted(senders) == list(range(1, SIZE))
    else:
        group.send(tensor, 0, 3)
    group.barrier()
    # Whatever is still listening must not take, or hold up, what comes next.
    Cases(group, device, 8).exchange(INT64, [3])()


def hash_of_rounded_sums(world, device):
    group = world.along()
    values = np.random.default_rng(9)
    digest = hashlib.sha256()
    for name, count in itertools.product(("float32", "bfloat16"), (99, 9999, 300_001)):
        dtype = dtypes.BY_NAME[name].numpy
        terms = values.standard_normal((SIZE, count), np.float32).astype(dtype)
        tensor = tensor_of(terms[RANK], device, dtype)
        group.all_reduce(tensor)
        found = framework.numbers(tensor)
        exact = terms.astype(float).sum(0)
        assert np.allclose(found.astype(float), exact, float(ml_dtypes.finfo(dtype).eps), 1e-5)
        digest.update(found.tobytes())
    return digest.hexdigest()


def groups_along_axes(world, device):
    members = []
    for axes in (["tp"], ["dp"], ["pp"], ["dp", "tp"]):
        group = world.along(*axes)
        ranks = tensor_of([-1] * group.size, device, np.int64)
        parts = framework.split(ranks, [()] * group.size)
        group.all_gather(parts, tensor_of(RANK, device, np.int64))
        members.append(ranks.tolist())
        cases = Cases(group, device, 10)
        for _ in range(8):
            cases.start_any()()
    return members


def overlapping_groups_on_threads(world, device):
    def work_in(ranks):
        cases = Cases(world.group(ranks, "overlap"), device, 11)
        for turn in range(12):
            cases.start_any(blocking=turn % 2 == 0)()
        cases.exchange(INT64, [0])()

    everyone = tuple(range(SIZE))
    memberships = {everyone, everyone[::-1], everyone[1:], everyone[:-1], everyone[::2]}
    mine = sorted(ranks for ranks in memberships if RANK in ranks)
    for ranks in mine:
        world.group(ranks, "overlap").connect()
    random.Random(RANK).shuffle(mine)
    with ThreadPoolExecutor(len(mine)) as threads:
        list(threads.map(work_in, mine))


def abort_ends_calls_now_and_later(world, device):
    """Rank 0 waits for ranks that never come: in a group that has worked, and in a new one."""
    used, new = (make_world(world.backend, device).along() for _ in range(2))
    Cases(used, device, 12).exchange(INT64, [0])()
    used.barrier()
    world.host_group(range(SIZE), "side").barrier()
    if RANK == 0 and SIZE > 1:
        waits = {used: used.barrier(blocking=False).result, new: new.barrier}
        for group, wait in waits.items():
            receive = group.receive(tensor_of([0], device), 1, blocking=False)
            aborting = threading.Timer(0.05, group.abort, ["enough"])
            aborting.start()
            for error in map(raised, [wait, receive.result, group.barrier]):
                assert (type(error), error.ranks) == (AbortedError, (0,)), error
                assert "rank 0 has aborted the group: enough" in str(error)
            aborting.join()
    world.host_group(range(SIZE), "side").barrier()
    used.close()
    new.close()


def close_lets_calls_finish(world, device):
    group = world.group(range(SIZE), "closing")
    check = Cases(group, device, 13, [(50_000,)]).all_reduce(FLOAT32, "sum", blocking=False)
    group.close()
    check()
    assert "group closing has been closed" in str(raised(group.barrier))


def a_bad_call_leaves_the_group_usable(world, device):
    group = world.along()
    tensor = tensor_of([1, 1], device)
    assert "xor is not defined for float32" in str(raised(group.all_reduce, tensor, "xor"))
    assert "the root must be from 0" in str(raised(group.broadcast, tensor, SIZE))
    assert "Use a dense tensor" in str(raised(group.all_reduce, framework.sparse()))
    group.all_reduce(tensor)
    assert tensor.tolist() == [SIZE] * 2


def a_message_that_does_not_fit_is_an_error(world, device):
    if RANK < 2 <= SIZE:
        for name, wrong in [
            ("shorter", np.zeros(2, np.float32)),
            ("integers", np.zeros(3, np.int32)),
        ]:
            group = world.group([0, 1], name, purpose=name)
            if RANK == 0:
                group.send(tensor_of([1] * 3, device), 1, blocking=False)
            else:
                error = raised(group.receive, tensor_of(wrong, device, wrong.dtype), 0)
                assert type(error) is CallMismatchError, error
                assert "rank 0 sends 3 of float32, and rank 1 receives" in str(error)
    world.along().barrier()


def a_timeout_names_who_never_came(world, device):
    impatient = make_world(world.backend, device, timeout=0.3)
    if RANK == 0 and SIZE > 1:
        tensor = tensor_of([1], device)
        pair = functools.partial(impatient.group, [0, 1], purpose="impatient")
        receive = pair("a").receive(tensor_of([1], device), 1, blocking=False)
        for error in [raised(receive.result), raised(pair("b").all_reduce, tensor)]:
            assert (type(error), error.ranks) == (CollectiveTimeoutError, (1,)), error
    world.along().barrier()
    impatient.close()


def error_of(call, *arguments):
    error = raised(call, *arguments)
    return [type(error).__name__, list(error.ranks), str(error)]
