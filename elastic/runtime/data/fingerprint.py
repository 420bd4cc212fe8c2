"""Hashes a sample, or an order of samples, so that another process can recognise it."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_hexdigest


def fingerprint(sample: object) -> str:
    """Returns a hash of the texts, bytes and numbers in a value. Checkpoints hold such hashes."""
    return xxh3_64_hexdigest(b"\0".join(_contents(sample)))


def _contents(value: Any) -> Iterator[bytes]:
    """Yields nothing for an object of another kind, whose text might hold its address."""
    if isinstance(value, str):
        yield value.encode(errors="replace")
    elif isinstance(value, bytes | bytearray):
        yield bytes(value)
    elif isinstance(value, Mapping):
        for key in sorted(value, key=str):
            yield from _contents(value[key])
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _contents(getattr(value, field.name, None))
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= {int, float}:
        for item in value:
            yield from _contents(item)
    else:
        try:
            array = np.asarray(value)
        except (TypeError, ValueError, RuntimeError):
            # As for a tensor on a device.
            return
        if not array.dtype.hasobject:
            yield array.tobytes()
