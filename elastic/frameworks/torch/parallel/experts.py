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
    """Returns how many experts the module has, and refuses one whose weights are not stacked."""
    module = role.module
    if isinstance(module, ExpertList):
        return len(module)
    counts = {weight.shape[0] if weight.ndim else 0 for weight in module.parameters()}
    has_nested_weights = any(list(child.parameters()) for child in module.children())
    if len(counts) != 1 or has_nested_weights:
        raise TrainingError(
            f"{role.name} has the role experts, so it must hold their weights itself, each "
            "stacked along its first dimension."
        )
    return int(counts.pop())


def is_gated(role: Role) -> bool:
    """Whether the experts are laid out as in `transformers`, the form that tp can shard."""
    names = {name for name, weight in role.module.named_parameters() if weight.ndim == 3}
    is_usual = not getattr(role.module, "is_transposed", False)
    own = set(_compat.own_parameters(role.module))
    return is_usual and names == own == {"gate_up_proj", "down_proj"}


def owners(roles: Roles, ep: int) -> dict[Tensor, int]:
    """Maps each parameter of a listed expert to the coordinate on ep of the ranks that have it."""
    return {
        parameter: number * ep // len(experts)
        for _, experts, _ in roles["experts"]
        if isinstance(experts, ExpertList)
        for number, expert in enumerate(experts)
        for parameter in expert.parameters()
    }


def apply(role: Role, *, ep: AxisComm | None, tp: AxisComm | None, capacity: float | None) -> None:
    """Wraps the module's `forward` in a dispatcher, and drops the experts of other ranks."""
    module = role.module
    total = count_of(role)
    tp = tp if is_gated(role) else None
    module.forward = _ExpertDispatcher(
        module, module.forward, total=total, ep=ep, tp=tp, capacity=capacity
    )
    if ep and isinstance(module, ExpertList):
        module.keep_only(*ep.local_range(total))
    elif ep and hasattr(module, "num_experts"):
        module.num_experts = total // ep.size


@dataclass(eq=False)
class _ExpertDispatcher:
    """Replaces the experts' `forward`: sends each token to its experts, and sums the results."""

    module: nn.Module
    forward: Callable[[Tensor, Tensor, Tensor], Tensor]
    total: int
    ep: AxisComm | None
    tp: AxisComm | None
    capacity: float | None

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Takes shapes [tokens, width], [tokens, choices] and [tokens, choices]."""
        tokens = hidden_states
        weights = top_k_weights
        if self.tp:
            tokens = self.tp.fan_out(tokens)
            weights = self.tp.fan_out(weights)
        if self.ep or self.capacity:
            output = self._dispatch(tokens, top_k_index, weights)
        else:
            output = self._run(tokens, top_k_index, weights)
        return self.tp.sum(output) if self.tp else output

    def _dispatch(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        # First choices come first, so that a full expert turns second choices away.
        experts, order = chosen.t().flatten().sort(stable=True)
        # `bincount` would wait for the device.
        counts = experts.new_zeros(self.total).index_add_(0, experts, torch.ones_like(experts))
        if self.capacity:
            limit = math.ceil(self.capacity * len(order) / self.total)
            places = torch.arange(len(order), device=order.device)
            order = order[places - (counts.cumsum(0) - counts)[experts] < limit]
            counts = counts.clamp(max=limit)
        sources = order % max(len(tokens), 1)
        rows = tokens[sources]
        ranks = self.ep.size if self.ep else 1
        if self.ep:
            own = [self.total // ranks] * ranks
            sent = counts
            counts = self.ep.exchange(sent, own, own)
            # The one wait for the device: an all-to-all takes its sizes from the host.
            both = torch.stack([sent, counts]).view(2, ranks, -1).sum(2)
            send_counts, receive_counts = both.tolist()
            rows = self.ep.exchange(rows, receive_counts, send_counts)

        own_experts = torch.arange(self.total // ranks, device=rows.device).repeat(ranks)
        of_rows = own_experts.repeat_interleave(counts, output_size=len(rows))
        rows = self._run_local(rows, of_rows, weights.dtype)

        if self.ep:
            rows = self.ep.exchange(rows, send_counts, receive_counts)
        weighted = rows * weights.t().flatten()[order, None]
        output = weighted.new_zeros(len(tokens), *rows.shape[1:])
        return output.index_add(0, sources, weighted).to(rows.dtype)

    def _run_local(self, rows: Tensor, experts: Tensor, weight_dtype: torch.dtype) -> Tensor:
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
        """Runs the module's own `forward` on the local shards of its weights."""
        # What is in `vars` hides the parameter of that name.
        own = {name: local(weight) for name, weight in _compat.own_parameters(self.module).items()}
        vars(self.module).update(own)
        try:
            return self.forward(*arguments)
        finally:
            for name in own:
                del vars(self.module)[name]
