"""The one interface. A back end gets each call checked, numbered and described."""

import itertools
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, get_args

from elastic.collectives.errors import CollectiveError
from elastic.dtypes import DType

# A NumPy array, or a framework's tensor.
Tensor = Any
Op = Literal["sum", "avg", "product", "min", "max", "and", "or", "xor"]
Shape = tuple[int, ...]

REMEMBERED_CALLS = 32
_SHAPES_SHOWN = 8


class Work(Protocol):
    """A call under way. Its tensors are the group's until `result` has returned."""

    def result(self) -> Any:
        """Waits, and raises what the call has. For a receive it gives the sender."""

    def done(self) -> bool: ...


class Signature(NamedTuple):
    """What every rank's call must have in common."""

    name: str
    dtype: DType | None = None
    shapes: tuple[Shape, ...] = ()
    op: Op | None = None
    root: int | None = None

    def __str__(self) -> str:
        words = [f"{self.dtype}{show_shapes(self.shapes)}"] * (self.dtype is not None)
        words += [f"op={self.op}"] * bool(self.op) + [f"root={self.root}"] * (self.root is not None)
        return f"{self.name}({', '.join(words)})"


class Call(NamedTuple):
    number: int
    signature: Signature
    # One tensor, or one for each rank, or none. In place, a tensor is in both.
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class Message(NamedTuple):
    tensor: Tensor
    # For a receive, None takes from anyone.
    peer: int | None
    tag: int = 0


class CallObserver(Protocol):
    """Hears of every call that this process makes, and of every wait for one."""

    def note(self, group: str, number: int, signature: Signature, peer: str = "") -> None: ...

    def wait(self, function: Callable[..., Any], *arguments: object) -> Any: ...

    def follow(self, work: Work) -> Work: ...


class Group(ABC):
    """Roots and peers are ranks of the group. Parts may differ in size, and be empty.

    A call returns when it is done, or at once with `blocking=False`. Every rank makes the
    collective calls in the same order; sends and receives are apart from that order.
    """

    observer: ClassVar[CallObserver | None] = None
    # Gets the ranks and the tensor ahead of each all-reduce that sums, and may refuse it.
    check_sum: ClassVar[Callable[[Sequence[int], Tensor], None] | None] = None

    def __init__(self, name: str, ranks: Sequence[int], rank: int) -> None:
        """`ranks` are the members' ranks in the job, and `rank` is ours among them."""
        self.name = name
        self.ranks = tuple(ranks)
        self.rank = rank
        self.size = len(ranks)
        self._numbers = itertools.count(1)
        # Each is a number, or 0 for a message; what was called; and what only this rank knows.
        self._recent: deque[tuple[int, object, object]] = deque(maxlen=REMEMBERED_CALLS)

    def all_reduce(self, tensor: Tensor, op: Op = "sum", *, blocking: bool = True) -> Work:
        if op == "sum" and Group.check_sum:
            Group.check_sum(self.ranks, tensor)
        return self._call("all_reduce", [tensor], [tensor], [tensor], op, None, blocking)

    def reduce(self, tensor: Tensor, root: int, op: Op = "sum", *, blocking: bool = True) -> Work:
        """Only the root's tensor changes."""
        outputs = [tensor] * (root == self.rank)
        return self._call("reduce", [tensor], outputs, [tensor], op, root, blocking)

    def broadcast(self, tensor: Tensor, root: int, *, blocking: bool = True) -> Work:
        inputs, outputs = ([tensor], []) if root == self.rank else ([], [tensor])
        return self._call("broadcast", inputs, outputs, [tensor], None, root, blocking)

    def all_gather(
        self, outputs: Sequence[Tensor], tensor: Tensor, *, blocking: bool = True
    ) -> Work:
        self._check_parts("all_gather", outputs, tensor)
        return self._call("all_gather", [tensor], outputs, outputs, None, None, blocking)

    def gather(
        self, outputs: Sequence[Tensor], tensor: Tensor, root: int, *, blocking: bool = True
    ) -> Work:
        """Only the root's `outputs` count."""
        outputs = self._check_parts("gather", outputs, tensor) if root == self.rank else []
        return self._call("gather", [tensor], outputs, [], None, root, blocking)

    def scatter(
        self, tensor: Tensor, inputs: Sequence[Tensor], root: int, *, blocking: bool = True
    ) -> Work:
        """Only the root's `inputs` count."""
        inputs = self._check_parts("scatter", inputs, tensor) if root == self.rank else []
        return self._call("scatter", inputs, [tensor], [], None, root, blocking)

    def reduce_scatter(
        self, tensor: Tensor, inputs: Sequence[Tensor], op: Op = "sum", *, blocking: bool = True
    ) -> Work:
        self._check_parts("reduce_scatter", inputs, tensor)
        return self._call("reduce_scatter", inputs, [tensor], inputs, op, None, blocking)

    def all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, blocking: bool = True
    ) -> Work:
        """The outputs must not overlap the inputs."""
        self._check_parts("all_to_all", inputs, None)
        self._check_parts("all_to_all", outputs, inputs[self.rank])
        return self._call("all_to_all", inputs, outputs, [], None, None, blocking)

    def barrier(self, *, blocking: bool = True) -> Work:
        return self._call("barrier", [], [], [], None, None, blocking)

    def send(self, tensor: Tensor, peer: int, tag: int = 0, *, blocking: bool = True) -> Work:
        return self.exchange([Message(tensor, peer, tag)], [], blocking=blocking)[0]

    def receive(
        self, tensor: Tensor, peer: int | None, tag: int = 0, *, blocking: bool = True
    ) -> Work:
        return self.exchange([], [Message(tensor, peer, tag)], blocking=blocking)[0]

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], *, blocking: bool = True
    ) -> list[Work]:
        """All at once, so that no order of them can deadlock. One work for each, sends first."""
        for verb, messages in (("send", sends), ("receive", receives)):
            for tensor, peer, tag in messages:
                if peer is not None or verb == "send":
                    self._check_rank("peer", peer)
                if not -(2**63) <= tag < 2**63:
                    raise ValueError(f"the tag {tag} does not fit in 64 bits.")
                what = Signature(verb, self.dtype_of(tensor), (tuple(tensor.shape),))
                who = "anyone" if peer is None else f"rank {self.ranks[peer]}"
                self._recent.append((0, what, f"with {who}, tag {tag}"))
                if self.observer:
                    self.observer.note(self.name, 0, what, f"with {who}")
        works = self._exchange(sends, receives)
        if self.observer:
            works = list(map(self.observer.follow, works))
        for work in works if blocking else ():
            work.result()
        return works

    def recent_calls(self) -> list[str]:
        """Oldest first."""
        return [_show_call(*call) for call in list(self._recent)]

    def call_numbered(self, number: int) -> str | None:
        found = (call for call in list(self._recent) if call[0] == number)
        return next((_show_call(0, *call[1:]) for call in found), None)

    def error(
        self, kind: type[CollectiveError], text: str, ranks: Iterable[int] = ()
    ) -> CollectiveError:
        """With this rank's last calls, which thus reach the launcher's failure report."""
        calls = "".join(f"\n  {call}" for call in self.recent_calls()[-4:])
        mine = f"\nThe last calls of rank {self.ranks[self.rank]} there:{calls}" * bool(calls)
        error = kind(f"in group {self.name}, {text}{mine}")
        error.ranks = tuple(ranks)
        return error

    @abstractmethod
    def dtype_of(self, tensor: Tensor) -> DType:
        """Raises `TypeError` for what this group cannot carry."""

    @abstractmethod
    def abort(self, reason: str = "") -> None:
        """Ends every call of this group, now and later. Any thread may call it."""

    @abstractmethod
    def close(self) -> None:
        """Waits for calls under way, and for what it has sent to be delivered."""

    @abstractmethod
    def _start(self, call: Call, blocking: bool) -> Work: ...

    @abstractmethod
    def _exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]: ...

    def _call(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        shared: Sequence[Tensor],
        op: Op | None,
        root: int | None,
        blocking: bool,
    ) -> Work:
        """`shared` are the tensors whose shapes every rank knows."""
        found = {*map(self.dtype_of, inputs), *map(self.dtype_of, outputs)}
        if len(found) > 1:
            raise TypeError(f"{name} needs one dtype, not {' and '.join(sorted(map(str, found)))}.")
        dtype = found.pop() if found else None
        if dtype and op is not None:
            _check_op(op, dtype)
        if name in ("reduce", "broadcast", "gather", "scatter"):
            self._check_rank("root", root)
        signature = Signature(name, dtype, tuple([tuple(t.shape) for t in shared]), op, root)
        own = None
        if dtype and not shared:
            sent, taken = ([prod(t.shape) for t in side] for side in (inputs, outputs))
            own = f"sending {sent} and receiving {taken} elements"
        call = Call(next(self._numbers), signature, inputs, outputs)
        self._recent.append((call.number, signature, own))
        if (trail := self.observer) is None:
            return self._start(call, blocking)
        trail.note(self.name, call.number, signature)
        work: Work = trail.wait(self._start, call, blocking)
        return work if blocking else trail.follow(work)

    def _check_rank(self, role: str, rank: int | None) -> None:
        if rank not in range(self.size):
            raise ValueError(f"the {role} must be from 0 to {self.size - 1}, not {rank}.")

    def _check_parts(self, name: str, parts: Sequence[Tensor], own: Tensor) -> Sequence[Tensor]:
        if len(parts) != self.size:
            raise ValueError(
                f"{name} needs a part for each of {self.size} ranks, not {len(parts)}."
            )
        if own is not None and prod(parts[self.rank].shape) != prod(own.shape):
            raise ValueError(
                f"in {name}, this rank's own part has shape {list(parts[self.rank].shape)}, "
                f"which does not fit its tensor of shape {list(own.shape)}."
            )
        return parts


def show_shapes(shapes: Sequence[Shape]) -> str:
    if len(shapes) > 1 and len(set(shapes)) == 1:
        return f"{list(shapes[0])} x {len(shapes)}"
    more = " ..." * (len(shapes) > _SHAPES_SHOWN)
    return " ".join(str(list(shape)) for shape in shapes[:_SHAPES_SHOWN]) + more


def _show_call(number: int, what: object, own: object) -> str:
    return f"call {number}: " * bool(number) + str(what) + f", {str(own)[:200]}" * bool(own)


def _check_op(op: Op, dtype: DType) -> None:
    is_complex = dtype.numpy.kind == "c"
    if op in ("and", "or", "xor"):
        allowed = not (dtype.is_floating or is_complex)
    elif op in ("min", "max"):
        allowed = not is_complex
    elif op == "avg":
        allowed = dtype.is_floating or is_complex
    elif not (allowed := op in ("sum", "product")):
        raise ValueError(f"there is no reduction {op!r}. Use {', '.join(get_args(Op))}.")
    if not allowed:
        raise TypeError(f"{op} is not defined for {dtype}. Use another dtype or reduction.")
