"""Keeps `spectral_norm`'s power iteration where one process would have it.

Each call of such a module iterates from where the last one ended, so one process is further on at
each micro-batch. The iteration depends only on the weights. So a rank makes up for the calls of
other ranks' micro-batches in its own next call, and at the end takes the last one's vectors.
"""

import contextlib
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from elastic.collectives.group import Tensor
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.plan import Module
from elastic.runtime.review.operations import TensorOperations, broadcast_copy, gather

_UNEVEN = (
    "the spectral norm of {} does not run equally often for each micro-batch, or runs again in "
    "backward, so no rank can tell how far one process would have iterated. Call it equally often "
    "(once, with pp), and outside activation checkpointing."
)

# By a norm's settings, what says how often to iterate. The last is of the innermost `iterating`.
_steering: weakref.WeakKeyDictionary[Any, list[Callable[[], int]]] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class SpectralNorm:
    """One spectral norm of a model, which it does not keep alive."""

    name: str
    # The module whose call iterates.
    module: "weakref.ref[Module]"
    # The object that has `n_power_iterations`.
    settings: "weakref.ref[Any]"
    # The module's buffers that hold the singular vectors.
    vector_names: Sequence[str]
    never_compiled: Callable[[Callable[..., Any]], Callable[..., Any]]

    def vectors(self) -> list[Tensor]:
        """Returns the singular vectors, or none once the norm has been removed."""
        found = (getattr(self.module(), name, None) for name in self.vector_names)
        return [vector for vector in found if vector is not None]

    def is_training(self) -> bool:
        return bool(self.vectors()) and getattr(self.module(), "training", False)

    @contextlib.contextmanager
    def iterating(self, times: Callable[[], int]) -> Iterator[None]:
        """Makes each call in training mode iterate as much as `times()` calls would."""
        module = self.module()
        settings = self.settings()
        vectors = self.vectors()
        if module is None or settings is None or not vectors:
            yield
            return
        steering = _steering.setdefault(settings, [])
        usual = settings.n_power_iterations

        def before_call(*_: object) -> None:
            # The check of a plan runs it on copies.
            is_real = module.training and self.vectors()[0] is vectors[0]
            settings.n_power_iterations = usual * steering[-1]() if is_real else usual

        with contextlib.ExitStack() as stack:
            if not steering:
                hook = self.never_compiled(before_call)
                stack.callback(module.register_forward_pre_hook(hook, prepend=True).remove)
                stack.callback(setattr, settings, "n_power_iterations", usual)
            steering.append(times)
            stack.callback(steering.pop)
            yield


@contextlib.contextmanager
def counting_calls(
    norms: Sequence[SpectralNorm], *, iterations: int
) -> Iterator[Counter[SpectralNorm]]:
    """Yields how often each norm is called meanwhile. Each call stands for so many `iterations`."""
    calls: Counter[SpectralNorm] = Counter()

    def count(norm: SpectralNorm) -> int:
        calls[norm] += 1
        return iterations

    with contextlib.ExitStack() as stack:
        for norm in norms:
            stack.enter_context(norm.iterating(partial(count, norm)))
        yield calls


without_iterating = partial(counting_calls, iterations=0)


class PowerIterations:
    """Steers the norms through one step's micro-batches, which are dealt to the ranks in turn."""

    def __init__(
        self, mesh: JobMesh, operations: TensorOperations, calls: Counter[SpectralNorm]
    ) -> None:
        """`calls` says how often one micro-batch calls each norm. It may have zeros."""
        self._mesh = mesh
        self._operations = operations
        self._expected = calls
        self._calls: Counter[SpectralNorm] = Counter()
        self._micro_batches = 0
        self._is_padding = False
        self.problem: str | None = None

    @property
    def called_norms(self) -> list[SpectralNorm]:
        """The norms that a micro-batch calls."""
        return [norm for norm, calls in self._expected.items() if calls]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Wraps the passes."""
        with contextlib.ExitStack() as stack:
            for norm in self._expected:
                stack.enter_context(norm.iterating(partial(self._calls_to_make, norm)))
            yield
        self._check_calls()

    def begin_micro_batch(self, is_padding: bool) -> None:
        """Precedes each forward pass."""
        self._check_calls()
        self._is_padding = is_padding
        if not is_padding:
            self._micro_batches += 1

    def share_last_vectors(self) -> None:
        """Gives all data ranks those of the step's last micro-batch. Every rank calls it."""
        mesh = self._mesh
        operations = self._operations
        group = mesh.group("dp", "sharding")
        # The greatest is that of the step's last micro-batch.
        position = [self._micro_batches, mesh.data_rank]
        calls = [[norm.name, self._expected[norm]] for norm in self.called_norms]
        everyone = gather(mesh, [position, calls])
        positions, all_calls = zip(*(everyone[rank] for rank in group.ranks), strict=True)
        if any(theirs != calls for theirs in all_calls):
            name, _ = next(filter(None, all_calls))[0]
            self.problem = _UNEVEN.format(name)
            return
        source = positions.index(max(positions))
        for vector in (vector for norm in self.called_norms for vector in norm.vectors()):
            values = broadcast_copy(mesh, operations, vector, group=group, source=source)
            operations.write(vector, values)

    def _calls_to_make(self, norm: SpectralNorm) -> int:
        """Counts a call, and returns how many of one process's calls it stands for."""
        # Padding comes last, so its vectors are replaced. New ones could overflow without this.
        if self._is_padding:
            return 1
        self._calls[norm] += 1
        if self._calls[norm] > 1:
            return 1
        mesh = self._mesh
        # One process has also run the micro-batches of other ranks since this rank's last.
        skipped = mesh.data_rank if self._micro_batches == 1 else mesh.data_size - 1
        return 1 + skipped * self._expected[norm]

    def _check_calls(self) -> None:
        if self._micro_batches and not self._is_padding:
            for norm, expected in self._expected.items():
                if self._calls[norm] != expected:
                    self.problem = _UNEVEN.format(norm.name)
        self._calls.clear()
