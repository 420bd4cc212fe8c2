"""Wraps a script's `DataLoader`, of either framework, and looks into its samplers."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Any

from elastic.errors import TrainingError
from elastic.runtime.data.fingerprint import fingerprint
from elastic.runtime.data.loaders import rng
from elastic.runtime.data.sampler import LoadedMicroBatch, MicroBatch
from elastic.runtime.recovery.state import rng as generators

# The attributes in which one sampler holds another.
_INNER_SAMPLERS = ("batch_sampler", "sampler")
# Attributes of samplers that follow the epoch or the job's size, and so are no position.
_NOT_POSITIONS = {
    *("epoch", "num_samples", "total_size", "batch_size"),
    *("num_replicas", "nranks", "world_size", "num_processes"),
    *("rank", "local_rank", "process_index"),
}


def is_loader(value: object) -> bool:
    """Returns whether the value is a `DataLoader`, by its classes' names, with no import."""
    return any(kind.__name__ in ("DataLoader", "DataLoaderAdapter") for kind in type(value).__mro__)


class LoaderAdapter(ABC):
    """What we need of a script's `DataLoader`. Each framework has a subclass."""

    # Set by the framework's subclass: its distributed sampler, and that one's attributes for the
    # number of ranks and for the rank.
    distributed_sampler: type
    rank_attributes: tuple[str, str]

    def __init__(self, original: Any, index_sampler: Iterable[Any]) -> None:
        self.original = original
        self.dataset = original.dataset
        # Yields what each batch is loaded from: a list of indices, or without batching one index.
        self.index_sampler = index_sampler
        self.is_batched = original.batch_sampler is not None
        # From the outermost in.
        self.samplers = list(_nested_samplers(index_sampler))

    @property
    @abstractmethod
    def is_iterable(self) -> bool:
        """Whether the dataset is an `IterableDataset`."""

    @property
    @abstractmethod
    def is_lazy(self) -> bool:
        """Whether its iterator leaves the sampler alone until the first `next`."""

    @abstractmethod
    def check_is_plain(self) -> None:
        """Refuses a loader that does more than the framework's own."""

    @abstractmethod
    def load(
        self, dataset: Any, steps: Iterable[list[MicroBatch]]
    ) -> Generator[list[LoadedMicroBatch], None, None]:
        """Does as `Backend.load`, with this loader's collation and workers."""

    def start_sampler(self, is_first_pass: bool) -> Iterator[Any]:
        """Starts a pass, and draws from the loader's own generators what `iter(loader)` would."""
        return iter(self.index_sampler)

    def wrap_generator(self, value: object) -> generators.Generator | None:
        """Returns access to the value's state, if it is a random generator."""
        return rng.wrap(value)

    @property
    def name(self) -> str:
        """A name that is the same in every process that makes this loader, on any size."""
        kinds = [type(part).__name__ for part in (self.dataset, *self.samplers)]
        length = None if self.is_iterable else length_of(self.dataset)
        return f"{'/'.join(kinds)}/{length}"

    @property
    def batch_size(self) -> int | None:
        size = getattr(self.index_sampler, "batch_size", None if self.is_batched else 1)
        return size if isinstance(size, int) else None

    @property
    def distributed_samplers(self) -> list[Any]:
        return [part for part in self.samplers if isinstance(part, self.distributed_sampler)]

    @property
    def batch_of_all_ranks(self) -> int | None:
        """How many samples the ranks draw together, if they all go through one known order."""
        if self.batch_size is None or self.is_iterable:
            return None
        if self.distributed_samplers:
            ranks: int = getattr(self.distributed_samplers[0], self.rank_attributes[0])
            return self.batch_size * ranks
        is_in_order = type(self.samplers[-1]).__name__ in ("SequentialSampler", "SequenceSampler")
        return self.batch_size if is_in_order and not self.has_custom_sampler else None

    @property
    def sampler_numbers(self) -> list[tuple[str, int]]:
        """The attributes by which a script might tell a sampler or dataset where to begin."""
        return [
            (name, value)
            for part in (self.dataset, *self.samplers)
            for name, value in attributes_of(part).items()
            if type(value) is int and name not in _NOT_POSITIONS
        ]

    def settings_fingerprint(self) -> str:
        """Returns a fingerprint of all by which a script might tell the loader where to begin."""
        settings: list[object] = [self.name, self.sampler_numbers]
        if not self.distributed_samplers:
            settings.append(self.batch_size)
            settings.append(None if self.is_iterable else length_of(self.samplers[-1]))
        return fingerprint(repr(settings))

    @property
    def has_custom_sampler(self) -> bool:
        """Whether a sampler is not a framework's own, whose only state is its generators'."""
        packages = {type(sampler).__module__.partition(".")[0] for sampler in self.samplers}
        return not packages <= {"torch", "paddle", "builtins", "numpy"}

    def own_generators(self) -> list[generators.Generator]:
        """Returns the random generators that the loader and its samplers hold."""
        holders = self.original, *self.samplers
        values = {
            id(value): value for holder in holders for value in attributes_of(holder).values()
        }
        wrapped = map(self.wrap_generator, values.values())
        return [generator for generator in wrapped if generator]

    @property
    def epoch(self) -> int | None:
        """What `set_epoch` has last been given, if a sampler has it and shows that."""
        settable = [sampler for sampler in self.samplers if hasattr(sampler, "set_epoch")]
        epochs = (getattr(sampler, "epoch", None) for sampler in settable)
        return next((epoch for epoch in epochs if isinstance(epoch, int)), None)

    def set_epoch(self, epoch: int) -> None:
        """Tells the epoch to each sampler that takes it."""
        # From the inside out, since an outer one may read what it holds.
        for sampler in reversed(self.samplers):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    @contextlib.contextmanager
    def in_one_process(self) -> Iterator[None]:
        """Makes each distributed sampler give all samples, as it would in one process."""
        size_attribute, rank_attribute = self.rank_attributes
        with contextlib.ExitStack() as stack:
            for sampler in self.distributed_samplers:
                samples = self._samples_of_all_ranks(sampler)
                changes = {size_attribute: 1, rank_attribute: 0}
                changes |= {"num_samples": samples, "total_size": samples}
                before = {name: getattr(sampler, name) for name in (*changes, "epoch")}
                stack.callback(vars(sampler).update, before)
                vars(sampler).update(changes)
            yield

    def _samples_of_all_ranks(self, sampler: Any) -> int:
        size_attribute, _ = self.rank_attributes
        ranks = getattr(sampler, size_attribute, None)
        if ranks == 1 and hasattr(sampler, "total_size"):
            return int(sampler.num_samples)
        samples = length_of(getattr(sampler, "dataset", None))
        total = getattr(sampler, "total_size", None)
        if not (ranks and samples and total and abs(total - samples) < ranks):
            raise TrainingError(
                f"the loader's {type(sampler).__name__} divides the samples among the ranks in a "
                "way of its own. Give the loader the sampler of one process, as with "
                "num_replicas=1 and rank=0: job.steps deals out the batches."
            )
        return samples


def length_of(value: object) -> int | None:
    """Returns `len(value)`, or None if it has none."""
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, ValueError, NotImplementedError, RuntimeError):
        # As from a batch sampler whose own sampler has none.
        return None


def attributes_of(value: object) -> dict[str, Any]:
    return dict(getattr(value, "__dict__", {}))


def _nested_samplers(sampler: object) -> Iterator[Any]:
    yield sampler
    attributes = attributes_of(sampler)
    inner = next((attributes[name] for name in _INNER_SAMPLERS if name in attributes), None)
    if isinstance(inner, Iterable) and not isinstance(inner, str) and inner is not sampler:
        yield from _nested_samplers(inner)
