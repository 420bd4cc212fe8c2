"""The global random number generators, which each worker must have to itself."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

from elastic.framework import FRAMEWORKS, imported_plugins, plugin_of

_OWNERS = ("random", "numpy.random", *FRAMEWORKS)
# It draws an id for links, which workers may share. Paddle imports it, through httpx.
_DRAWS_AN_ID = "rich.style"


def reseed() -> None:
    # Python reseeds `random` by itself after a fork.
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()
    for plugin in imported_plugins():
        plugin.reseed()


@contextlib.contextmanager
def watching() -> Iterator[set[str]]:
    """Afterwards the set holds the modules whose generator was seeded or drawn from."""
    used: set[str] = set()
    states = {name: _state(name) for name in _OWNERS if name in sys.modules}
    finder = _FirstStates(states)
    sys.meta_path.insert(0, finder)
    try:
        yield used
    finally:
        sys.meta_path.remove(finder)
    used.update(name for name, state in states.items() if _state(name) != state)


class _FirstStates:
    """Notes a generator's state once its module has loaded, before the importer can seed it."""

    def __init__(self, states: dict[str, object]) -> None:
        self._states = states

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in (*_OWNERS, _DRAWS_AN_ID):
            return None
        others = (f for f in sys.meta_path if f is not self and hasattr(f, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None and isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            loader: Any = spec.loader

            def load_and_note(module: ModuleType) -> None:
                del loader.exec_module
                loader.exec_module(module)
                self._states[name] = _state(name)

            def load_and_undo(module: ModuleType) -> None:
                del loader.exec_module
                random = importlib.import_module("random")
                state = random.getstate()
                loader.exec_module(module)
                random.setstate(state)

            loader.exec_module = load_and_undo if name == _DRAWS_AN_ID else load_and_note
        return spec


def _state(owner: str) -> object:
    if owner == "random":
        return sys.modules[owner].getstate()
    if owner == "numpy.random":
        _, key, *position = sys.modules[owner].get_state()
        return key.tobytes(), position
    return plugin_of(owner).generator_state()
