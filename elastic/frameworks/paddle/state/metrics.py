"""Finds, saves and restores the metrics of `paddle.metric`, and their subclasses.

The module implements `runtime.recovery.state.metrics.Metrics`, which documents each function.
Such a metric declares no states, so its sums are those attributes that have been seen to change.
"""

import contextlib
import copy
import json
import weakref
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle

from elastic.checkpoint.state import values
from elastic.collectives.group import Group
from elastic.runtime.recovery.state.contents import is_model
from elastic.runtime.script_code import is_script_module
from elastic.runtime.script_objects import walk

# A longer list holds samples, and not a count for each of a few classes.
_MAX_COUNTS = 64


@dataclass
class _History:
    """What has become of one metric since it was first seen."""

    # Its attributes then, as JSON.
    first: dict[str, str]
    changed: set[str] = field(default_factory=set)
    # Of its counts after every step. Ranks that have had other samples hardly agree in it.
    checksum: int = 0


# By the metric's id, since a subclass need not be hashable.
_histories: dict[int, _History] = {}


def find(variables: Iterator[tuple[str, object]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    seen: set[int] = set()
    pending = list(variables)
    for variable, root in pending:
        for name, value in walk(variable, root, depth=1, stops_at=is_model):
            is_metric = issubclass(type(value), paddle.metric.Metric)
            if id(value) in seen or not (is_metric or issubclass(type(value), paddle.nn.Layer)):
                continue
            seen.add(id(value))
            if not is_metric:
                pending += _attributes_of_layers(name, value)
                continue
            while name in found:
                name += "+"
            found[name] = value
            _history_of(value)
            pending += [(f"{name}.{key}", inner) for key, inner in vars(value).items()]
    return found


def _attributes_of_layers(name: str, model: paddle.nn.Layer) -> list[tuple[str, object]]:
    """Names them by class, since a script may wrap its model on only some sizes."""
    return [
        (f"{name}.{type(layer).__name__}.{key}", value)
        for layer in model.sublayers(include_self=True)
        if is_script_module(type(layer).__module__)
        for key, value in vars(layer).items()
        if type(value) in (list, tuple, dict) or isinstance(value, paddle.metric.Metric)
    ]


def _history_of(metric: Any) -> _History:
    if id(metric) not in _histories:
        _histories[id(metric)] = _History(_texts_of(metric))
        weakref.finalize(metric, _histories.pop, id(metric))
    return _histories[id(metric)]


def end_step(metrics: Mapping[str, Any], ranks: Group) -> None:
    for metric in metrics.values():
        history = _history_of(metric)
        counts = [value for value in vars(metric).values() if _is_count(value)]
        history.checksum = zlib.crc32(repr(counts).encode(), history.checksum)


def _is_count(value: object) -> bool:
    if isinstance(value, list):
        return len(value) <= _MAX_COUNTS and all(map(_is_count, value))
    return isinstance(value, int | float | np.number) and not isinstance(value, bool)


@contextlib.contextmanager
def updates_dropped(metric: Any) -> Iterator[None]:
    attributes = dict(vars(metric))
    # Copies, since an update works in place.
    vars(metric).update(_copied(attributes))
    try:
        yield
    finally:
        vars(metric).clear()
        vars(metric).update(attributes)


def _copied(value: Any) -> Any:
    if not isinstance(value, dict | list | set | np.ndarray):
        return value
    copied = copy.copy(value)
    if isinstance(copied, dict):
        for key, item in copied.items():
            copied[key] = _copied(item)
    return copied


def dump(metrics: Mapping[str, Any]) -> dict[str, Any]:
    described = {}
    for name, metric in metrics.items():
        history = _history_of(metric)
        texts = _texts_of(metric)
        history.changed |= {key for key, text in texts.items() if text != history.first.get(key)}
        described[name] = {
            "kind": _kind_of(metric),
            "sums": {key: text for key, text in texts.items() if key in history.changed},
            "checksum": history.checksum,
        }
    return {"text": json.dumps(described)}


def _kind_of(metric: Any) -> str:
    """Changes with an edit of the script after which the sums would no longer fit."""
    settings = [vars(metric).get("topk")]
    if isinstance(metric, paddle.metric.Auc):
        settings += [len(value) for value in vars(metric).values() if isinstance(value, np.ndarray)]
    return f"{type(metric).__name__}{settings}"


def grow(metrics: Mapping[str, Any], saved: dict[str, Any]) -> None:
    """None of them makes others."""


def load(metrics: Mapping[str, Any], saved: list[dict[str, Any]], rank: int, size: int) -> None:
    by_rank = [json.loads(own["text"]) for own in saved if own]
    for name, metric in metrics.items():
        ranks = [described[name] for described in by_rank if name in described]
        if not ranks or ranks[0]["kind"] != _kind_of(metric):
            continue
        # As when the script gathers the predictions, and every rank counts them all.
        is_replicated = len(ranks) > 1 and all(own == ranks[0] for own in ranks)
        history = _history_of(metric)
        history.checksum = ranks[rank % len(ranks)]["checksum"]
        for key in {key for own in ranks for key in own["sums"]}:
            history.changed.add(key)
            parts = [_value_of(own["sums"][key]) for own in ranks if key in own["sums"]]
            if is_replicated or len(saved) == size == 1:
                _assign(metric, key, parts[0])
            else:
                _assign(metric, key, _share(vars(metric).get(key), parts, rank, size))


def _assign(metric: Any, key: str, value: Any) -> None:
    current = vars(metric).get(key)
    if isinstance(current, dict) and isinstance(value, dict):
        # It may be a `defaultdict`.
        current.clear()
        current.update(value)
    else:
        setattr(metric, key, value)


def _share(first: Any, parts: list[Any], rank: int, size: int) -> Any:
    """Returns a new rank's share of an attribute, such that each sample is counted on one rank.

    `first` is the value that the script has given it.
    """
    own = parts[rank::size]
    if isinstance(parts[0], dict):
        starts = first if isinstance(first, dict) else {}
        keys = dict.fromkeys(key for part in parts for key in part)
        return {
            key: _share(starts.get(key), [part[key] for part in parts if key in part], rank, size)
            for key in keys
        }
    if isinstance(parts[0], list):
        if first and _is_count(first) and all(len(part) == len(first) for part in parts):
            columns = zip(first, *parts, strict=True)
            return [_share(start, column, rank, size) for start, *column in columns]
        return [item for part in own for item in part]
    is_array = isinstance(parts[0], np.ndarray | paddle.Tensor)
    shapes = {tuple(getattr(value, "shape", ())) for value in [first, *parts]}
    if is_array and len(shapes) > 1 and not _is_count(first):
        # It grows with the samples.
        join = np.concatenate if isinstance(parts[0], np.ndarray) else paddle.concat
        return join(own) if own else first
    if is_array or _is_count(parts[0]):
        return sum(own[1:], own[0]) if own else parts[0] * 0
    return own[0] if own else first


def _texts_of(metric: Any) -> dict[str, str]:
    texts = {}
    for key, value in vars(metric).items():
        try:
            texts[key] = json.dumps(values.encode(_as_plain(value)))
        except values.UnsupportedError:
            # Such as a tokenizer, or another metric, which is saved under its own name.
            continue
    return texts


def _as_plain(value: Any) -> Any:
    if isinstance(value, paddle.Tensor):
        return {"__tensor__": _as_plain(value.numpy())}
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return {"__array__": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    if type(value) in (list, tuple):
        return type(value)(map(_as_plain, value))
    if isinstance(value, dict):
        return {key: _as_plain(item) for key, item in value.items()}
    return value


def _value_of(text: str) -> Any:
    return _with_arrays(values.decode(json.loads(text)))


def _with_arrays(value: Any) -> Any:
    """Undoes `_as_plain`."""
    if type(value) in (list, tuple):
        return type(value)(map(_with_arrays, value))
    if type(value) is not dict:
        return value
    if "__tensor__" in value:
        return paddle.to_tensor(_with_arrays(value["__tensor__"]))
    if "__array__" in value:
        return np.frombuffer(value["__array__"], value["dtype"]).reshape(value["shape"]).copy()
    return {key: _with_arrays(item) for key, item in value.items()}
