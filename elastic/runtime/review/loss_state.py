"""Refuses a `loss_fn` that depends on its own earlier calls, as through a running centre.

Each rank calls it only for its own micro-batches. Most that change something only keep metrics, so
one that does is called again, to see whether the change makes a difference to the loss.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from elastic.collectives.group import Tensor
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.check.object_state import ObjectState
from elastic.runtime.review.operations import TensorOperations, broadcast_copy, gather, values_kept
from elastic.runtime.review.repeats import RepeatableWithLoss

# A larger tensor is a dataset.
_MAX_ELEMENTS = 1 << 26
_MAX_NAMED = 3
_FEEDS_BACK = (
    "loss_fn changes {}, and later losses depend on its earlier calls, so each micro-batch would "
    "need those of other ranks to have run first. Only read such state in loss_fn, and update it "
    "between steps, in the same way on every rank."
)

# As `ObjectState` gives them: the number of an object, and a variable's path.
_Key = tuple[int, str]


class _Variable(NamedTuple):
    # A number, a tensor or None.
    value: Tensor
    # Changes with the value: a tensor's checksum, or else its `repr`.
    digest: int | str
    # A tensor's dtype and shape, or "number". Only values of one form can replace each other.
    form: str | None

    def summary(self) -> tuple[str | None, object]:
        """Returns what other ranks are told: its form, and a number itself or else the digest."""
        return self.form, self.value if self.form == "number" else self.digest


class LossState:
    """Finds what one call of the loss function changes, and whether the loss depends on that."""

    _objects: ObjectState

    def __init__(
        self, mesh: JobMesh, operations: TensorOperations, passes: RepeatableWithLoss
    ) -> None:
        # The paths of the variables and containers that the call has changed.
        self.changed: list[str] = []
        self._mesh = mesh
        self._operations = operations
        self._passes = passes
        self._changed_in_place: list[Tensor] = []
        self._keys: dict[str, _Key] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Wraps that call."""
        self._objects = self._passes.loss_objects()
        before = self._variables()
        yield
        for key, variable in self._variables().items():
            self._keys[key[1]] = key
            if key in before and before[key].digest != variable.digest:
                self.changed.append(key[1])
                if variable.value is before[key].value:
                    self._changed_in_place.append(variable.value)
        self.changed += self._objects.grown()

    def check(self, constrained: Sequence[Tensor], *, on_mesh: set[int]) -> str | None:
        """Returns this rank's problem. Every rank calls it.

        `constrained` are the parameters that the model's forward pass changes. `on_mesh` has the
        ids of all models' parameters, whose shards are meant to differ between ranks.
        """
        in_place = self._changed_in_place
        # A constraint with an epsilon moves its weight a little in each pass.
        by_model = list(set(constrained) - set(in_place))
        with self._state_kept(in_place):
            with (
                values_kept(self._mesh, self._operations, by_model),
                self._passes.generators_kept(),
            ):
                first = self._result()
            with values_kept(self._mesh, self._operations, by_model):
                second = self._result()
        with self._state_kept([*in_place, *by_model]):
            control = self._result()
        culprits = self.changed if second != first else []

        # A running maximum does not move for the same samples, but each rank has its own.
        for borrowed in self._other_ranks_values(on_mesh):
            with self._state_kept([*in_place, *by_model]):
                for path, value in borrowed.items():
                    self._objects.assign(self._keys[path], value)
                if self._result() != first:
                    culprits = culprits or list(borrowed)
        # A result that differs from the same state too says nothing about that state.
        if culprits and control == first:
            return _FEEDS_BACK.format(" and ".join(culprits[:_MAX_NAMED]))
        return None

    def _other_ranks_values(self, on_mesh: set[int]) -> list[dict[str, Tensor]]:
        """Returns two data ranks' values of each changed variable that differs between them.

        Of two values one is the greater, so some rank gets a maximum above its own.
        """
        mesh = self._mesh
        variables = self._variables() if self._keys else {}
        own = {path: variables[key] for path, key in self._keys.items() if key in variables}
        own = {path: found for path, found in own.items() if id(found.value) not in on_mesh}
        all_changed = gather(mesh, self.changed)
        paths = sorted(own.keys() & set().union(*all_changed))
        summary = {path: own[path].summary() for path in paths}
        everyone = gather(mesh, summary)
        # All pipeline stages must repeat the pass equally often.
        if not any(everyone):
            return []

        group = mesh.group("dp", "sharding")
        trials: list[dict[str, Tensor]] = [{}, {}]
        for path in paths:
            entries = [everyone[rank].get(path, [None, None]) for rank in group.ranks]
            forms, digests = zip(*entries, strict=True)
            others = [index for index, digest in enumerate(digests) if digest != digests[0]]
            if None in forms or len(set(forms)) > 1 or not others:
                continue
            for trial, source in zip(trials, (0, others[0]), strict=True):
                if forms[0] == "number":
                    trial[path] = digests[source]
                    continue
                tensor = own[path].value
                values = broadcast_copy(mesh, self._operations, tensor, group=group, source=source)
                # Not into the tensor itself, which may be a view of the batch.
                trial[path] = tensor.detach().clone()
                self._operations.write(trial[path], values)
        return trials

    def _result(self) -> list[int]:
        return self._operations.checksums(self._passes.repeat_with_loss())

    def _variables(self) -> dict[_Key, _Variable]:
        variables = {}
        tensors = {}
        for key, value in self._objects.numbers_and_tensors():
            if value is None:
                variables[key] = _Variable(None, "None", None)
            elif isinstance(value, int | float):
                variables[key] = _Variable(value, repr(value), "number")
            elif math.prod(value.shape) <= _MAX_ELEMENTS:
                tensors[key] = value
        checksums = self._operations.checksums(list(tensors.values()))
        for (key, tensor), checksum in zip(tensors.items(), checksums, strict=True):
            variables[key] = _Variable(tensor, checksum, f"{tensor.dtype} {list(tensor.shape)}")
        return variables

    @contextlib.contextmanager
    def _state_kept(self, tensors: Sequence[Tensor]) -> Iterator[None]:
        with values_kept(self._mesh, self._operations, tensors), self._passes.buffers_kept():
            yield
