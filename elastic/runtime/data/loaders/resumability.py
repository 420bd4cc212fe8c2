"""Finds and words the reasons why a script's own iterator could not be resumed."""

import itertools
import threading
from collections import Counter
from collections.abc import Hashable
from types import FrameType

from elastic.runtime.data.fingerprint import fingerprint
from elastic.runtime.data.loaders import rng
from elastic.runtime.data.loaders.adapter import LoaderAdapter
from elastic.runtime.data.prefetch import try_in_child
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.iterator import is_generator

FIX = "Give the loader to job.steps, as in job.steps(loader, state, global_batch=...)"
READS_AHEAD = (
    "something reads the script's loader ahead of the steps, as a prefetcher does, so a restart "
    f"would skip the batches that it holds. {FIX}, or leave reading ahead to the loader's workers."
)
# A trial pass over a longer sampler, or an endless one, is cut short.
_TRIAL_BATCHES = 100_000
# A wrapper that reads ahead draws more in the first of these than in the second.
_STEPS_COMPARED = 2
_SET_UP = ("__init__", "__iter__")


class ReadAheadDetector:
    """Notices a wrapper that draws batches before the step that uses them.

    It draws in a thread, or while it is set up, or more in its first step than in its second.
    """

    def __init__(self) -> None:
        self._is_evident = False
        # For each of the first steps, the draws that each call of a wrapper has caused.
        self._steps: list[Counter[Hashable]] = [Counter()]

    def note_draw(self, frame: FrameType | None, *, loop_thread: int) -> None:
        """Notes a draw from the loader, made by that frame."""
        self._is_evident |= threading.get_ident() != loop_thread
        if self._has_counted or frame is None:
            return
        if not is_generator(frame):
            self._is_evident |= _is_set_up(frame) or _is_set_up(frame.f_back)
        if call := _outermost_wrapper_call(frame):
            self._steps[-1][call] += 1

    def end_step(self) -> None:
        if not self._has_counted:
            self._steps.append(Counter())

    def stop_counting(self) -> None:
        """Gives up comparing steps, since the script has drawn more in order to find its place."""
        self._steps = [Counter() for _ in range(_STEPS_COMPARED + 1)]

    @property
    def _has_counted(self) -> bool:
        return len(self._steps) > _STEPS_COMPARED

    @property
    def is_found(self) -> bool:
        if self._is_evident or not self._has_counted:
            return self._is_evident
        first, second, _ = self._steps
        return any(first[call] > draws for call, draws in second.items())


def _is_set_up(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_name in _SET_UP and not is_generator(frame)


def _outermost_wrapper_call(frame: FrameType) -> Hashable | None:
    """Returns the place in the code that has advanced the outermost iterator on the stack."""
    call = None
    while frame.f_back:
        if is_generator(frame) or frame.f_code.co_name == "__next__":
            call = frame.f_back.f_code, frame.f_back.f_lasti
        frame = frame.f_back
    return call


def try_sampler(loader: LoaderAdapter, mesh: JobMesh) -> tuple[bool, bool]:
    """Returns whether a pass's order depends on earlier passes, and whether a number shows it.

    Generators and the epoch do not count, since a restart sets those. It is tried in a child
    process, which leaves the sampler as it is.
    """

    def trial() -> tuple[bool, bool]:
        generators = [*rng.host_generators(), *loader.own_generators()]
        epoch = loader.epoch
        orders = []
        numbers = []
        # The first may only finish the pass that is under way.
        for _ in range(3):
            if epoch is not None:
                loader.set_epoch(epoch)
            with rng.kept(generators):
                orders.append(list(itertools.islice(loader.index_sampler, _TRIAL_BATCHES)))
            numbers.append(loader.sampler_numbers)
        return fingerprint(orders[1]) != fingerprint(orders[2]), numbers[1] != numbers[2]

    return try_in_child(trial, mesh.backend.prepare_loader) or (False, False)


def describe_stateful(loader: LoaderAdapter) -> str:
    """Returns the refusal of a sampler whose order depends on its earlier passes."""
    return (
        f"the order that the loader's {type(loader.samplers[-1]).__name__} gives does not follow "
        f"from its generators and its epoch, so a restart would change it. {FIX}, or have the "
        "sampler work out each order from set_epoch."
    )


def describe_resize(loader: LoaderAdapter, *, saved_batch: int | None, data_size: int) -> str:
    """Returns the refusal of a loader that has other batches on this size."""
    problem = "the script draws from its own loader, which has other batches on another number of "
    if not (saved_batch and loader.distributed_samplers):
        return f"{problem}data ranks. {FIX}, or run on one size only."
    choice = "or run on the earlier size"
    if saved_batch % data_size == 0:
        choice = f"or give it batch_size={saved_batch} // job.mesh.data_size"
    return (
        f"{problem}data ranks: together they drew {saved_batch} samples at a time, and would now "
        f"draw {loader.batch_of_all_ranks}. {FIX}, {choice}."
    )
