"""Matches a live state with a saved one: what goes where, and what does not fit."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import fused, values
from elastic.checkpoint.state.entries import TensorEntry, nest
from elastic.checkpoint.state.flatten import FlatState, check_shard, unsupported
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.numbered import Groups
from elastic.checkpoint.state.optimizer import SavedOptimizer
from elastic.checkpoint.state.tensors import Frameworks, LocalTensor
from elastic.checkpoint.state.values import ByRank, Key, PerRank, UnsupportedError
from elastic.formatting import count

# Runs once the tensors are filled. It puts values in place, and returns what stands at its key.
Finish = Callable[[], Any]


class TensorFill(NamedTuple):
    """A live tensor, and the saved one to read into it."""

    target: LocalTensor
    source: LazyTensor
    key: Key


class LoadPlan:
    """One rank's plan for a load. Making it changes nothing in the live state.

    To carry it out, read the `fills`, and then call `finish`. Each `_match` method returns the
    `Finish` for its key, or None if what stands there stays. Its `adopting` is true inside an
    object with a `load_state_dict` of its own, which takes whatever was saved.
    """

    def __init__(
        self, live: object, saved: object, frameworks: Frameworks, rank: int, size: int, cast: bool
    ) -> None:
        # By the identity of the live memory, so that tied tensors are read once.
        self.fills: dict[Hashable, TensorFill] = {}
        self.missing: list[str] = []
        self.misshapen: list[str] = []
        # Saved keys that this rank has no place for, and those of them that an object would take.
        self.skipped: list[str] = []
        self.adoptable: list[str] = []
        # The groups of each optimizer that cannot be matched until its saved state has names.
        self.numbered: dict[Key, Groups] = {}
        # The caller sets this before `finish`: the saved keys that no rank has a place for.
        self.unclaimed: set[str] = set()
        self._frameworks = frameworks
        self._rank = rank
        self._size = size
        self._cast = cast
        self._open_objects = 0
        self._materialized: dict[LazyTensor, object] = {}
        self.finish = self._match((), live, saved, adopting=False) or (lambda: live)

    def release(self) -> None:
        """Lets go of the tensors now. Its closures refer back to it, and so would keep them."""
        vars(self).clear()

    def _match(self, key: Key, live: Any, saved: Any, *, adopting: bool) -> Finish | None:
        try:
            tensor = self._frameworks.local_tensor(live)
            if tensor:
                return self._match_tensor(key, tensor, saved, adopting=adopting)
            if isinstance(live, PerRank):
                return self._match_per_rank(key, live, saved)
            if isinstance(live, dict):
                return self._match_dict(key, live, saved, adopting=adopting)
            if isinstance(saved, ByRank) and live is not None:
                self._note_misfit(key, "a value with no PerRank", saved)
                return None
            if values.is_plain(live):
                # An optimizer has placeholders too, for what it drops.
                if not self._open_objects:
                    fused.check_parts_are_known(saved, fused.AS_ARGUMENT, key)
                return lambda: _replace_in_place(live, self._materialize(saved))
            if isinstance(live, list | tuple):
                return self._match_items(key, live, saved, adopting=adopting)
            return self._match_object(key, live, saved)
        except UnsupportedError as error:
            raise unsupported(key, error) from None

    def _match_object(self, key: Key, live: object, saved: object) -> Finish | None:
        handle = self._frameworks.handle_of(live, saved)
        if handle.numbered is not None:
            self.numbered[key] = handle.numbered
            return None
        self._open_objects += 1
        finish_state = self._match(key, handle.state, saved, adopting=handle.open_ended)
        self._open_objects -= 1

        def finish() -> object:
            handle.restore(finish_state() if finish_state else handle.state)
            return live

        return finish

    def _match_tensor(
        self, key: Key, live: LocalTensor, saved: object, *, adopting: bool
    ) -> Finish | None:
        if not isinstance(saved, LazyTensor) or saved.shape != live.shape:
            self._note_misfit(key, _summary(live), saved)
            return None
        if saved.dtype is not live.dtype:
            is_castable = saved.dtype.is_floating and live.dtype.is_floating
            if not (is_castable and self._cast):
                hint = "; cast=True converts it" if is_castable else ""
                self._note_misfit(key, _summary(live) + hint, saved)
                return None
        check_shard(key, live, self._rank)
        source = fused.in_order_of(live, saved, key)
        first = self.fills.setdefault(live.memory.identity(), TensorFill(live, source, key))
        if first.source is source or first.source.equals(source):
            return None
        here = f"the same memory as {values.shown(first.key)}, whose saved values differ"
        return self._adopt_or_misfit(key, here, saved, adopting=adopting and live.layout is None)

    def _match_dict(
        self, key: Key, live: dict[Any, Any], saved: object, *, adopting: bool
    ) -> Finish | None:
        if not isinstance(saved, dict) or isinstance(saved, ByRank) != isinstance(live, ByRank):
            return self._adopt_or_misfit(key, "a dict", saved, adopting=adopting)
        finishes = []
        for step, child in live.items():
            if step not in saved:
                self.missing.append(values.name_of((*key, step)))
                continue
            finish_child = self._match((*key, step), child, saved[step], adopting=adopting)
            if finish_child:
                finishes.append((step, finish_child))
        only_saved = {values.name_of((*key, step)): step for step in saved if step not in live}
        self.skipped += only_saved
        adoptable = only_saved if adopting else {}
        self.adoptable += adoptable

        def finish() -> object:
            for step, finish_child in finishes:
                live[step] = finish_child()
            for name, step in adoptable.items():
                if name in self.unclaimed:
                    live[step] = self._materialize(saved[step])
            return live

        return finish

    def _match_items(
        self, key: Key, live: list[Any] | tuple[Any, ...], saved: object, *, adopting: bool
    ) -> Finish | None:
        if not isinstance(saved, list | tuple) or len(saved) != len(live):
            return self._adopt_or_misfit(key, count(len(live), "item"), saved, adopting=adopting)
        finishes = [
            self._match((*key, index), item, saved[index], adopting=adopting)
            for index, item in enumerate(live)
        ]

        def finish() -> object:
            items = [
                finish_item() if finish_item else item
                for item, finish_item in zip(live, finishes, strict=True)
            ]
            return _replace_in_place(live, items if isinstance(live, list) else tuple(items))

        return finish

    def _match_per_rank(self, key: Key, live: PerRank, saved: object) -> Finish | None:
        rank = self._rank
        if not isinstance(saved, ByRank):
            # The script has wrapped it since, so each rank goes on from what all had.
            saved = ByRank({rank: saved})
            saved.world_size = self._size
        if saved.world_size != self._size:
            return self._match_other_world_size(key, live, saved)
        if rank not in saved:
            self.missing.append(values.name_of((*key, rank)))
            return None
        # It takes all that was saved, since no other rank could claim what this one lacks.
        known = len(self.adoptable)
        finish_value = self._match((*key, rank), live.value, saved[rank], adopting=True)
        self.unclaimed.update(self.adoptable[known:])

        def finish() -> object:
            if finish_value:
                live.value = finish_value()
            return live

        return finish

    def _match_other_world_size(self, key: Key, live: PerRank, saved: ByRank) -> Finish | None:
        merge = live.merge
        if merge is None:
            here = f"one for each of {self._size}; give PerRank a merge function"
            self._note_misfit(key, here, saved)
            return None

        def finish() -> object:
            saved_values = [self._materialize(value) for value in saved.values()]
            live.value = self._put_merged(live.value, merge(saved_values, self._rank, self._size))
            return live

        return finish

    def _put_merged(self, live: Any, merged: Any) -> Any:
        """Fills `live` with what a merge function has given, and returns what takes its place."""
        frameworks = self._frameworks
        if frameworks.local_tensor(live):
            was_copied = self._copy_if_alike(merged, live)
            return live if was_copied else merged
        if isinstance(live, dict) and isinstance(merged, dict):
            items = {step: self._put_merged(live.get(step), new) for step, new in merged.items()}
            live.clear()
            # Not its own `update`, with which a `Counter` would add.
            dict.update(live, items)
            return live
        if isinstance(live, list | tuple) and isinstance(merged, list | tuple):
            if len(live) == len(merged):
                filled = map(self._put_merged, live, merged)
                merged = list(filled) if isinstance(merged, list) else tuple(filled)
            return _replace_in_place(live, merged)
        if values.is_plain(live) or isinstance(live, dict | list | tuple):
            return merged
        # The function may have made a new object, such as a generator with a seed of its own.
        state = frameworks.handle_of(merged).state if type(merged) is type(live) else merged
        is_optimizer = isinstance(state, dict) and SavedOptimizer.read(state) is not None
        if is_optimizer and not frameworks.handle_of(live).open_ended:
            self._put_optimizer(live, state)
            return live
        load = getattr(live, "load_state_dict", None) or getattr(live, "set_state_dict", None)
        restore = load or frameworks.handle_of(live).restore
        restore(state)
        return live

    def _put_optimizer(self, live: object, state: object) -> None:
        """Loads a state that is keyed by name, which the optimizer's own methods cannot."""
        table = FlatState(state, probe_tensors=False).describe()

        def as_lazy(key: Key, entry: TensorEntry) -> LazyTensor:
            tensor = LazyTensor.of_array(table.tensors[key].memory.read())
            return replace(tensor, framework=entry.framework)

        saved = nest(table.shared, as_lazy, {})
        plan = LoadPlan(
            live, saved, self._frameworks, rank=self._rank, size=self._size, cast=self._cast
        )
        problems = plan.missing + plan.misshapen
        if problems:
            raise CheckpointError(f"a merged optimizer does not fit: {problems[0]}")
        for fill in plan.fills.values():
            fill.target.memory.write(partial(np.copyto, src=fill.source.array(), casting="unsafe"))
        plan.finish()

    def _copy_if_alike(self, source: object, target: object) -> bool:
        new = self._frameworks.local_tensor(source)
        old = self._frameworks.local_tensor(target)
        if not (new and old and (new.dtype, new.shape) == (old.dtype, old.shape)):
            return False
        old.memory.write(partial(np.copyto, src=new.memory.read()))
        return True

    def _adopt_or_misfit(
        self, key: Key, here: str, saved: object, *, adopting: bool
    ) -> Finish | None:
        if adopting:
            return lambda: self._materialize(saved)
        self._note_misfit(key, here, saved)
        return None

    def _note_misfit(self, key: Key, here: str, saved: object) -> None:
        self.misshapen.append(f"{values.shown(key)}: saved as {_summary(saved)}, here {here}")

    def _materialize(self, saved: object) -> Any:
        return materialize(saved, self._frameworks.from_numpy, self._materialized)


def materialize(
    saved: Any, convert: Callable[[str, Any], object], made: dict[LazyTensor, object]
) -> Any:
    """Returns a copy of a saved state in which each tensor is read whole.

    `convert` turns an array into a tensor of the named framework. `made` remembers the results,
    so that tied tensors stay tied.
    """
    if isinstance(saved, LazyTensor):
        if saved not in made:
            try:
                made[saved] = convert(saved.framework, saved.array())
            except MemoryError:
                why = f"a tensor of {saved.nbytes:,} bytes does not fit in memory"
                raise CheckpointError(f"{why}. Load into a sharded state.") from None
        return made[saved]
    if isinstance(saved, dict):
        copied = copy.copy(saved)
        for step, child in saved.items():
            copied[step] = materialize(child, convert, made)
        return copied
    if isinstance(saved, list | tuple):
        return type(saved)(materialize(item, convert, made) for item in saved)
    return saved


def _replace_in_place(live: Any, new: Any) -> Any:
    """Returns what takes the place of `live`. A list stays, since the script may hold it too."""
    if isinstance(live, list) and isinstance(new, list):
        live[:] = new
        return live
    if hasattr(live, "_fields") and isinstance(new, tuple) and len(new) == len(live):
        return type(live)(*new)
    return new


def _summary(saved: object) -> str:
    if isinstance(saved, LazyTensor | LocalTensor):
        return f"{saved.dtype}{list(saved.shape)}"
    if isinstance(saved, ByRank):
        return f"a value for each of {count(saved.world_size, 'rank')}"
    if isinstance(saved, list | tuple):
        return count(len(saved), "item")
    return "a dict" if isinstance(saved, dict) else repr(saved)[:60]
