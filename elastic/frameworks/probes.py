"""Ways to ask whether a library still has a private name, for the `_compat` modules."""

import functools
import inspect
import pkgutil

from elastic.versions import Probes


def attributes(owner: str, *names: str) -> Probes:
    """Returns probes for attributes of "module" or "module:Class", which they import."""
    return {_label(owner, name): functools.partial(_get, owner, name) for name in names}


def mentions(owner: str, *names: str) -> Probes:
    """Returns probes for an instance's attributes, or hooks, which some method must use.

    They read the class's code, since making an instance may be slow or have side effects.
    """
    return {_label(owner, name): functools.partial(find_mention, owner, name) for name in names}


def _label(owner: str, name: str) -> str:
    return f"{owner.replace(':', '.')}.{name}"


def _get(owner: str, name: str) -> object:
    return functools.reduce(getattr, name.split("."), pkgutil.resolve_name(owner))


def find_mention(owner: str, name: str) -> None:
    """Raises `AttributeError` if no method of that class uses the name."""
    for base in pkgutil.resolve_name(owner).__mro__:
        members = (getattr(member, "fget", member) for member in vars(base).values())
        for method in filter(inspect.isfunction, members):
            code = getattr(inspect.unwrap(method), "__code__", None)
            if code and (name in code.co_names or name in code.co_consts):
                return
    raise AttributeError(name)
