"""What a state was made of when its loop began, which is what a restart builds and loads into.

An entry that the loop has added or reshaped is loaded as a copy. An object cannot be rebuilt, so
a change to one that its state does not show is refused when it happens.
"""

import contextlib
import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.checkpoint.state.values import Key
from elastic.runtime.optim.sharded import ShardedOptimizerBase
from elastic.runtime.recovery.state.contents import MAX_DEPTH, StateContents, is_model

# The form of a plain value, in whose place anything loads, and that of an object.
_PLAIN = "plain"
_OBJECT = "object"


class _Function(NamedTuple):
    """A scheduler's function, which its state does not hold."""

    identity: object
    # Its code and the plain values that it has bound, such as a number of warm-up steps.
    definition: list[object]

    def is_like(self, other: "_Function") -> bool:
        return self.identity == other.identity or self.definition == other.definition


class _Construction(NamedTuple):
    """How the script has made a model, an optimizer or a scheduler."""

    kind: type
    # The names of a model's parameters.
    parameters: set[str]
    # The ids of an optimizer's parameters, by group.
    groups: list[list[int]]
    # A scheduler's lists of one function for each group.
    functions: list[list[_Function]]
    # What Paddle's optimizers hold, such as their schedulers.
    attachments: list[object]


class Outline:
    """Remembers the structure of a state at the start of its loop, and checks later ones."""

    def __init__(self, state: object) -> None:
        self._forms = dict(_forms_in((), state))
        self._constructions = _constructions_in(StateContents(state))
        # The names of the entries that have ever been added or reshaped, as an ordered set.
        self.reshaped: dict[str, None] = {}
        # As the latest steps began.
        self._latest = self._constructions
        # The schedulers that this epoch's code has made, which a restart runs again.
        self._remade: dict[str, _Construction] = {}

    def begin_steps(self, contents: StateContents) -> None:
        """Notes the schedulers that the code at the top of an epoch has made anew."""
        earlier = self._latest
        self._latest = _constructions_in(contents)
        self._remade = {
            name: construction
            for name, construction in self._latest.items()
            if name not in earlier
            or _first_identities(construction) != _first_identities(earlier[name])
            or construction.attachments != earlier[name].attachments
        }

    def check(self, contents: StateContents) -> None:
        """Notes what the loop has reshaped, and refuses what a restart could not rebuild."""
        for name, construction in _constructions_in(contents).items():
            _check_construction(name, construction, first=self._constructions.get(name))
            on_restart = self._remade.get(name) or self._constructions.get(name)
            if on_restart:
                _check_functions(name, construction, on_restart=on_restart)
        for key, form in _forms_in((), contents.state):
            first = self._forms.get(key)
            is_in_first_dict = self._forms.get(key[:-1]) is dict
            is_new = first is None and is_in_first_dict and form not in (_PLAIN, _OBJECT)
            is_reshaped = first not in (None, form, _PLAIN, _OBJECT) and form != _OBJECT
            if is_new or is_reshaped:
                self.reshaped[values.name_of(key)] = None


def _forms_in(key: Key, value: Any) -> Iterator[tuple[Key, Hashable]]:
    yield key, _form_of(value)
    if isinstance(value, dict) and len(key) < MAX_DEPTH:
        for child_key, child in value.items():
            yield from _forms_in((*key, child_key), child)


def _form_of(value: Any) -> Hashable:
    """Returns what must be alike for a saved value to load into this one."""
    if isinstance(value, dict):
        return dict
    if values.is_plain(value):
        return _PLAIN
    if isinstance(value, list | tuple):
        forms = tuple(map(_form_of, value))
        return _OBJECT if _OBJECT in forms else forms
    if hasattr(type(value), "shape") and hasattr(type(value), "dtype"):
        return tuple(value.shape), str(value.dtype)
    return _OBJECT


def _constructions_in(contents: StateContents) -> dict[str, _Construction]:
    constructions = {}
    all_names = [name for parameter in contents.parameters.values() for name in parameter.names]
    for name, value in contents.entries.items():
        if not (is_model(value) or callable(getattr(value, "step", None))):
            continue
        groups = []
        function_lists = []
        attachments = []
        for framework in contents.frameworks:
            function_lists += framework.functions_of(value)
            attachments += framework.attachments_of(value)
            # A sharded optimizer makes its own groups, and takes no new ones.
            if not isinstance(value, ShardedOptimizerBase):
                groups += framework.groups_of(value)
        constructions[name] = _Construction(
            type(value),
            parameters={own for own in all_names if own.startswith(f"{name}/")},
            groups=[list(map(id, group["params"] or ())) for group in groups],
            functions=[list(map(_describe_function, functions)) for functions in function_lists],
            attachments=attachments,
        )
    return constructions


def _describe_function(function: Any) -> _Function:
    # It may hold a model, which the script frees after the loop.
    identity = weakref.ref(function) if type(function).__weakrefoffset__ else function
    bound = [*getattr(function, "args", ()), *getattr(function, "keywords", {}).values()]
    function = getattr(function, "func", function)
    bound += getattr(function, "__defaults__", None) or ()
    bound += getattr(function, "__dict__", {}).values()
    for cell in getattr(function, "__closure__", None) or ():
        # Its variable may have no value yet.
        with contextlib.suppress(ValueError):
            bound.append(cell.cell_contents)
    code = getattr(function, "__code__", type(function))
    return _Function(identity, [code, *filter(values.is_plain, bound)])


def _first_identities(construction: _Construction) -> list[object]:
    return [function.identity for functions in construction.functions for function in functions[:1]]


def _check_construction(
    name: str, construction: _Construction, *, first: _Construction | None
) -> None:
    """Refuses an object that a restart, which makes only `first`, could not load into."""
    kind = construction.kind.__name__
    if first is None:
        # A scheduler that each epoch makes anew is there again by the time its state is loaded.
        if construction.groups or hasattr(construction.kind, "named_parameters"):
            raise CheckpointError(
                f"the loop has put a {kind} in the state as {name}, and a restart could not make "
                "one to load into. Make it before the loop, and put it in the state there."
            )
        return
    if hasattr(construction.kind, "named_parameters"):
        changed = sorted(construction.parameters ^ first.parameters)
        if changed:
            raise CheckpointError(
                f"the loop has added or removed {changed[0]}, so a restart could not load {name} "
                "into the model that the script begins with. Change the model before the loop, or "
                "between two loops of job.steps."
            )
        return
    pairs = zip(first.groups, construction.groups, strict=False)
    has_first_parameters = len(construction.groups) >= len(first.groups) and all(
        now[: len(earlier)] == earlier for earlier, now in pairs
    )
    if kind != first.kind.__name__ or not has_first_parameters:
        raise CheckpointError(
            f"the loop has made {name} another kind of object, or given it other parameters, and "
            f"a restart would load it into the {first.kind.__name__} that the script begins with. "
            "Make both before the loop and keep each under a key of its own, or give each stage a "
            "loop of its own."
        )


def _check_functions(name: str, construction: _Construction, *, on_restart: _Construction) -> None:
    """Refuses a scheduler, or its functions, that a restart would not make."""
    if construction.attachments != on_restart.attachments:
        raise CheckpointError(
            f"the loop has given {name} another scheduler, or another kind of clip or decay, and "
            "a restart would go back to the first. Keep one, such as a LambdaDecay, and change its "
            "numbers, or set a new one at the top of every epoch, or give each stage its own loop."
        )
    for earlier, now in zip(on_restart.functions, construction.functions, strict=False):
        # A restart gives each added group the last of them.
        if not all(map(_Function.is_like, now, earlier + earlier[-1:] * len(now))):
            raise CheckpointError(
                f"the loop has given {name} a new function, or one with other numbers, which "
                "cannot be saved. Write one function of the step for the whole schedule. Give an "
                "added group the function of the last group, or make the optimizer with all its "
                "groups before the loop, and keep their parameters frozen until they are to train."
            )
