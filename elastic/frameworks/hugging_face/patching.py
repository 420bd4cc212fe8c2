"""Sets the attributes of an object or a class for the length of a `with` block."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def patched(holder: object, **values: object) -> Iterator[None]:
    """Sets attributes of the instance, which may hide its class's methods, and puts them back."""
    before = {name: vars(holder)[name] for name in values if name in vars(holder)}
    vars(holder).update(values)
    try:
        yield
    finally:
        for name in values.keys() - before.keys():
            del vars(holder)[name]
        vars(holder).update(before)


@contextlib.contextmanager
def patched_class(kind: type, **values: object) -> Iterator[None]:
    """Replaces attributes that the class itself defines, such as properties, and puts them back."""
    before = {name: vars(kind)[name] for name in values}
    for name, value in values.items():
        setattr(kind, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(kind, name, value)
