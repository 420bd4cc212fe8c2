"""Tracks a state's frozen weights, which snapshots and checkpoints refer to by a name.

They are a state of their own: one dict, in which each has the name of its key in the whole.
"""

from collections.abc import Callable, Container, Hashable, Iterable

from xxhash import xxh3_64_hexdigest

from elastic.checkpoint.state import values
from elastic.checkpoint.state.devices import digests_of
from elastic.checkpoint.state.entries import Entries, Value
from elastic.checkpoint.state.flatten import FlatState
from elastic.checkpoint.state.values import Key
from elastic.snapshot.metadata import TrainingProgress

# Fewer bytes than this are hashed while training waits.
_WORTH_A_THREAD = 4 << 20


class FrozenWeights:
    """Names the frozen weights, and notices when they change.

    A write through `.data` may show only in a hash of every byte. That takes about as long as a
    copy, so it runs beside the training, and a snapshot counts only once the hashes agree.
    """

    def __init__(self) -> None:
        # The same on all ranks, and None if no rank has any.
        self.name: str | None = None
        # Of this rank's, when they got that name. None fits no weights.
        self._stamps: dict[Key, Hashable] | None = {}
        self._digests: dict[Key, bytes] = {}
        # Hashed before each snapshot: all if they are few, else those that have changed before.
        self._hashed_first: set[Key] = set()

    def inherit(self, name: str, stored: Container[Key], flat: FlatState) -> None:
        """Takes over the name from a restored state's source, whose frozen keys are `stored`."""
        were_all_frozen = all(key in stored for key in flat.frozen)
        has_any_thawed = any(key in stored for key in flat.tensors)
        self.name = name
        if were_all_frozen and not has_any_thawed:
            self._remember(flat)
        else:
            self._stamps = None

    def have_changed(self, flat: FlatState, *, hash_all: bool) -> bool:
        """Whether they have changed. Without `hash_all`, only `background_check` is sure."""
        if _stamps_of(flat) != self._stamps:
            return True
        keys = [key for key in flat.frozen if hash_all or key in self._hashed_first]
        return bool(_digests_of(flat, keys).items() - self._digests.items())

    def background_check(self, flat: FlatState) -> Callable[[], bool] | None:
        """Returns a function that says whether the rest are unchanged, if there is a rest."""
        digests = self._digests
        rest = {
            key: fingerprint.memory
            for key, fingerprint in flat.fingerprints.items()
            if key not in self._hashed_first
        }

        def are_unchanged() -> bool:
            changed = {key for key, digest in digests_of(rest).items() if digest != digests[key]}
            # So that a weight which changes in every step does not spoil every snapshot.
            self._hashed_first = self._hashed_first | changed
            return not changed

        return are_unchanged if rest else None

    def rename(self, flat: FlatState, exist: bool, progress: TrainingProgress) -> None:
        """Gives them a new name. Every rank calls it if they have changed on any."""
        moment = f"{progress.run}/{progress.era}/{progress.loop}/{progress.step}/{progress.epoch}"
        self.name = xxh3_64_hexdigest(moment.encode()) if exist else None
        self._remember(flat)

    def _remember(self, flat: FlatState) -> None:
        fingerprints = flat.fingerprints
        self._stamps = _stamps_of(flat)
        self._digests = _digests_of(flat, fingerprints)
        if sum(fingerprint.nbytes for fingerprint in fingerprints.values()) < _WORTH_A_THREAD:
            self._hashed_first = set(fingerprints)


def _stamps_of(flat: FlatState) -> dict[Key, Hashable]:
    return {key: fingerprint.stamp for key, fingerprint in flat.fingerprints.items()}


def _digests_of(flat: FlatState, keys: Iterable[Key]) -> dict[Key, bytes]:
    return digests_of({key: flat.fingerprints[key].memory for key in keys})


def state_of(flat: FlatState) -> dict[str, object]:
    """Returns the frozen weights as a state of their own."""
    return {values.name_of(key): tensor for key, tensor in flat.frozen.items()}


def keys_in(table: Entries) -> frozenset[Key]:
    """Returns the keys at which a table refers to frozen weights."""
    return frozenset(
        key for key, entry in table.items() if isinstance(entry, Value) and entry.kind == "frozen"
    )
