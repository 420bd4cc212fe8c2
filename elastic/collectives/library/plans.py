"""Each collective as one call of a library, with only local work before and after it.

A second call would have to wait for the first, and so could not be launched by a caller that does
not block.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from elastic import dtypes
from elastic.collectives.group import Call, Tensor
from elastic.collectives.library.buffers import Buffers, count_of
from elastic.collectives.library.kit import Arithmetic, Connection, Kit, Task

Step = Callable[[Connection], Task]


class Plan(NamedTuple):
    step: Step
    finish: Callable[[], object] = lambda: None


class Planner:
    """Ranks choose alike, since they go by nothing but a call's signature."""

    def __init__(self, kit: Kit, rank: int, size: int) -> None:
        self._kit, self._buffers, self._rank, self._size = kit, Buffers(kit.memory), rank, size

    def plan(self, call: Call) -> Plan:
        signature = call.signature
        # Not every library takes a call with nothing in it.
        if signature.shapes and all(0 in shape for shape in signature.shapes):
            return self._barrier(call)
        planned: Plan = getattr(self, f"_{signature.name}")(call)
        return planned

    def _barrier(self, call: Call) -> Plan:
        token = self._kit.memory.zeros(1, dtypes.BY_NAME["int32"])
        return Plan(lambda it: it.all_reduce(token, "sum"))

    def _broadcast(self, call: Call) -> Plan:
        if call.inputs:
            given = self._buffers.pack(call.inputs)
            return Plan(lambda it: it.broadcast(given, _root(call)))
        data, finish = self._buffers.room_for(call.outputs)
        return Plan(lambda it: it.broadcast(data, _root(call)), finish)

    def _all_gather(self, call: Call) -> Plan:
        width = max(_counts(call.outputs))
        whole, finish = self._buffers.room_for(call.outputs, width)
        part = self._buffers.pack(call.inputs, width)
        return Plan(lambda it: it.all_gather(whole, part), finish)

    def _gather(self, call: Call) -> Plan:
        taken = _counts(call.outputs) or [0] * self._size
        return self._deal(call, taken, self._only(_root(call), count_of(call.inputs[0])))

    def _scatter(self, call: Call) -> Plan:
        given = _counts(call.inputs) or [0] * self._size
        return self._deal(call, self._only(_root(call), count_of(call.outputs[0])), given)

    def _all_to_all(self, call: Call) -> Plan:
        return self._deal(call, _counts(call.outputs), _counts(call.inputs))

    def _deal(self, call: Call, taken: list[int], given: list[int]) -> Plan:
        """A library's gather and scatter need equal parts, and only the root knows if they are."""
        nothing = [self._buffers.like((call.inputs or call.outputs)[0], 0)]
        whole, finish = self._buffers.room_for(call.outputs or nothing)
        data = self._buffers.pack(call.inputs or nothing)
        return Plan(lambda it: it.all_to_all(whole, data, taken, given), finish)

    def _all_reduce(self, call: Call) -> Plan:
        how = self._arithmetic(call)
        term = how.encode(self._buffers.pack(call.inputs))
        if how.is_native:
            return Plan(lambda it: it.all_reduce(term, how.op), lambda: self._put(how, term, call))
        terms = self._buffers.like(term, self._size * count_of(term))
        return Plan(
            lambda it: it.all_gather(terms, term), lambda: self._put(how, how.fold(terms), call)
        )

    def _reduce(self, call: Call) -> Plan:
        how, root = self._arithmetic(call), _root(call)
        term = how.encode(self._buffers.pack(call.inputs))
        if not how.is_native:
            return self._fold_parts(call, how, term, self._only(root, count_of(term)))
        if root == self._rank:
            return Plan(
                lambda it: it.reduce(term, how.op, root), lambda: self._put(how, term, call)
            )
        # A library may use the others' tensors as scratch.
        scratch = (
            self._buffers.clone(term) if term.data_ptr() == call.inputs[0].data_ptr() else term
        )
        return Plan(lambda it: it.reduce(scratch, how.op, root))

    def _reduce_scatter(self, call: Call) -> Plan:
        how, counts = self._arithmetic(call), _counts(call.inputs)
        if self._kit.lacks.reduce_scatter or not how.is_native:
            return self._fold_parts(call, how, how.encode(self._buffers.pack(call.inputs)), counts)
        terms = how.encode(self._buffers.pack(call.inputs, max(counts)))
        total = self._buffers.like(terms, max(counts))
        return Plan(
            lambda it: it.reduce_scatter(total, terms, how.op), lambda: self._put(how, total, call)
        )

    def _fold_parts(self, call: Call, how: Arithmetic, parts: Tensor, counts: list[int]) -> Plan:
        """Each rank gets every term of its own part."""
        own = counts[self._rank]
        terms = self._buffers.like(parts, self._size * own)
        plan = Plan(lambda it: it.all_to_all(terms, parts, [own] * self._size, counts))
        return Plan(plan.step, lambda: self._put(how, how.fold(terms), call)) if own else plan

    def _arithmetic(self, call: Call) -> Arithmetic:
        assert call.signature.op and call.signature.dtype
        return self._kit.arithmetic(call.signature.op, call.signature.dtype, self._size)

    def _put(self, how: Arithmetic, total: Tensor, call: Call) -> None:
        self._buffers.unpack(how.decode(total), call.outputs)

    def _only(self, rank: int, count: int) -> list[int]:
        return [count * (other == rank) for other in range(self._size)]


def _counts(parts: Sequence[Tensor]) -> list[int]:
    return list(map(count_of, parts))


def _root(call: Call) -> int:
    assert call.signature.root is not None
    return call.signature.root
