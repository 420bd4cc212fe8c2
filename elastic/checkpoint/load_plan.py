"""A live state beside a saved one: what goes where, and what does not fit. It changes nothing."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.entries import TensorEntry, nest
from elastic.checkpoint.state.flatten import FlatState, check_shard, unsupported
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.numbered import Groups
from elastic.checkpoint.state.optimizer import SavedOptimizer
from elastic.checkpoint.state.tensors import Frameworks, LocalTensor
from elastic.checkpoint.state.values import ByRank, Key, PerRank, UnsupportedError
from elastic.formatting import count

# Called once the tensors are filled. It puts values in place, and returns what stands at its key.
Finish = Callable[[], Any]


class LoadPlan:
    def __init__(
        self, live: object, saved: object, frameworks: Frameworks, rank: int, size: int, cast: bool
    ) -> None:
        self.fills: dict[Hashable, tuple[LocalTensor, LazyTensor, Key]] = {}
        self.missing: list[str] = []
        self.misshapen: list[str] = []
        # Saved keys that this rank has no place for, and those of them that an object would take.
        self.skipped: list[str] = []
        self.adoptable: list[str] = []
        # The groups of each optimizer that cannot be matched until its saved state has names.
        self.numbered: dict[Key, Groups] = {}
        # Set before `finish`: the saved keys that no rank has a place for.
        self.unclaimed: set[str] = set()
        self._frameworks = frameworks
        self._rank = rank
        self._size = size
        self._cast = cast
        self._made: dict[LazyTensor, object] = {}
        self.finish = self._match((), live, saved, False) or (lambda: live)

    def _match(self, key: Key, live: Any, saved: Any, adopting: bool) -> Finish | None:
        """None if what stands there stays."""
        try:
            if held := self._frameworks.local_tensor(live):
                return self._match_tensor(key, held, saved, adopting)
            if isinstance(live, PerRank):
                return self._match_per_rank(key, live, saved)
            if isinstance(live, dict):
                return self._match_dict(key, live, saved, adopting)
            if isinstance(saved, ByRank) and live is not None:
                return self._misfit(key, "a value with no PerRank", saved)
            if values.is_plain(live):
                return lambda: _replace(live, self._make(saved))
            if isinstance(live, list | tuple):
                return self._match_items(key, live, saved, adopting)
            unfolded = self._frameworks.handle_of(live, saved)
        except UnsupportedError as error:
            raise unsupported(key, error) from None
        if unfolded.numbered is not None:
            self.numbered[key] = unfolded.numbered
            return None
        finish = self._match(key, unfolded.state, saved, unfolded.open_ended)

        def restore() -> object:
            unfolded.restore(finish() if finish else unfolded.state)
            return live

        return restore

    def _match_tensor(
        self, key: Key, held: LocalTensor, saved: object, adopting: bool
    ) -> Finish | None:
        if not isinstance(saved, LazyTensor) or saved.shape != held.shape:
            return self._misfit(key, _describe(held), saved)
        if saved.dtype is not held.dtype:
            if not (saved.dtype.is_floating and held.dtype.is_floating):
                return self._misfit(key, _describe(held), saved)
            if not self._cast:
                return self._misfit(key, f"{_describe(held)}; cast=True converts it", saved)
        check_shard(key, held, self._rank)
        _, first, first_key = self.fills.setdefault(held.memory.identity(), (held, saved, key))
        if first is saved or first.equals(saved):
            return None
        mine = f"the same memory as {values.shown(first_key)}, whose saved values differ"
        return self._replace_or_misfit(key, mine, saved, adopting and held.layout is None)

    def _match_dict(
        self, key: Key, live: dict[Any, Any], saved: object, adopting: bool
    ) -> Finish | None:
        if not isinstance(saved, dict) or isinstance(saved, ByRank) != isinstance(live, ByRank):
            return self._replace_or_misfit(key, "a dict", saved, adopting)
        finishes = []
        for step, child in live.items():
            if step not in saved:
                self.missing.append(values.name_of((*key, step)))
            elif finish := self._match((*key, step), child, saved[step], adopting):
                finishes.append((step, finish))
        others = {values.name_of((*key, step)): step for step in saved if step not in live}
        self.skipped += others
        self.adoptable += others if adopting else ()

        def finish_dict() -> object:
            for step, finish in finishes:
                live[step] = finish()
            for name, step in others.items() if adopting else ():
                if name in self.unclaimed:
                    live[step] = self._make(saved[step])
            return live

        return finish_dict

    def _match_items(self, key: Key, live: Any, saved: object, adopting: bool) -> Finish | None:
        if not isinstance(saved, list | tuple) or len(saved) != len(live):
            return self._replace_or_misfit(key, count(len(live), "item"), saved, adopting)
        pairs = enumerate(zip(live, saved, strict=True))
        finishes = [self._match((*key, at), *pair, adopting) for at, pair in pairs]

        def finish_items() -> object:
            items = [end() if end else item for item, end in zip(live, finishes, strict=True)]
            return _replace(live, items if isinstance(live, list) else tuple(items))

        return finish_items

    def _match_per_rank(self, key: Key, live: PerRank, saved: object) -> Finish | None:
        rank = self._rank
        size = self._size
        merge = live.merge
        if not isinstance(saved, ByRank):
            # The script has wrapped it since, so each rank goes on from what all had.
            saved = ByRank({rank: saved})
            saved.world_size = size
        finish: Finish | None = None
        if saved.world_size != size and merge is None:
            return self._misfit(
                key, f"one for each of {size}; give PerRank a merge function", saved
            )
        if saved.world_size == size and rank not in saved:
            self.missing.append(values.name_of((*key, rank)))
        elif saved.world_size == size:
            # Open-ended, since no other rank could claim what this one lacks.
            before = len(self.adoptable)
            finish = self._match((*key, rank), live.value, saved[rank], adopting=True)
            self.unclaimed.update(self.adoptable[before:])

        def finish_per_rank() -> object:
            if merge and saved.world_size != size:
                merged = merge([self._make(value) for value in saved.values()], rank, size)
                live.value = self._put_merged(live.value, merged)
            elif finish:
                live.value = finish()
            return live

        return finish_per_rank

    def _put_merged(self, live: Any, merged: Any) -> Any:
        """Fills `live` with what a merge function has given, and returns what takes its place."""
        if self._frameworks.local_tensor(live):
            return live if self._copy_in_place(merged, live) else merged
        if isinstance(live, dict) and isinstance(merged, dict):
            items = {step: self._put_merged(live.get(step), new) for step, new in merged.items()}
            live.clear()
            dict.update(live, items)
            return live
        if isinstance(live, list | tuple) and isinstance(merged, list | tuple):
            if len(live) == len(merged):
                filled = map(self._put_merged, live, merged)
                merged = list(filled) if isinstance(merged, list) else tuple(filled)
            return _replace(live, merged)
        if values.is_plain(live) or isinstance(live, dict | list | tuple):
            return merged
        # The function may have made a new object, such as a generator with a seed of its own.
        state = self._frameworks.handle_of(merged).state if type(merged) is type(live) else merged
        is_optimizer = isinstance(state, dict) and SavedOptimizer.read(state) is not None
        if is_optimizer and not self._frameworks.handle_of(live).open_ended:
            self._put_optimizer(live, state)
            return live
        load = getattr(live, "load_state_dict", None) or getattr(live, "set_state_dict", None)
        (load or self._frameworks.handle_of(live).restore)(state)
        return live

    def _put_optimizer(self, live: object, state: object) -> None:
        """That state goes by the parameters' names, which the optimizer's own methods do not."""
        survey = FlatState(state, probe_tensors=False).describe()

        def lazy(key: Key, record: TensorEntry) -> LazyTensor:
            tensor = LazyTensor.of_array(survey.tensors[key].memory.read())
            return replace(tensor, framework=record.framework)

        saved = nest(survey.shared, lazy, {})
        inner = LoadPlan(live, saved, self._frameworks, self._rank, self._size, self._cast)
        if problems := inner.missing + inner.misshapen:
            raise CheckpointError(f"a merged optimizer does not fit: {problems[0]}")
        for held, tensor, _ in inner.fills.values():
            held.memory.write(partial(np.copyto, src=tensor.array(), casting="unsafe"))
        inner.finish()

    def _copy_in_place(self, source: object, target: object) -> bool:
        new = self._frameworks.local_tensor(source)
        old = self._frameworks.local_tensor(target)
        if not (new and old and (new.dtype, new.shape) == (old.dtype, old.shape)):
            return False
        old.memory.write(partial(np.copyto, src=new.memory.read()))
        return True

    def _replace_or_misfit(
        self, key: Key, mine: str, saved: object, adopting: bool
    ) -> Finish | None:
        return (lambda: self._make(saved)) if adopting else self._misfit(key, mine, saved)

    def _misfit(self, key: Key, mine: str, saved: object) -> Finish | None:
        self.misshapen.append(f"{values.shown(key)}: saved as {_describe(saved)}, here {mine}")
        return None

    def _make(self, saved: object) -> Any:
        return materialize(saved, self._frameworks.from_numpy, self._made)


def materialize(
    saved: Any, convert: Callable[[str, Any], object], made: dict[LazyTensor, object]
) -> Any:
    """A copy in which each tensor is read whole. `made` keeps ties."""
    if isinstance(saved, LazyTensor):
        if saved not in made:
            try:
                made[saved] = convert(saved.framework, saved.array())
            except MemoryError:
                why = f"a tensor of {saved.nbytes:,} bytes does not fit in memory"
                raise CheckpointError(f"{why}. Load into a sharded state.") from None
        return made[saved]
    if isinstance(saved, dict):
        copy = saved.copy() if not isinstance(saved, ByRank) else ByRank(saved)
        if isinstance(saved, ByRank):
            vars(copy).update(vars(saved))
        for step, child in saved.items():
            copy[step] = materialize(child, convert, made)
        return copy
    if isinstance(saved, list | tuple):
        return type(saved)(materialize(item, convert, made) for item in saved)
    return saved


def _replace(live: Any, new: Any) -> Any:
    """In place where that can be done, since the program may hold the list by another name."""
    if isinstance(live, list) and isinstance(new, list):
        live[:] = new
        return live
    if hasattr(live, "_fields") and isinstance(new, tuple) and len(new) == len(live):
        return type(live)(*new)
    return new


def _describe(saved: object) -> str:
    if isinstance(saved, LazyTensor | LocalTensor):
        return f"{saved.dtype}{list(saved.shape)}"
    if isinstance(saved, ByRank):
        return f"a value for each of {count(saved.world_size, 'rank')}"
    if isinstance(saved, list | tuple):
        return count(len(saved), "item")
    return "a dict" if isinstance(saved, dict) else repr(saved)[:60]
