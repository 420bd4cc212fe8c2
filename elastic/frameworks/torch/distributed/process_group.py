"""The `torch.distributed` back end `grpc`."""

import concurrent.futures
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from elastic.collectives.errors import CollectiveTimeoutError
from elastic.collectives.group import Op, Work
from elastic.collectives.grpc.group import GrpcGroup
from elastic.concurrency.threads import start_thread
from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch._compat import never_compiled
from elastic.frameworks.torch.distributed.host import TorchStager
from elastic.runtime.excepthook import show_without_traceback

_KINDS: Any = dist.ReduceOp.RedOpType
_OPS: dict[Any, Op] = {
    _KINDS.SUM: "sum",
    _KINDS.AVG: "avg",
    _KINDS.PRODUCT: "product",
    _KINDS.MIN: "min",
    _KINDS.MAX: "max",
    _KINDS.BAND: "and",
    _KINDS.BOR: "or",
    _KINDS.BXOR: "xor",
}
# torch's stubs do not allow for subclasses in Python.
_Base: Any = dist.ProcessGroup
_BaseWork: Any = dist.Work
# One of torch's `AllreduceOptions` and the like. Some callers pass a bare op or root, or nothing.
_Options = Any


class _Work(_compat.PrivateWorkMethods, _BaseWork):  # type: ignore[misc]
    """torch's `Work`, over the futures of one or more calls, which end in order."""

    def __init__(self, futures: Sequence[Any], tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self._futures = futures
        self._tensors = list(tensors)
        self._future: Any = None

    @never_compiled
    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            for future in self._futures:
                future.result(timeout.total_seconds() if timeout else None)
        except concurrent.futures.TimeoutError:
            raise CollectiveTimeoutError(f"a call is still under way after {timeout}.") from None
        return True

    def is_completed(self) -> bool:
        return all(future.done() for future in self._futures)

    def is_success(self) -> bool:
        return self.is_completed() and self.exception() is None

    def exception(self) -> BaseException | None:
        errors = (future.exception() for future in self._futures if future.done())
        return next((error for error in errors if error is not None), None)

    def result(self) -> list[Tensor]:
        return self._tensors

    def source_rank(self) -> int:
        return int(self._futures[0].result())

    def get_future(self) -> Any:
        if self._future is None:
            ended: Any = torch.futures.Future()
            # Only an error raised in a callback is an error to C++ too, and so to DDP.
            self._future = ended.then(self._wait_for_tensors)
            if self.is_completed():
                ended.set_result(None)
            else:
                # Not on the group's thread: a callback, such as PowerSGD's, may wait for a call.
                self._futures[-1].add_done_callback(lambda _: start_thread(ended.set_result, None))
        return self._future

    def _wait_for_tensors(self, ended: object) -> list[Tensor]:
        self.wait()
        return self._tensors


class GrpcProcessGroup(_compat.PrivateGroupMethods, _Base):  # type: ignore[misc]
    """torch's `ProcessGroup` over a `GrpcGroup`. The methods' names are torch's."""

    def __init__(self, options: Any) -> None:
        problem = _compat.problem("the grpc back end")
        if problem:
            show_without_traceback()
            raise TrainingError(problem)
        rank = options.group_rank
        size = options.group_size
        super().__init__(rank, size)
        ranks = options.global_ranks_in_group or range(size)
        name = str(options.group_id) if options.global_ranks_in_group else "world"
        timeout = options.timeout.total_seconds()
        self.group = GrpcGroup(
            name, ranks, rank, store=options.store, timeout=timeout, stager=TorchStager()
        )
        self._name = str(options.group_id)
        self._description = ""

    # What torch asks of any group

    def getBackendName(self) -> str:
        return "grpc"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        if description not in ("undefined", "default_pg"):
            self.group.name = description

    def set_timeout(self, timeout: timedelta) -> None:
        self.group.timeout = timeout.total_seconds()

    def abort(self) -> None:
        self.group.abort()

    def shutdown(self) -> None:
        self.group.close()

    # Collectives. DDP calls them inside a compiled forward pass, where dynamo would trace them.

    @never_compiled
    def allreduce(self, tensors: Tensor | list[Tensor], opts: _Options = None) -> _Work:
        tensors = _as_list(tensors)
        op = _op(opts)
        blocking = _is_blocking(opts)
        return _Work(
            [self.group.all_reduce(tensor, op, blocking=blocking) for tensor in tensors], tensors
        )

    allreduce_coalesced = allreduce

    @never_compiled
    def broadcast(self, tensors: Tensor | list[Tensor], opts: _Options = 0) -> _Work:
        tensors = _as_list(tensors)
        root = _root(opts)
        blocking = _is_blocking(opts)
        return _Work(
            [self.group.broadcast(tensor, root, blocking=blocking) for tensor in tensors], tensors
        )

    @never_compiled
    def reduce(self, tensors: list[Tensor], opts: _Options) -> _Work:
        work = self.group.reduce(tensors[0], opts.rootRank, _op(opts), blocking=_is_blocking(opts))
        return _Work([work], tensors)

    @never_compiled
    def allgather(
        self, outputs: list[Any], inputs: Tensor | list[Tensor], opts: _Options = None
    ) -> _Work:
        lists = [outputs] if isinstance(inputs, Tensor) else outputs
        return self._each(
            self.group.all_gather, lists, _as_list(inputs), opts=opts, result=lists[0]
        )

    @never_compiled
    def allgather_coalesced(
        self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: _Options = None
    ) -> _Work:
        by_input = [list(parts) for parts in zip(*outputs, strict=True)]
        return self._each(self.group.all_gather, by_input, inputs, opts=opts, result=[])

    @never_compiled
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: _Options = None) -> _Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @never_compiled
    def all_gather_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: _Options = None
    ) -> _Work:
        parts = [
            self._split_like(whole, like=part) for whole, part in zip(outputs, inputs, strict=True)
        ]
        return self._each(self.group.all_gather, parts, inputs, opts=opts, result=outputs)

    @never_compiled
    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[Sequence[Tensor]], opts: _Options = None
    ) -> _Work:
        call = partial(self.group.reduce_scatter, op=_op(opts))
        return self._each(call, outputs, inputs, opts=opts, result=outputs)

    @never_compiled
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: _Options = None) -> _Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    @never_compiled
    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: _Options = None
    ) -> _Work:
        parts = [
            self._split_like(whole, like=part) for whole, part in zip(inputs, outputs, strict=True)
        ]
        return self.reduce_scatter(outputs, parts, opts)

    @never_compiled
    def gather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: _Options) -> _Work:
        parts = outputs[0] if outputs else []
        call = partial(self.group.gather, root=opts.rootRank)
        return self._each(call, [parts], inputs, opts=opts, result=parts)

    @never_compiled
    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: _Options) -> _Work:
        call = partial(self.group.scatter, root=opts.rootRank)
        return self._each(call, outputs, inputs or [[]], opts=opts, result=outputs)

    @never_compiled
    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: _Options = None) -> _Work:
        return self._each(self.group.all_to_all, [outputs], [inputs], opts=opts, result=outputs)

    @never_compiled
    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: _Options = None,
    ) -> _Work:
        outputs = self._split_rows(output, output_rows)
        inputs = self._split_rows(tensor, input_rows)
        return self._each(self.group.all_to_all, [outputs], [inputs], opts=opts, result=[output])

    @never_compiled
    def barrier(self, opts: _Options = None) -> _Work:
        return _Work([self.group.barrier(blocking=_is_blocking(opts))], [])

    @never_compiled
    def send(self, tensors: list[Tensor], peer: int, tag: int) -> _Work:
        return _Work([self.group.send(tensors[0], peer, tag, blocking=False)], tensors)

    @never_compiled
    def recv(self, tensors: list[Tensor], peer: int | None, tag: int) -> _Work:
        return _Work([self.group.receive(tensors[0], peer, tag, blocking=False)], tensors)

    @never_compiled
    def recv_anysource(self, tensors: list[Tensor], tag: int) -> _Work:
        return self.recv(tensors, None, tag)

    # As torch named them before 2.13.
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _each(
        self,
        call: Callable[..., Work],
        outputs: Sequence[object],
        inputs: Sequence[object],
        *,
        opts: _Options,
        result: Sequence[Tensor],
    ) -> _Work:
        """Makes one call for each output and input, as a coalesced collective needs."""
        blocking = _is_blocking(opts)
        pairs = zip(outputs, inputs, strict=True)
        return _Work([call(*pair, blocking=blocking) for pair in pairs], result)

    def _split_like(self, whole: Tensor, like: Tensor) -> Sequence[Tensor]:
        """Splits a tensor into a view for each rank."""
        size = self.group.size
        if whole.numel() != size * like.numel():
            raise ValueError(
                f"a tensor of shape {list(whole.shape)} is not {size} of shape {list(like.shape)}."
            )
        if whole.is_contiguous():
            return whole.detach().view(size, *like.shape).unbind()
        return self._split_rows(whole, [])

    def _split_rows(self, whole: Tensor, lengths: list[int]) -> Sequence[Tensor]:
        """Splits a tensor's rows among the ranks: equally, if `lengths` is empty."""
        size = self.group.size
        if not lengths and len(whole) % size:
            raise ValueError(f"{len(whole)} rows do not divide among {size} ranks. Give the sizes.")
        return whole.detach().split_with_sizes(lengths or [len(whole) // size] * size)


def _as_list(tensors: Tensor | list[Tensor]) -> list[Tensor]:
    return [tensors] if isinstance(tensors, Tensor) else tensors


def _is_blocking(opts: _Options) -> bool:
    return not getattr(opts, "asyncOp", True)


def _root(opts: _Options) -> int:
    return opts if isinstance(opts, int) else int(opts.rootRank)


def _op(opts: _Options) -> Op:
    op = getattr(opts, "reduceOp", opts)
    if op is None:
        return "sum"
    kind = getattr(op, "op", op)
    if kind not in _OPS:
        raise ValueError("the grpc back end has no PREMUL_SUM. Scale the tensor, and use SUM.")
    return _OPS[kind]
