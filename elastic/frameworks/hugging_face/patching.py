"""Setting an object's attributes for the length of a `with` block."""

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
