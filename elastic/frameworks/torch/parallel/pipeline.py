"""The torch side of pipeline parallelism: stubs for other stages, and tensor operations."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from elastic.dtypes import DType
from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.arrays import TO_TORCH
from elastic.frameworks.torch.training import nested, seeds
from elastic.runtime.data.sampler import derive_seed
from elastic.runtime.parallel.pipeline import Pipeline
from elastic.runtime.parallel.stages import ONLY_A_STAGE, Forward, RemoteModuleStub, Stage


class TorchStage(Stage):
    """A stage of a torch model."""

    def _make_stub(
        self, name: str, absent: nn.Module, forward: Forward, *, held: set[Tensor]
    ) -> nn.Module:
        return _TorchStub(name, absent, forward, held=held)

    def _forward_hooks_of(self, model: nn.Module) -> dict[int, Callable[..., Any]]:
        return _compat.forward_hooks(model)

    def _nan_like(self, given: Tensor) -> Tensor:
        found: Tensor = _NanLike.apply(given)  # type: ignore[no-untyped-call]
        return found

    def _skipped_embedding(self, embedding: nn.Embedding) -> Forward:
        return partial(_skip_embedding, embedding.weight.dtype, embedding.embedding_dim)


class _NanLike(torch.autograd.Function):
    """Gives NaN that needs a gradient: a reentrant `checkpoint` yields none otherwise."""

    @staticmethod
    def forward(ctx: Any, given: Tensor) -> Tensor:
        return given.new_full((), float("nan")).expand(given.shape)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        return None


class _TorchStub(RemoteModuleStub, nn.Module):
    """Takes the place of another stage's module, with its settings and any tied weights."""

    def __init__(
        self, name: str, absent: nn.Module, forward: Forward, *, held: set[Tensor]
    ) -> None:
        super().__init__()
        # The model's forward pass may read its layers' settings.
        vars(self).update({key: value for key, value in vars(absent).items() if key[0] != "_"})
        self.forward = forward
        self._remote_name = name
        for key, parameter in absent.named_parameters(recurse=False):
            if parameter in held:
                self.register_parameter(key, parameter)
        self._remote_keys = {
            *_compat.own_children(absent),
            *_compat.own_parameters(absent),
            *_compat.own_buffers(absent),
        }

    def __getattr__(self, key: str) -> Any:
        self._check_is_local(key)
        return super().__getattr__(key)

    def compile(self, *arguments: Any, **keywords: Any) -> None:
        """Does nothing, since no graph could hold the exception by which it ends a stage."""


def _skip_embedding(dtype: torch.dtype, width: int, input: Tensor) -> Tensor:
    nan = input.new_full((), float("nan"), dtype=dtype, requires_grad=torch.is_grad_enabled())
    return nan.expand(*input.shape, width)


def after_earlier_stages(own: Sequence[Any], total: int, field: str) -> tuple[Any, ...]:
    """Pads this stage's outputs in front, so that each has its index of one process."""
    return (*[OnAnotherStage(field)] * (total - len(own)), *own)


class OnAnotherStage:
    """Takes the place of a tensor that an earlier stage has computed, and raises when used."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __repr__(self) -> str:
        return f"<one of the {self._field} of an earlier pipeline stage>"

    def __getattr__(self, key: str) -> NoReturn:
        if key.startswith("_") or not hasattr(Tensor, key):
            raise AttributeError(key)
        self._refuse()

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        cls("hidden_states, attentions or router_logits")._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise TrainingError(
            f"with pp, the output has the {self._field} of the last stage's layers only, and the "
            "script uses an earlier one. Use only those, or leave pp out of the mesh."
        )

    __getitem__ = __neg__ = __pow__ = __matmul__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse


class TorchPipeline(Pipeline):
    """A pipeline of torch tensors."""

    tensor_type = Tensor
    # What the earlier stages' routers have summed, sent after the activations. Set while it runs.
    router_sums: Tensor | None = None

    # A compiled model calls these, and dynamo would take their NumPy arrays for tensors.
    send_to_next_stage = _compat.never_compiled(Pipeline.send_to_next_stage)
    receive_activations = _compat.never_compiled(Pipeline.receive_activations)
    _broadcast_from_last = _compat.never_compiled(Pipeline._broadcast_from_last)

    def call(self, model: Callable[[], Any]) -> Any:
        """Evaluates the model one stage after another, and gives each the last one's output."""
        if torch.is_grad_enabled():
            raise TrainingError(ONLY_A_STAGE.format("torch"))
        # All stages draw once, so that they go on to sample the same tokens from the output.
        seed = int(torch.randint(2**62, (), device="cpu"))
        with seeds.seeded(derive_seed(seed, self._index), self._mesh.backend.device):
            return self._call_on_all_stages(model)

    @contextlib.contextmanager
    def running(self, inputs: list[Tensor]) -> Iterator[None]:
        self.router_sums = inputs[1] if len(inputs) > 1 else None
        try:
            with super().running(inputs):
                yield
        finally:
            self.router_sums = None

    def _empty(self, shape: list[int], dtype: DType) -> Tensor:
        return torch.empty(shape, dtype=TO_TORCH[dtype], device=self._mesh.backend.device)

    def _detached(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self._mesh.backend.device).contiguous()

    def _tensors_in(self, output: Any) -> list[Tensor]:
        return nested.tensors_in(output)

    def _require_gradient(self, received: Tensor) -> None:
        received.requires_grad_(received.is_floating_point() or received.is_complex())

    def _run_backward(self, outputs: list[Tensor], gradients: list[Tensor | None]) -> None:
        trained = [index for index, output in enumerate(outputs) if output.requires_grad]
        if trained:
            torch.autograd.backward([outputs[i] for i in trained], [gradients[i] for i in trained])

    def _gradient_of(self, received: Tensor) -> Tensor:
        return torch.zeros_like(received) if received.grad is None else received.grad.contiguous()
