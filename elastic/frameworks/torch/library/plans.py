"""Each collective as one call of a library, with only local work before and after it.

A second call would have to wait for the first, and so could not be launched by a caller that does
not block.
"""

from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from elastic.collectives.group import Call, Op
from elastic.frameworks.torch.library.arithmetic import Arithmetic
from elastic.frameworks.torch.library.buffers import as_bytes, pack, room_for, unpack
from elastic.frameworks.torch.library.table import Backend, Lacks

# It returns torch's `Work`.
Step = Callable[[Backend], Any]

_OPS: dict[Op, Any] = {
    "sum": c10d.ReduceOp.SUM,
    "product": c10d.ReduceOp.PRODUCT,
    "min": c10d.ReduceOp.MIN,
    "max": c10d.ReduceOp.MAX,
    "and": c10d.ReduceOp.BAND,
    "or": c10d.ReduceOp.BOR,
    "xor": c10d.ReduceOp.BXOR,
}


class Plan(NamedTuple):
    step: Step
    finish: Callable[[], object] = lambda: None


class Planner:
    """Ranks choose alike, since they go by nothing but a call's signature."""

    def __init__(self, lacks: Lacks, device: torch.device, rank: int, size: int) -> None:
        self._lacks, self._device, self._rank, self._size = lacks, device, rank, size

    def plan(self, call: Call) -> Plan:
        signature = call.signature
        # Not every library takes a call with nothing in it.
        if signature.shapes and all(0 in shape for shape in signature.shapes):
            return self._barrier(call)
        planned: Plan = getattr(self, f"_{signature.name}")(call)
        return planned

    def _barrier(self, call: Call) -> Plan:
        return Plan(_all_reduce(torch.zeros(1, dtype=torch.int32, device=self._device), "sum"))

    def _broadcast(self, call: Call) -> Plan:
        if call.inputs:
            return Plan(broadcast(pack(call.inputs), _root(call)))
        data, finish = room_for(call.outputs)
        return Plan(broadcast(data, _root(call)), finish)

    def _all_gather(self, call: Call) -> Plan:
        width = max(part.numel() for part in call.outputs)
        whole, finish = room_for(call.outputs, width)
        return Plan(_all_gather(whole, pack(call.inputs, width)), finish)

    def _gather(self, call: Call) -> Plan:
        taken = _counts(call.outputs) or [0] * self._size
        return self._deal(call, taken, self._only(_root(call), call.inputs[0].numel()))

    def _scatter(self, call: Call) -> Plan:
        given = _counts(call.inputs) or [0] * self._size
        return self._deal(call, self._only(_root(call), call.outputs[0].numel()), given)

    def _all_to_all(self, call: Call) -> Plan:
        return self._deal(call, _counts(call.outputs), _counts(call.inputs))

    def _deal(self, call: Call, taken: list[int], given: list[int]) -> Plan:
        """A library's gather and scatter need equal parts, and only the root knows if they are."""
        nothing = [(call.inputs or call.outputs)[0].new_empty(0)]
        whole, finish = room_for(call.outputs or nothing)
        return Plan(_all_to_all(whole, pack(call.inputs or nothing), taken, given), finish)

    def _all_reduce(self, call: Call) -> Plan:
        how = self._arithmetic(call)
        term = how.encode(pack(call.inputs))
        if self._is_native(how, term):
            return Plan(_all_reduce(term, how.op), lambda: _put(how, term, call))
        terms = term.new_empty(self._size * len(term))
        return Plan(_all_gather(terms, term), lambda: _put(how, how.fold(terms), call))

    def _reduce(self, call: Call) -> Plan:
        how, root = self._arithmetic(call), _root(call)
        term = how.encode(pack(call.inputs))
        if self._is_native(how, term):
            if root == self._rank:
                return Plan(_reduce(term, how.op, root), lambda: _put(how, term, call))
            # A library may use the others' tensors as scratch.
            is_callers = term.data_ptr() == call.inputs[0].data_ptr()
            return Plan(_reduce(term.clone() if is_callers else term, how.op, root))
        return self._fold_parts(call, how, term, self._only(root, len(term)))

    def _reduce_scatter(self, call: Call) -> Plan:
        how, counts = self._arithmetic(call), _counts(call.inputs)
        if self._lacks.reduce_scatter or not self._is_native(how, call.outputs[0]):
            return self._fold_parts(call, how, how.encode(pack(call.inputs)), counts)
        terms = how.encode(pack(call.inputs, max(counts)))
        total, own = terms.new_empty(max(counts)), counts[self._rank]
        return Plan(_reduce_scatter(total, terms, how.op), lambda: _put(how, total[:own], call))

    def _fold_parts(self, call: Call, how: Arithmetic, parts: Tensor, counts: list[int]) -> Plan:
        """Each rank gets every term of its own part."""
        terms = parts.new_empty(self._size * counts[self._rank])
        step = _all_to_all(terms, parts, [counts[self._rank]] * self._size, counts)
        return Plan(step, lambda: _put(how, how.fold(terms), call)) if len(terms) else Plan(step)

    def _arithmetic(self, call: Call) -> Arithmetic:
        assert call.signature.op
        return Arithmetic(call.signature.op, call.inputs[0].dtype, self._size)

    def _is_native(self, how: Arithmetic, like: Tensor) -> bool:
        return how.op == "sum" if like.is_complex() else how.op not in self._lacks.reductions

    def _only(self, rank: int, count: int) -> list[int]:
        return [count * (other == rank) for other in range(self._size)]


def _put(how: Arithmetic, total: Tensor, call: Call) -> None:
    unpack(how.decode(total), call.outputs)


def _counts(parts: Sequence[Tensor]) -> list[int]:
    return [part.numel() for part in parts]


def _root(call: Call) -> int:
    assert call.signature.root is not None
    return call.signature.root


# All that is asked of a library. What is only moved goes as bytes.


def broadcast(data: Tensor, root: int, timeout: timedelta | None = None) -> Step:
    options = _options(c10d.BroadcastOptions, rootRank=root)
    if timeout:
        options.timeout = timeout
    return lambda backend: backend.broadcast([as_bytes(data)], options)


def _all_gather(whole: Tensor, part: Tensor) -> Step:
    options = c10d.AllgatherOptions()
    return lambda backend: backend._allgather_base(as_bytes(whole), as_bytes(part), options)


def _all_to_all(output: Tensor, data: Tensor, taken: list[int], given: list[int]) -> Step:
    sizes = [[count * data.element_size() for count in counts] for counts in (taken, given)]
    options = c10d.AllToAllOptions()
    return lambda backend: backend.alltoall_base(as_bytes(output), as_bytes(data), *sizes, options)


def _all_reduce(data: Tensor, op: Op) -> Step:
    options = _options(c10d.AllreduceOptions, reduceOp=_OPS[op])
    return lambda backend: backend.allreduce([_real(data)], options)


def _reduce(data: Tensor, op: Op, root: int) -> Step:
    options = _options(c10d.ReduceOptions, reduceOp=_OPS[op], rootRank=root)
    return lambda backend: backend.reduce([_real(data)], options)


def _reduce_scatter(total: Tensor, terms: Tensor, op: Op) -> Step:
    options = _options(c10d.ReduceScatterOptions, reduceOp=_OPS[op])
    return lambda backend: backend._reduce_scatter_base(_real(total), _real(terms), options)


def _options(kind: Callable[[], Any], **fields: object) -> Any:
    options = kind()
    for name, value in fields.items():
        setattr(options, name, value)
    return options


def _real(data: Tensor) -> Tensor:
    return torch.view_as_real(data).view(-1) if data.is_complex() else data
