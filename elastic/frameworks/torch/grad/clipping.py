"""Runs `clip_grad_norm_` on the host for a `ShardedOptimizer`, whose norms are already there.

torch's own would add them up on the device, and reading its factor back would be a second wait.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from elastic.frameworks.torch import transfers
from elastic.frameworks.torch.grad.placeholder import Placeholder
from elastic.runtime.wrapping import Function, wrap_in_place

# As in `clip_grad_norm_`.
_EPSILON = 1e-6


def clip_on_host() -> None:
    """Wraps torch's function, which stays as it is for any other gradients."""
    wrap_in_place(torch.nn.utils.clip_grad_norm_, _clip_grad_norm)


def _clip_grad_norm(
    original: Function,
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    gradients = [parameter.grad for parameter in listed if parameter.grad is not None]
    placeholders = [gradient for gradient in gradients if isinstance(gradient, Placeholder)]
    if not placeholders or len(placeholders) < len(gradients):
        # torch warns of a generator that is empty.
        found: Tensor = original(listed or parameters, max_norm, *args, **kwargs)
        return found

    host = torch.device("cpu")
    on_host = [Placeholder(own.gradient_view, own, device=host) for own in placeholders]
    total = torch.nn.utils.get_total_norm(on_host, *args, **kwargs)
    factor = torch.clamp(float(max_norm) / (total + _EPSILON), max=1.0).item()
    for placeholder in placeholders:
        placeholder.mul_(factor)
    return transfers.to_device(total, placeholders[0].device)
