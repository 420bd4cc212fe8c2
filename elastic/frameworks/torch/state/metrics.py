"""Finds, saves and restores the metrics of torchmetrics.

The module implements `runtime.recovery.state.metrics.Metrics`, which documents each function.
"""

import json
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.torch.state.modules import KeyCleaner
from elastic.runtime.recovery.state.contents import is_model
from elastic.runtime.script_code import is_script_module
from elastic.runtime.script_objects import walk

# Begins the name of a metric in the state. No variable is called that.
_IN_STATE = "<state>"
# Added to the count of updates of a metric that could not be merged. `reset` takes it away.
_INCOMPLETE = 1 << 40
_MODULE_ATTRIBUTES = vars(torch.nn.Module()).keys()

torchmetrics: Any = sys.modules["torchmetrics"]
# By metric: its count of updates after the last step, and the most that one step has made.
_updates: Any = WeakIdKeyDictionary()  # type: ignore[no-untyped-call]


class _Saved(NamedTuple):
    """One metric on one rank."""

    kind: str
    states: dict[str, Any]
    # What is beside its states, such as the count of its updates.
    counters: dict[str, Any]
    # Whether it is a mean with one number for each step, which ranks do not share out.
    is_mean_of_steps: bool


def find(state: object, variables: Iterator[tuple[str, object]]) -> dict[str, Any]:
    kinds = (torchmetrics.Metric, torchmetrics.MetricCollection, torchmetrics.MetricTracker)
    found: dict[str, Any] = {}
    seen: set[int] = set()
    pending = deque([(_IN_STATE, state), *variables])
    while pending:
        held = walk(*pending.popleft(), depth=1, stops_at=is_model)
        for name, model in held:
            if not issubclass(type(model), torch.nn.Module) or id(model) in seen:
                continue
            keys = KeyCleaner(model)
            for path, module in model.named_modules():
                is_metric = isinstance(module, kinds)
                if id(module) in seen or not (is_metric or _may_hold_lists(module)):
                    continue
                seen.add(id(module))
                # A script may wrap its model in DDP on only some sizes.
                full_name = f"{name}.{keys.clean(f'{path}.')}".rstrip(".")
                if is_metric:
                    # Keys that are neither strings nor numbers have no name.
                    while full_name in found:
                        full_name += "+"
                    found[full_name] = module
                    continue
                for attribute, value in vars(module).items():
                    if attribute not in _MODULE_ATTRIBUTES and type(value) in (list, tuple, dict):
                        pending.appendleft((f"{full_name}.{attribute}", value))
            seen.add(id(model))
    problem = _compat.problem_with_metrics() if found else None
    if problem:
        raise TrainingError(problem)
    return found


def _may_hold_lists(module: torch.nn.Module) -> bool:
    return is_script_module(type(module).__module__)


def end_step(metrics: Mapping[str, Any]) -> None:
    for metric in metrics.values():
        if isinstance(metric, torchmetrics.MeanMetric):
            count, most = _updates.get(metric, (0, 0))
            _updates[metric] = metric.update_count, max(most, metric.update_count - count)


def dump(metrics: Mapping[str, Any]) -> dict[str, Any]:
    # One array, since a tensor for each item of a list would need a new plan for each snapshot.
    data = bytearray()
    described = {}
    lengths = {}
    for name, metric in metrics.items():
        if isinstance(metric, torchmetrics.MetricTracker):
            lengths[name] = metric.n_steps
        if not isinstance(metric, torchmetrics.Metric):
            continue
        counters = _compat.counters_of_metric(metric)
        saved = _Saved(type(metric).__name__, metric.metric_state, counters, _is_step_mean(metric))
        try:
            described[name] = values.encode(_set_tensors_aside(tuple(saved), data))
        except values.UnsupportedError as error:
            raise CheckpointError(
                f"the metric {name} has a {error} in its state, which a checkpoint cannot hold. "
                "Keep tensors, arrays or plain values in it."
            ) from None
    text = json.dumps({"metrics": described, "lengths": lengths})
    return {"text": text, "data": np.frombuffer(data, np.uint8)}


def _is_step_mean(metric: Any) -> bool:
    _, most_updates = _updates.get(metric, (0, 0))
    return most_updates == 1 and bool(metric.weight == metric.update_count)


def grow(metrics: Mapping[str, Any], saved: dict[str, Any]) -> None:
    for name, length in json.loads(saved["text"])["lengths"].items():
        tracker: Any = metrics.get(name)
        while isinstance(tracker, torchmetrics.MetricTracker) and tracker.n_steps < length:
            tracker.increment()


def load(metrics: Mapping[str, Any], saved: list[dict[str, Any]], rank: int, size: int) -> None:
    by_rank = [(json.loads(own["text"])["metrics"], own["data"].array()) for own in saved]
    for name, metric in metrics.items():
        if not isinstance(metric, torchmetrics.Metric):
            continue
        # The state has loaded it, as a value that all ranks share.
        if name.startswith(_IN_STATE) and _compat.is_persistent(metric):
            continue
        ranks = [
            _Saved(*_with_tensors(values.decode(described[name]), data))
            for described, data in by_rank
            if name in described
        ]
        # The script may have been edited.
        is_alike = ranks and ranks[0].kind == type(metric).__name__
        if is_alike and ranks[0].states.keys() == metric.metric_state.keys():
            keeps_first = len(ranks) == size == 1 or _is_replicated(metric, ranks)
            _assign(name, metric, ranks[0] if keeps_first else _share(metric, ranks, rank, size))


def _is_replicated(metric: Any, ranks: list[_Saved]) -> bool:
    """Returns whether each rank has had the same updates, such as the loss of the whole batch."""
    leaves = [list(_leaves_of(own.states)) for own in ranks]
    first = leaves[0]
    if any(len(own) != len(first) or not all(map(torch.equal, own, first)) for own in leaves[1:]):
        return False
    if ranks[0].is_mean_of_steps or not metric.sync_on_compute:
        return True
    # Counts of different samples may well be equal.
    has_fractions = any(
        leaf.is_floating_point() and bool((leaf.frac().abs() > 0).any()) for leaf in first
    )
    return len(ranks) > 1 and has_fractions


def _share(metric: Any, ranks: list[_Saved], rank: int, size: int) -> _Saved:
    """Returns a new rank's share, with which the metric's own reduction gives what it did."""
    reductions = torchmetrics.utilities.data
    used = [own for own in ranks if _compat.updates_in(own.counters)] or ranks[:1]
    counters = dict(used[0].counters)
    states: dict[str, Any] = {}
    for name, (default, reduce) in _compat.states_of_metric(metric).items():
        parts = [own.states[name] for own in used[rank::size]]
        if isinstance(default, list):
            states[name] = [item for part in parts for item in part]
        elif reduce is reductions.dim_zero_mean:
            states[name] = reduce(torch.stack([own.states[name] for own in ranks]))
        elif len(parts) <= 1 or reduce is None:
            states[name] = parts[0] if parts else default.clone()
        elif reduce is reductions.dim_zero_cat:
            states[name] = reduce(parts)
        else:
            states[name] = reduce(torch.stack(parts))
        if reduce is None and not isinstance(default, list) and len(used) > size:
            _compat.set_updates_in(counters, _INCOMPLETE)
    return used[0]._replace(states=states, counters=counters)


def _assign(name: str, metric: Any, saved: _Saved) -> None:
    list_device = "cpu" if metric.compute_on_cpu else metric.device
    for key, value in (saved.states | saved.counters).items():
        if isinstance(value, torch.Tensor):
            value = value.to(metric.device)
        elif isinstance(value, list):
            value = [v.to(list_device) if isinstance(v, torch.Tensor) else v for v in value]
        setattr(metric, key, value)
    _compat.forget_result(metric)
    _updates[metric] = metric.update_count, int(saved.is_mean_of_steps)
    if metric.update_count < _INCOMPLETE:
        return
    compute = metric.compute

    # Not at once, since a metric for validation is usually reset before its next use.
    def compute_if_reset() -> Any:
        if metric.update_count >= _INCOMPLETE:
            raise TrainingError(
                f"the job has shrunk while the metric {name} held sums of several ranks, and a "
                f"{saved.kind} has no reduction that merges them. Reset it before each use, or "
                "collect its inputs in a CatMetric, or fix the job's size with --nnodes."
            )
        return compute()

    metric.compute = compute_if_reset


def _leaves_of(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    for _, child in values.children(value):
        yield from _leaves_of(child)


def _set_tensors_aside(value: Any, data: bytearray) -> Any:
    """Appends the bytes of each tensor or array to `data`, and leaves their place in it."""
    if isinstance(value, torch.Tensor | np.ndarray):
        is_array = isinstance(value, np.ndarray)
        tensor = torch.from_numpy(value.copy()) if is_array else value.detach().cpu()
        start = len(data)
        data.extend(tensor.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes())
        dtype = str(tensor.dtype).removeprefix("torch.")
        return {"__tensor__": [start, len(data), dtype, list(tensor.shape), is_array]}
    if isinstance(value, dict):
        return {key: _set_tensors_aside(item, data) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [_set_tensors_aside(item, data) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _with_tensors(value: Any, data: Any) -> Any:
    """Undoes `_set_tensors_aside`."""
    if isinstance(value, dict) and "__tensor__" in value:
        start, end, dtype, shape, is_array = value["__tensor__"]
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        tensor.reshape(-1).view(torch.uint8).numpy()[:] = data[start:end]
        return tensor.numpy() if is_array else tensor
    if isinstance(value, dict):
        return {key: _with_tensors(item, data) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_with_tensors(item, data) for item in value)
    return value
