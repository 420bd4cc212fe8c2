"""What snapshots ask of an accelerator: work on many tensors at once, and not a wait for each."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from xxhash import xxh3_128_digest

from elastic.checkpoint.state.values import Key
from elastic.dtypes import Array

if TYPE_CHECKING:
    from elastic.checkpoint.state.tensors import TensorAccess

_Name = TypeVar("_Name")


class Transfer(NamedTuple):
    """One tensor that is to be copied from its device to the host."""

    source: "TensorAccess"
    # Contiguous, of the source's shape and dtype, and in memory that `Device.pin` has been given.
    target: Array
    # Whether it is expected to stay as it is until the next step of an optimizer, so that it can be
    # read while training goes on. Training queues behind the copy of any other.
    may_overlap: bool


class CopyReport(NamedTuple):
    """What a device has found while it copied."""

    # Those that it has seen to be finite.
    finite: set[Key]
    # Those that training may have changed while they were read. Their targets are of no use.
    changed: set[Key]
    # The seconds for which the copy has held training's work up on the device.
    stall: float


class DeviceCopy(Protocol):
    """A copy that is under way. Any thread may ask about it."""

    def is_done(self) -> bool:
        """Does not wait. Raises the framework's error if the device has failed."""

    def finish(self) -> CopyReport:
        """Lets go of the tensors. Call it once, when `is_done`."""


class Device(ABC):
    """One accelerator of this process. The tensors that it is given are its own."""

    # How long the host has waited for it in `_fetch`, mostly for training's own work.
    waited_seconds = 0.0

    @abstractmethod
    def pin(self, address: int, size: int) -> Callable[[], None]:
        """Page-locks host memory, if it can. Returns what undoes that, before it is unmapped."""

    @abstractmethod
    def begin_copy(self, transfers: Mapping[Key, Transfer]) -> DeviceCopy:
        """Queues copies of the tensors as all work so far leaves them. It does not wait."""

    @abstractmethod
    def end_writes(self) -> None:
        """Gives back the host memory through which a load has written its tensors. It may wait."""

    def summarize(
        self, sampled: Sequence["TensorAccess"], hashed: Sequence["TensorAccess"]
    ) -> list[bytes]:
        """Returns the `sample` of the first ones and the `digest` of the rest, with one wait."""
        samples = [[self._sample_of(access)] for access in sampled]
        sums = [self._sums_of(access) for access in hashed]
        fetched = self._fetch(samples + sums)
        digests = [xxh3_128_digest(own) for own in fetched[len(samples) :]]
        return fetched[: len(samples)] + digests

    def see_finite(self, tensors: Sequence["TensorAccess"]) -> list[bool]:
        """Returns which are sure to be finite, with one wait. The others need reading."""
        flags = self._fetch([self._finite_flags_of(access) for access in tensors])
        return [bool(own) and all(own) for own in flags]

    # These take the framework's `TensorAccess`, and return its tensors, on the device.

    @abstractmethod
    def _sample_of(self, access: Any) -> Any:
        """Returns a few of its elements."""

    @abstractmethod
    def _sums_of(self, access: Any) -> list[Any]:
        """Returns sums of its bits, which a change to any element shows in."""

    @abstractmethod
    def _finite_flags_of(self, access: Any) -> list[Any]:
        """Returns flags that are all true if it is finite, or none where the device cannot tell."""

    @abstractmethod
    def _fetch(self, groups: list[list[Any]]) -> list[bytes]:
        """Returns the bytes of each group of small tensors, with one wait."""


def _grouped(
    tensors: Mapping[_Name, "TensorAccess"],
) -> dict[Device, dict[_Name, "TensorAccess"]]:
    """Groups those that are not in host memory."""
    groups: dict[Device, dict[_Name, TensorAccess]] = {}
    for key, tensor in tensors.items():
        if tensor.device:
            groups.setdefault(tensor.device, {})[key] = tensor
    return groups


def summaries_of(
    sampled: Mapping[_Name, "TensorAccess"], hashed: Mapping[_Name, "TensorAccess"]
) -> dict[_Name, bytes]:
    """Returns some tensors' `sample` and the others' `digest`, with one wait for each device."""
    found = {key: tensor.sample() for key, tensor in sampled.items() if not tensor.device}
    found |= {key: tensor.digest() for key, tensor in hashed.items() if not tensor.device}
    sampled_on = _grouped(sampled)
    hashed_on = _grouped(hashed)
    for device in sampled_on | hashed_on:
        to_sample = sampled_on.get(device, {})
        to_hash = hashed_on.get(device, {})
        summaries = device.summarize(list(to_sample.values()), list(to_hash.values()))
        found.update(zip([*to_sample, *to_hash], summaries, strict=True))
    return found


def samples_of(tensors: Mapping[_Name, "TensorAccess"]) -> dict[_Name, bytes]:
    return summaries_of(tensors, {})


def digests_of(tensors: Mapping[_Name, "TensorAccess"]) -> dict[_Name, bytes]:
    return summaries_of({}, tensors)


def seen_finite(tensors: Mapping[_Name, "TensorAccess"]) -> set[_Name]:
    """Returns those that their devices find finite, without bringing them to the host."""
    found: set[_Name] = set()
    for device, own in _grouped(tensors).items():
        answers = device.see_finite(list(own.values()))
        found.update(key for key, is_finite in zip(own, answers, strict=True) if is_finite)
    return found
