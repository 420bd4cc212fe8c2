"""Draws the order of each pass over a loader: that of one process, on any rank and restart."""

import dataclasses
import itertools
import json
import logging
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from elastic.errors import TrainingError
from elastic.runtime.barrier import broadcast_text
from elastic.runtime.data.fingerprint import fingerprint
from elastic.runtime.data.loaders import rng, state
from elastic.runtime.data.loaders.adapter import LoaderAdapter
from elastic.runtime.data.prefetch import try_in_child
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.job_mesh import JobMesh

log = logging.getLogger(__name__)


@dataclass
class LastPass:
    """A sampler's latest pass. Snapshots and checkpoints hold it, by the names of its fields."""

    loader_name: str
    number: int
    # The first pass that this sampler object has given.
    first_number: int
    # The fingerprint of its own generators before that one.
    initial: str
    # Its own generators' states before this pass, and at the time of the snapshot.
    before: list[str]
    now: list[str]
    # The fingerprints of the batches, and of the settings of `job.steps`.
    order: str
    settings: str


class _Drawn(NamedTuple):
    loader: LoaderAdapter
    last: LastPass


class PassHistory:
    """The last pass of each loader that this process, or the one that it resumes, has made."""

    def __init__(self) -> None:
        self.drawn: dict[str, _Drawn] = {}
        self.restored: dict[str, LastPass] = {}

    def dump(self) -> list[dict[str, Any]]:
        passes = dict(self.restored)
        for name, (loader, last) in self.drawn.items():
            now = rng.capture(loader.own_generators())
            passes[name] = dataclasses.replace(last, now=now)
        return [vars(last) for last in passes.values()]

    def load(self, saved: list[dict[str, Any]]) -> None:
        self.restored = {fields["loader_name"]: LastPass(**fields) for fields in saved}


HISTORY = PassHistory()
state.SECTIONS["passes"] = HISTORY

# By the name of the data.
_loops: Counter[str] = Counter()


def count_pass(data_name: str) -> int:
    """Returns how many earlier loops outside `job.epochs` have had that data.

    A script with its own loop of epochs wants a new order in each too. A restart counts alike,
    since it calls `job.steps` for the loops that it skips.
    """
    _loops[data_name] += 1
    return _loops[data_name] - 1


class PassSampler:
    """Draws a whole pass's batches from a loader's sampler, and checks that they can resume."""

    def __init__(
        self, mesh: JobMesh, loader: LoaderAdapter, *, batches: int, seed: int, settings: str
    ) -> None:
        self._mesh = mesh
        self._loader = loader
        self._batches = batches
        self._seed = seed
        self._settings = settings

    def draw(self, number: int, *, is_resumed: bool) -> list[Any]:
        """Returns the batches of a pass. `is_resumed`: its first steps are in the state."""
        loader = self._loader
        generators = loader.own_generators()
        saved = HISTORY.restored.pop(loader.name, None)
        initial = fingerprint(rng.capture(generators))
        # The saved pass, if the state is from the middle of this one.
        resumed = saved if saved and is_resumed and saved.number == number else None
        earlier = self._earlier_pass()
        if saved and not earlier and (resumed or _is_same_sampler(saved, initial)):
            log.debug("bringing %s up to its saved pass %d", loader.name, saved.number)
            earlier = saved
            self._catch_up(saved, is_resumed=resumed is not None)
        first_number = earlier.first_number if earlier else number

        before = self._states_of_rank_0(rng.capture(generators))
        is_first_draw = loader.name not in HISTORY.drawn
        trial = self._try_in_child(number, first_number) if is_first_draw else None
        # Only rank 0's generators move on, since only they count.
        with rng.kept(generators if self._mesh.rank else []):
            rng.restore(generators, before)
            batches = self._draw(number, first_number)
        order = fingerprint(batches)
        self._check_length(len(batches))
        self._check_same_everywhere(order, trial)
        if resumed and resumed.settings == self._settings and resumed.order != order:
            raise TrainingError(
                f"{self._sampler_name} gives other batches than it gave before the restart, so "
                "some samples would be repeated, and others skipped. Put what its order depends "
                "on, such as its weights, in the state. To go on anyway, give job.steps another "
                "seed=."
            )
        last = LastPass(
            loader_name=loader.name,
            number=number,
            first_number=first_number,
            initial=earlier.initial if earlier else initial,
            before=before,
            now=[],
            order=order,
            settings=self._settings,
        )
        HISTORY.drawn[loader.name] = _Drawn(loader, last)
        return batches

    @property
    def _sampler_name(self) -> str:
        return f"the loader's {type(self._loader.samplers[-1]).__name__}"

    def _earlier_pass(self) -> LastPass | None:
        """Returns the last that this process has drawn, unless the script has made all anew."""
        drawn = HISTORY.drawn.get(self._loader.name)
        if drawn is None:
            return None
        is_same = drawn.loader.samplers[-1] is self._loader.samplers[-1]
        # A new loader for each epoch may be given the same generator.
        states = rng.capture(self._loader.own_generators())
        shares_generators = states == rng.capture(drawn.loader.own_generators())
        if is_same or (states and shares_generators and not self._loader.has_custom_sampler):
            return drawn.last
        return None

    def _catch_up(self, saved: LastPass, is_resumed: bool) -> None:
        """Brings a new process's sampler to where the saved one was."""
        if self._loader.has_custom_sampler:
            # It may count its passes, or shuffle a list in place.
            stop = saved.number if is_resumed else saved.number + 1
            for number in range(saved.first_number, stop):
                self._draw(number, saved.first_number)
        states = saved.before if is_resumed else saved.now
        rng.restore(self._loader.own_generators(), states)

    def _states_of_rank_0(self, states: list[str]) -> list[str]:
        """Returns rank 0's states, since it may have validated alone with the same generator."""
        text = broadcast_text(self._mesh, json.dumps(states), "begun to read its loader")
        agreed: list[str] = json.loads(text)
        return agreed

    def _draw(self, number: int, first_number: int) -> list[Any]:
        loader = self._loader
        # A script may count its epochs otherwise, and has then told the sampler.
        own_epochs = [sampler.epoch for sampler in loader.distributed_samplers]
        with (
            rng.globals_seeded(derive_seed(self._seed, "epoch", number)),
            loader.in_one_process(),
        ):
            loader.set_epoch(next(filter(None, own_epochs), number))
            batches = loader.start_sampler(is_first_pass=number == first_number)
            # One more, so that the sampler runs to its end, and an endless one is found out.
            return [_copied(batch) for batch in itertools.islice(batches, self._batches + 1)]

    def _try_in_child(self, number: int, first_number: int) -> str | None:
        """Returns the order that another process draws, where no other rank can show it."""
        if self._mesh.sizes.world_size > 1 or not self._loader.has_custom_sampler:
            return None

        def trial() -> str:
            return fingerprint(self._draw(number, first_number))

        return try_in_child(trial, self._mesh.backend.prepare_loader)

    def _check_length(self, found: int) -> None:
        if found != self._batches:
            gives = "more" if found > self._batches else found
            raise TrainingError(
                f"len() of the loader is {self._batches}, and its sampler gives {gives} batches. "
                "Make __len__ say how many it gives. If that depends on the epoch, call its "
                "set_epoch before job.steps."
            )

    def _check_same_everywhere(self, order: str, trial: str | None) -> None:
        if trial not in (None, order):
            raise TrainingError(
                f"{self._sampler_name} gives another order in each process, so it could not "
                "resume. Have it draw from the global generators or from one that it holds, or "
                "seed it by set_epoch."
            )
        if broadcast_text(self._mesh, order, "drawn its loader's order") != order:
            raise TrainingError(
                f"{self._sampler_name} gives other batches on rank {self._mesh.rank} than on rank "
                "0. Give every rank the sampler of one process, over the whole dataset, with no "
                "seed from the rank or the clock: job.steps deals out the batches."
            )


def _is_same_sampler(saved: LastPass, initial: str) -> bool:
    """Returns whether the script kept one sampler through its passes, not seeded anew."""
    is_kept = saved.first_number == 0 or saved.first_number < saved.number
    return is_kept and saved.initial == initial


def _copied(batch: Any) -> Any:
    """Returns a batch as a new list, since a sampler may refill one list, or yield tensors."""
    if _is_array(batch):
        return batch.tolist()
    if not isinstance(batch, list):
        return batch
    if batch and _is_array(batch[0]):
        return [_copied(index) for index in batch]
    return batch[:]


def _is_array(value: object) -> bool:
    return hasattr(value, "tolist")
