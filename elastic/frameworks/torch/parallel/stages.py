"""torch's stand-ins for the modules of other pipeline stages."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from elastic.frameworks.torch import _compat
from elastic.runtime.parallel.stages import Forward, Stage, check_is_here


class TorchStage(Stage):
    def _stand_in(
        self, name: str, absent: nn.Module, forward: Forward, held: set[Tensor]
    ) -> nn.Module:
        return _StandIn(name, absent, forward, held)

    def _forward_hooks_of(self, model: nn.Module) -> dict[int, Callable[..., Any]]:
        return _compat.forward_hooks(model)

    def _nan_like(self, given: Tensor) -> Tensor:
        found: Tensor = _NanLike.apply(given)  # type: ignore[no-untyped-call]
        return found

    def _skipped_embedding(self, embedding: nn.Embedding) -> Forward:
        return partial(_skip_embedding, embedding.weight.dtype, embedding.embedding_dim)


class _NanLike(torch.autograd.Function):
    """A reentrant `checkpoint` leads to no gradient unless its input and its output need one."""

    @staticmethod
    def forward(context: Any, given: Tensor) -> Tensor:
        return given.new_full((), float("nan")).expand(given.shape)

    @staticmethod
    def backward(context: Any, *_: Tensor) -> None:
        return None


class _StandIn(nn.Module):
    def __init__(self, name: str, absent: nn.Module, forward: Forward, held: set[Tensor]) -> None:
        super().__init__()
        # The model's forward pass may read its layers' settings.
        vars(self).update({k: v for k, v in vars(absent).items() if not k.startswith("_")})
        self.forward, self._stands_for = forward, name
        self._elsewhere = {
            *_compat.own_children(absent),
            *_compat.own_parameters(absent),
            *_compat.own_buffers(absent),
        }
        for key, parameter in absent.named_parameters(recurse=False):
            if parameter in held:
                self.register_parameter(key, parameter)

    def __getattr__(self, key: str) -> Any:
        check_is_here(self, key)
        return super().__getattr__(key)


def _skip_embedding(dtype: Any, width: int, input: Tensor) -> Tensor:
    nan = input.new_full((), float("nan"), dtype=dtype, requires_grad=torch.is_grad_enabled())
    return nan.expand(*input.shape, width)
