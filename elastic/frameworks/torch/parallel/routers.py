"""Computes the routers' load-balancing loss when no rank sees all layers or all tokens."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from elastic.frameworks.torch.parallel.comm import AxisComm
from elastic.frameworks.torch.parallel.pipeline import after_earlier_stages
from elastic.runtime.parallel.plan import Roles


class RouterLoss:
    """Records each router's logits in a pass, and reduces them to sums that stages pass on."""

    def __init__(self, model: Any, roles: Roles, sp: AxisComm | None) -> None:
        self._config = model.config
        self._sp = sp
        self.coefficient: float = model.config.router_aux_loss_coef
        self._experts: int = roles["router"][0].module.get_parameter("weight").shape[0]
        # Only while the model runs, and not when activation checkpointing runs a layer again.
        self._logits: list[Tensor] | None = None
        self._mask: Tensor | None = None
        self._count = len(roles["router"])
        for _, router, _ in roles["router"]:
            router.register_forward_hook(partial(RouterLoss._record, self))

    def __deepcopy__(self, _: object) -> "RouterLoss":
        return self

    def begin(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        """Starts recording. Returns keywords that stop the model computing the loss itself."""
        is_wanted = keywords.get("output_router_logits")
        if is_wanted is None:
            is_wanted = self._config.output_router_logits
        self._logits = [] if is_wanted else None
        self._mask = arguments[1] if len(arguments) > 1 else keywords.get("attention_mask")
        return keywords | {"output_router_logits": False}

    def logits(self, batch: int) -> tuple[Any, ...]:
        """Returns each router's logits as [batch * tokens, experts]. Call it before `end`."""
        own = self._logits or []
        if self._sp and own:
            by_sample = [torch.unflatten(logits, 0, (batch, -1)) for logits in own]
            tokens = self._sp.total(by_sample[0].shape[1])
            own = [self._sp.gather(logits, 1, tokens).flatten(0, 1) for logits in by_sample]
        return after_earlier_stages(own, self._count, "router_logits")

    @property
    def is_recording(self) -> bool:
        return self._logits is not None

    def end(self, earlier: Tensor | None, device: torch.device) -> Tensor | None:
        """Stops recording, and adds this stage's sums to the `earlier` stages'.

        The sums are each expert's count of choices, then its total probability, then the token
        count.
        """
        seen = self._logits
        if seen is None:
            return None
        self._logits = None
        mask = self._mask
        if mask is not None and self._sp:
            mask = self._sp.local_shard(mask, 1)
        sums = torch.zeros(2 * self._experts + 1, device=device) if earlier is None else earlier
        for logits in seen:
            probabilities = logits.softmax(-1)
            top = probabilities.topk(self._config.num_experts_per_tok).indices
            chosen = torch.zeros_like(probabilities).scatter_(-1, top, 1)
            rows = torch.cat(
                [chosen, probabilities, probabilities.new_ones(len(probabilities), 1)], -1
            ).float()
            sums = sums + (rows if mask is None else rows * mask.reshape(-1, 1)).sum(0)
        return sums

    def loss(self, sums: Tensor) -> Tensor:
        """Returns the loss, from the sums of all stages."""
        if self._sp:
            sums = self._sp.fan_out(self._sp.sum(sums))
        chosen, probabilities = (sums[:-1] / sums[-1].detach().clamp(min=1)).view(2, -1)
        return torch.dot(chosen.detach(), probabilities) * self._experts

    def _record(self, _: nn.Module, arguments: Any, output: Any) -> None:
        if self._logits is not None:
            # In transformers 4.57 the router is a plain linear layer.
            self._logits.append(output if isinstance(output, Tensor) else output[0])
