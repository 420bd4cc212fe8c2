"""Expert parallelism: tokens travel to the ranks that hold their experts, and back."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import paddle
from paddle import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle.parallel.comm import AxisComm
from elastic.runtime.parallel.plan import Role, Roles


def is_listed(role: Role) -> bool:
    """Whether each expert is a layer, as in Paddle's models. Otherwise they are stacked."""
    return isinstance(role.module, nn.LayerList)


def count_of(role: Role) -> int:
    """Returns how many experts the layer has, and refuses one that has neither form."""
    layer = role.module
    if type(layer).forward is nn.Layer.forward:
        raise TrainingError(
            f"{role.name} has the role experts, so it needs a forward(states, chosen, weights) "
            "that runs them. Move the loop over the experts into it."
        )
    own = layer.parameters(include_sublayers=False)
    if is_listed(role) and len(layer) and not own:
        return len(layer)
    counts = {weight.shape[0] if weight.ndim else 0 for weight in own}
    if is_listed(role) or len(counts) != 1 or len(own) < len(layer.parameters()):
        raise TrainingError(
            f"{role.name} has the role experts, so it must be a LayerList of them, or hold their "
            "weights itself, each stacked along its first dimension."
        )
    return int(counts.pop())


def owners(roles: Roles, ep: int) -> dict[Tensor, int]:
    """Maps each parameter of a listed expert to the coordinate on ep of the ranks that have it."""
    found: dict[Tensor, int] = {}
    for role in filter(is_listed, roles["experts"]):
        for number, expert in enumerate(role.module):
            owner = number * ep // len(role.module)
            if any(found.setdefault(weight, owner) != owner for weight in expert.parameters()):
                raise TrainingError(
                    f"{role.name}.{number} shares a parameter with an expert of another rank, so "
                    "ep cannot separate them. Move what they share out of the experts."
                )
    return found


def apply(role: Role, ep: AxisComm | None, capacity: float | None) -> None:
    """Wraps the layer's `forward` in a dispatcher, and drops the experts of other ranks."""
    layer = role.module
    total = count_of(role)
    first, held = ep.local_range(total) if ep else (0, total)
    if is_listed(role):
        for number in range(total):
            if not first <= number < first + held:
                layer[number] = _RemoteExpertStub()
    elif hasattr(layer, "num_experts"):
        layer.num_experts = held
    layer.forward = _ExpertDispatcher(
        layer,
        layer.forward,
        total=total,
        first=first if is_listed(role) else 0,
        ep=ep,
        capacity=capacity,
    )


class _RemoteExpertStub(nn.Layer):
    """Another rank's expert, which no token here has chosen."""

    def forward(self, states: Tensor, *_: Any, **__: Any) -> Tensor:
        return paddle.zeros_like(states)


@dataclass(eq=False)
class _ExpertDispatcher:
    """Replaces the experts' `forward`: sends each token to its experts, and sums the results."""

    module: nn.Layer
    forward: Callable[[Tensor, Tensor, Tensor], Tensor]
    total: int
    # The number by which `forward` knows this rank's first expert.
    first: int
    ep: AxisComm | None
    capacity: float | None

    def __call__(self, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Takes shapes [tokens, width], [tokens, choices] and [tokens, choices]."""
        order, counts = self._admitted(chosen.t().flatten().astype("int64"))
        sources = order % states.shape[0]
        rows = states.gather(sources)
        ranks = self.ep.size if self.ep else 1
        if self.ep:
            own = [self.total // ranks] * ranks
            send_counts = _counts_by_rank(counts, ranks)
            counts = self.ep.exchange(counts, own, own)
            receive_counts = _counts_by_rank(counts, ranks)
            rows = self.ep.exchange(rows, receive_counts, send_counts)
            # Or a rank with no tokens would miss the exchange of gradients, behind frozen layers.
            rows.stop_gradient = not paddle.is_grad_enabled()

        if rows.shape[0]:
            experts = self.first + paddle.arange(self.total // ranks).tile([ranks])
            index = experts.repeat_interleave(counts).unsqueeze(1)
            rows = self.forward(rows, index, paddle.ones([rows.shape[0], 1], weights.dtype))
        # Under auto_cast a rank that has run no expert would have another dtype.
        rows = rows.astype(states.dtype)

        if self.ep:
            rows = self.ep.exchange(rows, send_counts, receive_counts)
        # Not `flatten`, which has no second derivative.
        weighted = rows * weights.t().reshape([-1]).gather(order).unsqueeze(1).astype(rows.dtype)
        return paddle.zeros_like(states).index_add(sources, 0, weighted)

    def _admitted(self, experts: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the choices that fit the capacity, sorted by expert, and each expert's count."""
        # First choices come first, so that a full expert turns second choices away.
        order = experts.argsort(stable=True)
        counts = paddle.bincount(experts, minlength=self.total)
        if not self.capacity:
            return order, counts
        limit = math.ceil(self.capacity * len(order) / self.total)
        starts = counts.cumsum() - counts
        places = paddle.arange(len(order)) - starts.gather(experts.gather(order))
        return order.masked_select(places < limit), counts.clip(max=limit)


def _counts_by_rank(counts: Tensor, ranks: int) -> list[int]:
    return [int(total) for total in counts.numpy().reshape(ranks, -1).sum(1)]
