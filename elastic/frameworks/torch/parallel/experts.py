"""Expert parallelism: tokens travel to the ranks that hold their experts, and back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.parallel.comm import AxisComm
from elastic.frameworks.torch.parallel.tensor import local
from elastic.frameworks.torch.parallel.transformers4 import ExpertList
from elastic.runtime.parallel.plan import Role, Roles


def count_of(role: Role) -> int:
    if isinstance(role.module, ExpertList):
        return len(role.module)
    counts = {it.shape[0] if it.ndim else 0 for it in role.module.parameters()}
    if len(counts) != 1 or any(
        next(it.parameters(), None) is not None for it in role.module.children()
    ):
        raise TrainingError(
            f"{role.name} has the role experts, so it must hold their weights itself, each "
            "stacked along its first dimension."
        )
    return counts.pop()


def is_gated(role: Role) -> bool:
    """As `transformers` lays experts out, which is the form that tp can shard."""
    names = {name for name, it in role.module.named_parameters() if it.ndim == 3}
    is_usual = not getattr(role.module, "is_transposed", False)
    own = set(_compat.own_parameters(role.module))
    return is_usual and names == own == {"gate_up_proj", "down_proj"}


def owners(roles: Roles, ep: int) -> dict[Tensor, int]:
    """For each parameter of a listed expert, the coordinate on ep of the ranks that have it."""
    return {
        parameter: number * ep // len(experts)
        for _, experts, _ in roles["experts"]
        if isinstance(experts, ExpertList)
        for number, expert in enumerate(experts)
        for parameter in expert.parameters()
    }


def apply(role: Role, ep: AxisComm | None, tp: AxisComm | None, capacity: float | None) -> None:
    module = role.module
    total = count_of(role)
    tp = tp if is_gated(role) else None
    module.forward = _ExpertDispatcher(module, module.forward, total, ep, tp, capacity)
    if ep and isinstance(module, ExpertList):
        module.keep_only(*ep.local_range(total))
    elif ep and hasattr(module, "num_experts"):
        module.num_experts = total // ep.size


@dataclass(eq=False)
class _ExpertDispatcher:
    module: nn.Module
    forward: Callable[[Tensor, Tensor, Tensor], Tensor]
    total: int
    ep: AxisComm | None
    tp: AxisComm | None
    capacity: float | None

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Of shapes [tokens, width], [tokens, choices] and [tokens, choices]."""
        tokens = hidden_states
        weights = top_k_weights
        if self.tp:
            tokens = self.tp.fan_out(tokens)
            weights = self.tp.fan_out(weights)
        if self.ep or self.capacity:
            output = self._routed(tokens, top_k_index, weights)
        else:
            output = self._run(tokens, top_k_index, weights)
        return self.tp.sum(output) if self.tp else output

    def _routed(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        # First choices come first, so that a full expert turns second choices away.
        experts, order = chosen.t().flatten().sort(stable=True)
        counts = torch.bincount(experts, minlength=self.total)
        if self.capacity:
            most = math.ceil(self.capacity * len(order) / self.total)
            places = torch.arange(len(order), device=order.device)
            order = order[places - (counts.cumsum(0) - counts)[experts] < most]
            counts = counts.clamp(max=most)
        sources = order % max(len(tokens), 1)
        rows = tokens[sources]
        ranks = self.ep.size if self.ep else 1
        if self.ep:
            own = [self.total // ranks] * ranks
            given = counts.view(ranks, -1).sum(1).tolist()
            counts = self.ep.exchange(counts, own, own)
            taken = counts.view(ranks, -1).sum(1).tolist()
            rows = self.ep.exchange(rows, taken, given)

        own_experts = torch.arange(self.total // ranks, device=rows.device).repeat(ranks)
        rows = self._run_own(rows, own_experts.repeat_interleave(counts), weights.dtype)

        if self.ep:
            rows = self.ep.exchange(rows, given, taken)
        weighted = rows * weights.t().flatten()[order, None]
        output = weighted.new_zeros(len(tokens), *rows.shape[1:])
        return output.index_add(0, sources, weighted).to(rows.dtype)

    def _run_own(self, rows: Tensor, experts: Tensor, weight_dtype: torch.dtype) -> Tensor:
        """Runs each row through one of this rank's experts.

        A rank that has no rows must still run backward, where the others exchange gradients.
        """
        count = len(rows)
        if not isinstance(self.module, ExpertList):
            # With one more row, its weights have a gradient.
            rows = torch.cat([rows, rows.new_zeros(1, *rows.shape[1:])])
            experts = torch.cat([experts, experts.new_zeros(1)])
        elif torch.is_grad_enabled() and not rows.requires_grad:
            # Behind frozen layers. An idle expert must get no gradient, so the rows get one.
            rows = rows.detach().requires_grad_()
        weights = rows.new_ones(len(rows), 1, dtype=weight_dtype)
        return self._run(rows, experts[:, None], weights)[:count]

    def _run(self, *arguments: Any) -> Tensor:
        # What is in `vars` hides the parameter of that name.
        own = {name: local(it) for name, it in _compat.own_parameters(self.module).items()}
        vars(self.module).update(own)
        try:
            return self.forward(*arguments)
        finally:
            for name in own:
                del vars(self.module)[name]
