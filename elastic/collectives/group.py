"""`Group`, the interface of every back end. It checks, numbers and records each call."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, get_args

from xxhash import xxh3_64_hexdigest

from elastic.collectives.errors import CollectiveError
from elastic.dtypes import DType

# A NumPy array, or a framework's tensor.
Tensor = Any
Op = Literal["sum", "avg", "product", "min", "max", "and", "or", "xor"]
Shape = tuple[int, ...]
# Called now and then during a wait. It raises to end the wait.
Check = Callable[[], None]

_CALLS_REMEMBERED = 32
_CALLS_IN_AN_ERROR = 4
_SHAPES_SHOWN = 8
_LONGEST_DETAIL = 200
_ROOTED_CALLS = ("reduce", "broadcast", "gather", "scatter")


class Work(Protocol):
    """A call under way. Its tensors belong to the group until `result` has returned."""

    def result(self) -> Any:
        """Waits for the call, and raises its error. For a receive it returns the sender."""

    def done(self) -> bool: ...


class Signature(NamedTuple):
    """What every rank's call must have in common."""

    name: str
    dtype: DType | None = None
    shapes: tuple[Shape, ...] = ()
    op: Op | None = None
    root: int | None = None

    def __str__(self) -> str:
        arguments = []
        if self.dtype is not None:
            arguments.append(f"{self.dtype}{_format_shapes(self.shapes)}")
        if self.op:
            arguments.append(f"op={self.op}")
        if self.root is not None:
            arguments.append(f"root={self.root}")
        return f"{self.name}({', '.join(arguments)})"


class Call(NamedTuple):
    """A collective call, as a back end gets it."""

    # Counts from 1 in each group.
    number: int
    signature: Signature
    # One tensor, or one for each rank, or none. In place, a tensor is in both.
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


class Message(NamedTuple):
    """One send or receive of an `exchange`."""

    tensor: Tensor
    # For a receive, None takes from anyone.
    peer: int | None
    tag: int = 0


class CallObserver(Protocol):
    """Sees every call that this process makes, and every wait for one."""

    def note(self, group: str, number: int, signature: Signature, peer: str = "") -> None:
        """Records that a call has begun. A send or a receive has the number 0."""

    def wait(self, function: Callable[..., Any], *arguments: object) -> Any:
        """Calls a function that may block on other ranks, and returns its result."""

    def follow(self, work: Work) -> Work:
        """Wraps a work, so that a later wait for it is seen too."""


class Group(ABC):
    """Ranks that make collective calls together.

    Roots and peers are ranks of the group. Parts may differ in size, and be empty. A call returns
    when it is done, or at once with `blocking=False`. Every rank makes the collective calls in the
    same order. Sends and receives are not part of that order.
    """

    observer: ClassVar[CallObserver | None] = None
    # Gets the ranks and the tensor ahead of each all-reduce that sums, and may refuse it.
    check_sum: ClassVar[Callable[[Sequence[int], Tensor], None] | None] = None

    def __init__(self, name: str, ranks: Sequence[int], rank: int) -> None:
        """`ranks` are the members' ranks in the job, and `rank` is our index among them."""
        self.name = name
        self.ranks = tuple(ranks)
        self.rank = rank
        self.size = len(ranks)
        self._numbers = itertools.count(1)
        # The number (0 for a send or a receive), the signature, and what only this rank knows.
        self._history: deque[tuple[int, Signature, str]] = deque(maxlen=_CALLS_REMEMBERED)

    def all_reduce(self, tensor: Tensor, op: Op = "sum", *, blocking: bool = True) -> Work:
        """Reduces every rank's tensor, in place."""
        if op == "sum" and Group.check_sum:
            Group.check_sum(self.ranks, tensor)
        tensors = [tensor]
        return self._call("all_reduce", tensors, tensors, agreed=tensors, op=op, blocking=blocking)

    def reduce(self, tensor: Tensor, root: int, op: Op = "sum", *, blocking: bool = True) -> Work:
        """Reduces every rank's tensor into the root's. The others do not change."""
        outputs = [tensor] if root == self.rank else []
        return self._call(
            "reduce", [tensor], outputs, agreed=[tensor], op=op, root=root, blocking=blocking
        )

    def broadcast(self, tensor: Tensor, root: int, *, blocking: bool = True) -> Work:
        """Copies the root's tensor into every other rank's."""
        inputs = [tensor] if root == self.rank else []
        outputs = [] if root == self.rank else [tensor]
        return self._call(
            "broadcast", inputs, outputs, agreed=[tensor], root=root, blocking=blocking
        )

    def all_gather(
        self, outputs: Sequence[Tensor], tensor: Tensor, *, blocking: bool = True
    ) -> Work:
        """Copies rank r's tensor into `outputs[r]` on every rank."""
        self._check_parts("all_gather", outputs, tensor)
        return self._call("all_gather", [tensor], outputs, agreed=outputs, blocking=blocking)

    def gather(
        self, outputs: Sequence[Tensor], tensor: Tensor, root: int, *, blocking: bool = True
    ) -> Work:
        """Copies rank r's tensor into the root's `outputs[r]`. Other ranks' are ignored."""
        if root == self.rank:
            self._check_parts("gather", outputs, tensor)
        else:
            outputs = []
        return self._call("gather", [tensor], outputs, root=root, blocking=blocking)

    def scatter(
        self, tensor: Tensor, inputs: Sequence[Tensor], root: int, *, blocking: bool = True
    ) -> Work:
        """Copies the root's `inputs[r]` into rank r's tensor. Other ranks' are ignored."""
        if root == self.rank:
            self._check_parts("scatter", inputs, tensor)
        else:
            inputs = []
        return self._call("scatter", inputs, [tensor], root=root, blocking=blocking)

    def reduce_scatter(
        self, tensor: Tensor, inputs: Sequence[Tensor], op: Op = "sum", *, blocking: bool = True
    ) -> Work:
        """Reduces every rank's `inputs[r]` into rank r's tensor."""
        self._check_parts("reduce_scatter", inputs, tensor)
        return self._call(
            "reduce_scatter", inputs, [tensor], agreed=inputs, op=op, blocking=blocking
        )

    def all_to_all(
        self, outputs: Sequence[Tensor], inputs: Sequence[Tensor], *, blocking: bool = True
    ) -> Work:
        """Copies rank a's `inputs[b]` into rank b's `outputs[a]`. The two must not overlap."""
        self._check_parts("all_to_all", inputs, None)
        self._check_parts("all_to_all", outputs, inputs[self.rank])
        return self._call("all_to_all", inputs, outputs, blocking=blocking)

    def barrier(self, *, blocking: bool = True) -> Work:
        """Ends once every rank has called it."""
        return self._call("barrier", [], [], blocking=blocking)

    def send(self, tensor: Tensor, peer: int, tag: int = 0, *, blocking: bool = True) -> Work:
        """Sends a tensor. Messages to one peer with one tag arrive in order."""
        return self.exchange([Message(tensor, peer, tag)], [], blocking=blocking)[0]

    def receive(
        self, tensor: Tensor, peer: int | None, tag: int = 0, *, blocking: bool = True
    ) -> Work:
        """Receives into a tensor, from anyone if `peer` is None."""
        return self.exchange([], [Message(tensor, peer, tag)], blocking=blocking)[0]

    def exchange(
        self, sends: Sequence[Message], receives: Sequence[Message], *, blocking: bool = True
    ) -> list[Work]:
        """Starts all at once, so that no order can deadlock. Returns their works, sends first."""
        for message in sends:
            self._record_message("send", message)
        for message in receives:
            self._record_message("receive", message)
        works = self._exchange(sends, receives)
        if self.observer:
            works = [self.observer.follow(work) for work in works]
        if blocking:
            for work in works:
                work.result()
        return works

    def connect(self) -> None:  # noqa: B027
        """Makes the library's communicator now, and not in the first call. All members call it."""

    def recent_calls(self) -> list[str]:
        """Describes this rank's last calls, oldest first."""
        return [
            (f"call {number}: " if number else "") + _format_call(signature, detail)
            for number, signature, detail in list(self._history)
        ]

    def call_numbered(self, number: int) -> str | None:
        """Describes this rank's call of that number, if it is recent."""
        for recorded, signature, detail in list(self._history):
            if recorded == number:
                return _format_call(signature, detail)
        return None

    def error(
        self, kind: type[CollectiveError], text: str, ranks: Iterable[int] = ()
    ) -> CollectiveError:
        """Makes an error that lists this rank's last calls, for the launcher's failure report."""
        message = f"in group {self.name}, {text}"
        calls = self.recent_calls()[-_CALLS_IN_AN_ERROR:]
        if calls:
            message += f"\nThe last calls of rank {self.ranks[self.rank]} there:"
            message += "".join(f"\n  {call}" for call in calls)
        error = kind(message)
        error.ranks = tuple(ranks)
        return error

    @abstractmethod
    def dtype_of(self, tensor: Tensor) -> DType:
        """Returns a tensor's dtype. Raises `TypeError` for what this group cannot carry."""

    @abstractmethod
    def abort(self, reason: str = "") -> None:
        """Ends every call of this group, now and later. Any thread may call it."""

    @abstractmethod
    def close(self) -> None:
        """Leaves the group, once its calls have ended and what it has sent is delivered."""

    @abstractmethod
    def _start(self, call: Call, blocking: bool) -> Work:
        """Starts a collective call that has been checked."""

    @abstractmethod
    def _exchange(self, sends: Sequence[Message], receives: Sequence[Message]) -> list[Work]:
        """Starts sends and receives that have been checked, and waits for none."""

    def _unique_key(self, made: Counter[str], label: str) -> str:
        """Returns a key that all members compute alike, and that no other group has.

        `made` counts the process's groups. Members make those of one label and membership in the
        same order.
        """
        key = xxh3_64_hexdigest(repr((label, self.ranks)).encode())
        made[key] += 1
        return f"{key}/{made[key]}"

    def _call(
        self,
        name: str,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        *,
        agreed: Sequence[Tensor] = (),
        op: Op | None = None,
        root: int | None = None,
        blocking: bool,
    ) -> Work:
        """Checks, records and starts a call. Every rank knows the shapes of those `agreed`."""
        dtypes = {*map(self.dtype_of, inputs), *map(self.dtype_of, outputs)}
        if len(dtypes) > 1:
            names = " and ".join(sorted(map(str, dtypes)))
            raise TypeError(f"{name} needs one dtype, not {names}.")
        dtype = dtypes.pop() if dtypes else None
        if dtype and op is not None:
            _check_op(op, dtype)
        if name in _ROOTED_CALLS:
            self._check_rank("root", root)

        shapes = tuple([tuple(tensor.shape) for tensor in agreed])
        signature = Signature(name, dtype, shapes, op, root)
        call = Call(next(self._numbers), signature, inputs, outputs)
        detail = ""
        if dtype and not agreed:
            sent = [prod(tensor.shape) for tensor in inputs]
            received = [prod(tensor.shape) for tensor in outputs]
            detail = f"sending {sent} and receiving {received} elements"
        self._history.append((call.number, signature, detail))

        observer = self.observer
        if observer is None:
            return self._start(call, blocking)
        observer.note(self.name, call.number, signature)
        work: Work = observer.wait(self._start, call, blocking)
        return work if blocking else observer.follow(work)

    def _record_message(self, verb: Literal["send", "receive"], message: Message) -> None:
        tensor, peer, tag = message
        if peer is not None or verb == "send":
            self._check_rank("peer", peer)
        if not -(2**63) <= tag < 2**63:
            raise ValueError(f"the tag {tag} does not fit in 64 bits.")
        signature = Signature(verb, self.dtype_of(tensor), (tuple(tensor.shape),))
        who = "anyone" if peer is None else f"rank {self.ranks[peer]}"
        self._history.append((0, signature, f"with {who}, tag {tag}"))
        if self.observer:
            self.observer.note(self.name, 0, signature, f"with {who}")

    def _check_rank(self, role: str, rank: int | None) -> None:
        if rank not in range(self.size):
            raise ValueError(f"the {role} must be from 0 to {self.size - 1}, not {rank}.")

    def _check_parts(self, name: str, parts: Sequence[Tensor], own: Tensor | None) -> None:
        if len(parts) != self.size:
            raise ValueError(
                f"{name} needs a part for each of {self.size} ranks, not {len(parts)}."
            )
        if own is not None and prod(parts[self.rank].shape) != prod(own.shape):
            raise ValueError(
                f"in {name}, this rank's own part has shape {list(parts[self.rank].shape)}, "
                f"which does not fit its tensor of shape {list(own.shape)}."
            )


def _format_shapes(shapes: Sequence[Shape]) -> str:
    if len(shapes) > 1 and len(set(shapes)) == 1:
        return f"{list(shapes[0])} x {len(shapes)}"
    shown = " ".join(str(list(shape)) for shape in shapes[:_SHAPES_SHOWN])
    return f"{shown} ..." if len(shapes) > _SHAPES_SHOWN else shown


def _format_call(signature: Signature, detail: str) -> str:
    return f"{signature}, {detail[:_LONGEST_DETAIL]}" if detail else str(signature)


def _check_op(op: Op, dtype: DType) -> None:
    is_complex = dtype.numpy.kind == "c"
    if op in ("sum", "product"):
        is_defined = True
    elif op in ("and", "or", "xor"):
        is_defined = not (dtype.is_floating or is_complex)
    elif op in ("min", "max"):
        is_defined = not is_complex
    elif op == "avg":
        is_defined = dtype.is_floating or is_complex
    else:
        raise ValueError(f"there is no reduction {op!r}. Use {', '.join(get_args(Op))}.")
    if not is_defined:
        raise TypeError(f"{op} is not defined for {dtype}. Use another dtype or reduction.")
