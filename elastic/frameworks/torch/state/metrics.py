"""Finds, saves and restores the metrics of torchmetrics.

The module implements `runtime.recovery.state.metrics.Metrics`, which documents each function.
"""

import contextlib
import copy
import json
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.weak import WeakIdKeyDictionary

from elastic import membership
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import values
from elastic.collectives.group import Group
from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.torch.state import metric_merges
from elastic.frameworks.torch.state.modules import KeyCleaner
from elastic.runtime.recovery.state.contents import is_model
from elastic.runtime.recovery.state.metrics import IN_STATE
from elastic.runtime.script_code import is_script_module
from elastic.runtime.script_objects import walk

# Added to the count of updates of a metric that could not be merged. `reset` takes it away.
_INCOMPLETE = 1 << 40
_FIX = "Give each add_state a dist_reduce_fx, or reset it before each use, or keep to one size."
_MODULE_ATTRIBUTES = vars(torch.nn.Module()).keys()

torchmetrics: Any = sys.modules["torchmetrics"]
# Each metric's `Updates`.
_updates: Any = WeakIdKeyDictionary()
# By name, the means that a resize has left to reweigh. The names are the same on all ranks.
_reweighings: dict[str, metric_merges.Reweighing] = {}


class _Saved(NamedTuple):
    """One metric on one rank."""

    kind: str
    states: dict[str, Any]
    # What is beside its states, such as the count of its updates.
    counters: dict[str, Any]
    # The fields of its `Updates`.
    updates: dict[str, Any]


def find(variables: Iterator[tuple[str, object]]) -> dict[str, Any]:
    kinds = (torchmetrics.Metric, torchmetrics.MetricCollection, torchmetrics.MetricTracker)
    found: dict[str, Any] = {}
    seen: set[int] = set()
    pending = deque(variables)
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


def end_step(metrics: Mapping[str, Any], ranks: Group) -> None:
    made = {}
    for name, metric in metrics.items():
        if not isinstance(metric, torchmetrics.Metric):
            continue
        if metric not in _updates:
            _updates[metric] = metric_merges.Updates()
        made[name] = _updates[metric].end_step(metric)
        if made[name] and _updates[metric].spans_steps:
            _check_can_shrink(name, metric)
    for name, reweighing in list(_reweighings.items()):
        counts = np.array([made.get(name, 0)])
        ranks.all_reduce(counts)
        if counts[0]:
            del _reweighings[name]
        if counts[0] and name in made and _updates[metrics[name]].has_restored_sums:
            reweighing.correct(metrics[name], updates=int(counts[0]))
            _updates[metrics[name]].weight = float(metrics[name].weight)


def _check_can_shrink(name: str, metric: Any) -> None:
    """Refuses a metric that sums over steps, if the loss of a node would leave it incomplete."""
    if not metric.sync_on_compute or _is_loaded_by_state(name, metric) or _can_merge(metric):
        return
    if membership.current().is_resizable:
        raise TrainingError(
            f"the metric {name} sums over several steps, and a {type(metric).__name__} has no "
            f"reduction that would merge the ranks' sums if the job shrinks. {_FIX}"
        )


def _is_loaded_by_state(name: str, metric: Any) -> bool:
    """Returns whether the state has it, as a value that all ranks share."""
    return name.startswith(IN_STATE) and _compat.is_persistent(metric)


@contextlib.contextmanager
def updates_dropped(metric: Any) -> Iterator[None]:
    states = metric.metric_state if isinstance(metric, torchmetrics.Metric) else {}
    attributes = dict(vars(metric)) if states else {}
    # Copies, since an update works in place.
    for name, value in states.items():
        copied = value.clone() if isinstance(value, torch.Tensor) else copy.copy(value)
        setattr(metric, name, copied)
    try:
        yield
    finally:
        for name, value in states.items():
            if isinstance(value, list):
                # `compute` may gather item by item, so all ranks need as many, of the same dtypes.
                value += _emptied(getattr(metric, name)[len(value) :])
        vars(metric).update(attributes)


def _emptied(items: list[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, tuple | list):
            yield item[:0]
        elif isinstance(item, torch.Tensor) and item.ndim:
            yield item.new_empty((0, *item.shape[1:]))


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
        updates = vars(_updates.get(metric, metric_merges.Updates()))
        saved = _Saved(type(metric).__name__, metric.metric_state, counters, updates)
        try:
            described[name] = values.encode(_set_tensors_aside(tuple(saved), data))
        except values.UnsupportedError as error:
            raise CheckpointError(
                f"the metric {name} has a {error} in its state, which a checkpoint cannot hold. "
                "Keep tensors, arrays or plain values in it."
            ) from None
    text = json.dumps({"metrics": described, "lengths": lengths})
    return {"text": text, "data": np.frombuffer(data, np.uint8)}


def grow(metrics: Mapping[str, Any], saved: dict[str, Any]) -> None:
    for name, length in json.loads(saved["text"])["lengths"].items():
        tracker: Any = metrics.get(name)
        while isinstance(tracker, torchmetrics.MetricTracker) and tracker.n_steps < length:
            tracker.increment()


def load(metrics: Mapping[str, Any], saved: list[dict[str, Any]], rank: int, size: int) -> None:
    by_name: dict[str, list[_Saved]] = {}
    for own in filter(None, saved):
        data = own["data"].array()
        for name, described in json.loads(own["text"])["metrics"].items():
            fields = _with_tensors(values.decode(described), data)
            by_name.setdefault(name, []).append(_Saved(*fields))
    _reweighings.clear()
    for name, ranks in by_name.items():
        updates = [metric_merges.Updates(**own.updates) for own in ranks]
        states = [own.states for own in ranks]
        reweighing = metric_merges.plan_reweighing(states, updates, len(saved), size)
        # Also on a rank that lacks the metric, since it takes part in the all-reduce.
        if reweighing and any(own.spans_steps for own in updates):
            _reweighings[name] = reweighing
        metric: Any = metrics.get(name)
        if not _is_alike(metric, ranks[0]) or _is_loaded_by_state(name, metric):
            continue
        if reweighing:
            share = ranks[0]._replace(states=reweighing.states(reweighing.guess))
        elif len(saved) == size == 1 or _is_replicated(metric, ranks):
            share = ranks[0]
        else:
            share = _share(metric, ranks, rank, size)
        _assign(name, metric, share)
        if len(saved) != size:
            # This rank's steps have yet to show it.
            _updates[metric].most = 0


def _is_alike(metric: Any, saved: _Saved) -> bool:
    """Returns False if the script has been edited to put another kind of object there."""
    return type(metric).__name__ == saved.kind and metric.metric_state.keys() == saved.states.keys()


def _is_replicated(metric: Any, ranks: list[_Saved]) -> bool:
    """Returns whether each rank has had the same updates, such as the loss of the whole batch."""
    leaves = [list(_leaves_of(own.states)) for own in ranks]
    first = leaves[0]
    if any(len(own) != len(first) or not all(map(torch.equal, own, first)) for own in leaves[1:]):
        return False
    if not metric.sync_on_compute:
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
    states = metric_merges.merge_moments(metric, [own.states for own in used[rank::size]])
    for name, (default, reduce) in _compat.states_of_metric(metric).items():
        if name in states:
            continue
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
    if len(used) > size and not _can_merge(metric):
        _compat.set_updates_in(counters, _INCOMPLETE)
    return used[0]._replace(states=states, counters=counters)


def _can_merge(metric: Any) -> bool:
    """Returns whether the states of several ranks can be made into one."""
    moments = metric_merges.moments_of(metric)
    return all(
        reduce is not None or isinstance(default, list) or name in moments
        for name, (default, reduce) in _compat.states_of_metric(metric).items()
    )


def _assign(name: str, metric: Any, saved: _Saved) -> None:
    list_device = "cpu" if metric.compute_on_cpu else metric.device
    for key, value in (saved.states | saved.counters).items():
        if isinstance(value, torch.Tensor):
            value = value.to(metric.device)
        elif isinstance(value, list):
            value = [v.to(list_device) if isinstance(v, torch.Tensor) else v for v in value]
        setattr(metric, key, value)
    _compat.forget_result(metric)
    _updates[metric] = metric_merges.Updates(**saved.updates)
    _updates[metric].rebase(metric)
    if metric.update_count < _INCOMPLETE:
        return
    compute = metric.compute

    # Not at once, since a metric for validation is usually reset before its next use.
    def compute_if_reset() -> Any:
        if metric.update_count >= _INCOMPLETE:
            raise TrainingError(
                f"the job has shrunk while the metric {name} held sums of several ranks, and a "
                f"{saved.kind} has no reduction that merges them. {_FIX}"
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
        tensor = torch.from_numpy(value.copy()) if isinstance(value, np.ndarray) else value
        tensor = tensor.detach().cpu()
        start = len(data)
        # `contiguous` would leave a single element its stride, which `view` refuses.
        flat = tensor.clone(memory_format=torch.contiguous_format).reshape(-1)
        data.extend(flat.view(torch.uint8).numpy().tobytes())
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
