"""Merges the ranks' states of a torchmetrics metric, where its own reductions would not do."""

import functools
import sys
from dataclasses import dataclass
from typing import Any

import torch

torchmetrics: Any = sys.modules["torchmetrics"]

# A metric's states on one rank.
States = dict[str, Any]

# Of each kind: the state that counts its samples, and how the others are merged. A pair names the
# two means whose deviations a state multiplies and sums.
_MOMENTS: dict[str, tuple[str, dict[str, Any]]] = {
    "PearsonCorrCoef": (
        "n_total",
        {
            "mean_x": torch.mean,
            "mean_y": torch.mean,
            "var_x": ("mean_x", "mean_x"),
            "var_y": ("mean_y", "mean_y"),
            "corr_xy": ("mean_x", "mean_y"),
            "max_abs_dev_x": torch.maximum,
            "max_abs_dev_y": torch.maximum,
        },
    ),
    "NormalizedRootMeanSquaredError": (
        "total",
        {
            "mean_val": torch.mean,
            "var_val": ("mean_val", "mean_val"),
            "min_val": torch.minimum,
            "max_val": torch.maximum,
            "target_squared": torch.add,
        },
    ),
}


def moments_of(metric: Any) -> set[str]:
    """Returns the names of the states that `merge_moments` merges."""
    count, rules = _rules_of(metric)
    return {count, *rules} & set(metric.metric_state)


def merge_moments(metric: Any, parts: list[States]) -> States:
    """Returns those states as one process would have them, by the formula of Chan et al."""
    count, rules = _rules_of(metric)
    parts = [part for part in parts if rules and part[count].any()]
    if not parts:
        return {}
    total = sum(part[count] for part in parts)
    merged = {count: total}
    for name, rule in rules.items():
        if name not in parts[0]:
            continue
        if rule is torch.mean:
            merged[name] = sum(part[name] * part[count] for part in parts) / total
        elif isinstance(rule, tuple):
            x, y = rule
            merged[name] = sum(
                part[name] + part[count] * (part[x] - merged[x]) * (part[y] - merged[y])
                for part in parts
            )
        else:
            merged[name] = functools.reduce(rule, (part[name] for part in parts))
    return merged


def _rules_of(metric: Any) -> tuple[str, dict[str, Any]]:
    for kind, rules in _MOMENTS.items():
        if isinstance(metric, getattr(torchmetrics, kind, ())):
            return rules
    return "", {}


@dataclass
class Updates:
    """How the steps update one metric on one rank."""

    # Its `update_count` after the last step, and its weight if it is a `MeanMetric`.
    count: int = 0
    weight: float = 0.0
    # The most that one step has made.
    most: int = 0
    # Whether a step has added to what an earlier one had left.
    spans_steps: bool = False
    # Whether it is a `MeanMetric` over all ranks, to which each update gives one number.
    is_mean_of_scalars: bool = False
    # Until its next reset.
    has_restored_sums: bool = False

    def rebase(self, metric: Any) -> None:
        """Counts from what has just been restored."""
        self.count = metric.update_count
        self.weight = _weight_of(metric)
        self.has_restored_sums = True

    def end_step(self, metric: Any) -> int:
        """Returns how many updates the step has made, as far as a reset lets that be seen."""
        if metric.update_count == self.count:
            return 0
        if metric.update_count < self.count:
            self.count = 0
            self.weight = 0.0
            self.has_restored_sums = False
        made: int = metric.update_count - self.count
        weight = _weight_of(metric)
        if made:
            self.most = max(self.most, made)
            self.spans_steps |= self.count > 0
            self.is_mean_of_scalars = metric.sync_on_compute and round(weight - self.weight) == made
        self.count = metric.update_count
        self.weight = weight
        return made


def _weight_of(metric: Any) -> float:
    return float(metric.weight) if isinstance(metric, torchmetrics.MeanMetric) else 0.0


@dataclass
class Reweighing:
    """Gives the steps before a resize the weight that later ones have in a mean of scalars.

    If each rank adds its own loss, a step weighs as much as there are ranks. If each micro-batch
    does, it weighs the same on any size. Only a step on the new size shows which it is.
    """

    # The sums of all old ranks, divided among the new ones.
    sums: States
    # Of all old ranks in one step.
    updates: int
    old_size: int
    size: int
    # The factor until then.
    guess: float

    def states(self, factor: float) -> States:
        """Returns a new rank's states, in which the earlier steps weigh that many times more."""
        return {name: value * factor for name, value in self.sums.items()}

    def correct(self, metric: Any, *, updates: int) -> None:
        """Replaces the guess, once all ranks have made that many updates in a step."""
        follows_size = updates * self.old_size == self.updates * self.size
        factor = self.size / self.old_size if follows_size else 1.0
        for name, change in self.states(factor - self.guess).items():
            setattr(metric, name, getattr(metric, name) + change.to(metric.device))


def plan_reweighing(
    states: list[States], updates: list[Updates], old_size: int, size: int
) -> Reweighing | None:
    """Returns one if that is what the old ranks' states of a metric need."""
    used = [own for own in updates if own.most]
    if old_size == size or not used or not all(own.is_mean_of_scalars for own in used):
        return None
    sums = {name: sum(own[name] for own in states) / size for name in states[0]}
    is_once_on_each_rank = [own.most for own in used] == [1] * old_size
    return Reweighing(
        sums,
        updates=sum(own.most for own in used),
        old_size=old_size,
        size=size,
        guess=size / old_size if is_once_on_each_rank else 1.0,
    )
