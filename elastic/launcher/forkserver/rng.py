"""Watches and reseeds the global random number generators, which workers must not share."""

import contextlib
import importlib.machinery
import sys
from collections.abc import Iterator, Sequence
from types import ModuleType

from elastic.framework import FRAMEWORKS, imported_plugins, plugin_of

_OWNERS = ("random", "numpy.random", *FRAMEWORKS)
# It draws an id for links, which workers may share. Paddle imports it, through httpx.
_DRAWS_AN_ID = "rich.style"


def reseed() -> None:
    """Gives a newly forked worker seeds of its own."""
    # Python reseeds `random` by itself after a fork.
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()
    for plugin in imported_plugins():
        plugin.reseed()


@contextlib.contextmanager
def watching() -> Iterator[set[str]]:
    """Yields a set, which afterwards has the modules whose generator was seeded or drawn from."""
    used: set[str] = set()
    states = {name: _state(name) for name in _OWNERS if name in sys.modules}
    finder = _InitialStateHook(states)
    sys.meta_path.insert(0, finder)
    try:
        yield used
    finally:
        sys.meta_path.remove(finder)
    used.update(name for name, state in states.items() if _state(name) != state)


class _InitialStateHook:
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
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return spec
        loader = spec.loader

        def exec_module(module: ModuleType) -> None:
            del vars(loader)["exec_module"]
            if name == _DRAWS_AN_ID:
                random = importlib.import_module("random")
                state = random.getstate()
                loader.exec_module(module)
                random.setstate(state)
            else:
                loader.exec_module(module)
                self._states[name] = _state(name)

        vars(loader)["exec_module"] = exec_module
        return spec


def _state(owner: str) -> object:
    if owner == "random":
        return sys.modules[owner].getstate()
    if owner == "numpy.random":
        _, key, *position = sys.modules[owner].get_state()
        return key.tobytes(), position
    return plugin_of(owner).generator_state()
