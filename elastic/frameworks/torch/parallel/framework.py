"""The `Framework` operations in torch, on which the plan check and the gradient hooks run."""

import contextlib
from collections.abc import Callable, Iterator, MutableMapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.parallel import tensor as tensor_parallel
from elastic.frameworks.torch.state.tensors import local_of
from elastic.frameworks.torch.training import nested, seeds
from elastic.frameworks.torch.training.pretrained import is_pretrained
from elastic.runtime.parallel.check.object_state import SMALL_TENSOR
from elastic.runtime.parallel.framework import Hook

# Those of torch's own modules that the models with a built-in plan are made of.
_STOCK = (nn.Linear, nn.Embedding, nn.ModuleList, nn.SiLU, nn.Dropout, nn.Identity)
_RECORDING_FLAGS = ("output_hidden_states", "output_attentions", "output_router_logits")
# What random operators give while they are fixed.
_CONSTANTS = {"bernoulli": 1.0} | dict.fromkeys(
    ("rand", "randn", "uniform", "normal", "exponential"), 0.5
)


class TorchFramework:
    """Implements `Framework`, where each method is described."""

    tensor_type: type = Tensor
    module_type: type = nn.Module

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # By the number of a parameter that tp or ep shards: makes a DTensor of this rank's shard.
        self.dtensor_makers: dict[int, Callable[[Tensor], Tensor]] = {}

    # Modules

    def parameters_of(self, module: nn.Module) -> MutableMapping[str, Any]:
        return _compat.own_parameters(module)

    def buffers_of(self, module: nn.Module) -> MutableMapping[str, Any]:
        return _compat.own_buffers(module)

    def statistics_of(self, module: nn.Module) -> list[Tensor]:
        keeps_any = getattr(module, "track_running_stats", False)
        return list(module.buffers(recurse=False)) if keeps_any else []

    def hook_tables(self, module: nn.Module) -> list[MutableMapping[int, Hook]]:
        return _compat.hook_tables(module)

    def needs_its_mode(self, module: nn.Module) -> bool:
        return hasattr(module, "track_running_stats") or isinstance(module, nn.RNNBase)

    def prepare_for_trial(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False

    def is_tested(self, model: nn.Module, keywords: dict[str, Any]) -> bool:
        return is_pretrained(model) and all(map(_is_stock, model.modules()))

    def plain_keywords(self, model: nn.Module, keywords: dict[str, Any]) -> dict[str, Any]:
        config = model.config if is_pretrained(model) else None
        asked = [flag for flag in _RECORDING_FLAGS if keywords.get(flag, getattr(config, flag, 0))]
        return keywords | dict.fromkeys(asked, False)

    def features_of(self, linear: nn.Module) -> tuple[int, int]:
        return tensor_parallel.features_of(linear)

    # Tensors

    def map_tensors(self, change: Callable[[Tensor], Any], value: Any) -> Any:
        return nested.map_tensors(change, value)

    def local(self, parameter: Tensor) -> Tensor:
        return local_of(parameter).detach()

    def like_parameter(self, part: Tensor, number: int) -> Tensor:
        wrap = self.dtensor_makers.get(number)
        return wrap(part) if wrap else part

    def copy(self, tensor: Tensor, *, upcast: bool, requires_grad: bool = False) -> Tensor:
        is_real = tensor.is_floating_point()
        is_narrow = tensor.dtype in (torch.float16, torch.bfloat16)
        dtype = torch.float32 if upcast and is_narrow else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(requires_grad and is_real)

    def requires_grad(self, tensor: Tensor) -> bool:
        return tensor.requires_grad

    def set_requires_grad(self, tensor: Tensor, requires_grad: bool) -> None:
        tensor.requires_grad_(requires_grad)

    def gradient_of(self, leaf: Tensor) -> Tensor:
        return torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense()

    def noise(self, like: Tensor, seed: int) -> Tensor:
        generator = torch.Generator(like.device).manual_seed(seed)
        values = torch.empty(like.shape, dtype=like.dtype, device=like.device)
        return values.normal_(generator=generator)

    def finite(self, tensor: Tensor) -> Tensor:
        return tensor.detach().double().nan_to_num(0, 0, 0)

    def doubles(self, values: list[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=self._device)

    def restorer(self, value: object) -> Callable[[], None] | None:
        if isinstance(value, torch.Generator):
            return partial(_set_state, value, value.get_state())
        if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
            return None
        if value.numel() > SMALL_TENSOR or value.is_meta or value.requires_grad:
            return None
        return partial(_restore, value, value.clone()) if value.is_contiguous() else None

    def watched(self, tensor: Tensor, on_gradient: Callable[[], None]) -> Tensor:
        copy = tensor.clone()
        if copy.requires_grad:
            copy.register_hook(lambda _: on_gradient())  # type: ignore[no-untyped-call]
        return copy

    # Modes

    def is_grad_enabled(self) -> bool:
        return torch.is_grad_enabled()

    @contextlib.contextmanager
    def isolated(self, *, autocasts: bool) -> Iterator[None]:
        with contextlib.ExitStack() as modes:
            modes.callback(torch.clear_autocast_cache)
            if not autocasts:
                modes.enter_context(torch.autocast(self._device.type, enabled=False))
            if _compat.has_imported_compiler():
                modes.enter_context(torch.compiler.set_stance("force_eager"))
            # The innermost pair is the one in force.
            modes.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, _same))
            yield

    def seeded(self, seed: int) -> contextlib.AbstractContextManager[None]:
        return seeds.seeded(seed, self._device)

    def fixed_random_operators(self) -> contextlib.AbstractContextManager[None]:
        return _compat.around_operators(self._run_fixed)

    def _run_fixed(self, operator: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        name = operator.overloadpacket.__name__.removesuffix("_").removesuffix("_like")
        rate = "p" if "dropout" in name else "dropout_p"
        names = _compat.argument_names(operator)
        if rate in names:
            given = zip(names, arguments, strict=False)
            arguments = [0.0 if key == rate else value for key, value in given]
            keywords = {key: 0.0 if key == rate else value for key, value in keywords.items()}
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if not is_random or keywords.get("generator") is not None:
            return operator(*arguments, **keywords)
        # What has no constant, such as a permutation, is the same wherever its shape is.
        with self.seeded(0):
            result = operator(*arguments, **keywords)
        return result.fill_(_CONSTANTS[name]) if name in _CONSTANTS else result

    def draw(self) -> float:
        devices = {torch.device("cpu"), self._device}
        return sum(float(torch.rand((), device=device)) for device in devices)

    def never_compiled(self, function: Hook) -> Hook:
        # torch sets an attribute on it, which a bound method does not allow.
        return _compat.never_compiled(partial(function))


def _is_stock(module: nn.Module) -> bool:
    """Whether its class is a library's own, looking through FSDP2's subclass."""
    kind = next(kind for kind in type(module).__mro__ if ".fsdp" not in kind.__module__)
    ours = ("transformers.", "elastic.", "torch.distributed.")
    is_known = kind in _STOCK or kind.__module__.startswith(ours)
    return is_known and kind.forward.__module__.startswith(("torch.", *ours))  # type: ignore[attr-defined]


def _set_state(generator: torch.Generator, state: Tensor) -> None:
    generator.set_state(state)


def _restore(tensor: Tensor, values: Tensor) -> None:
    if tensor.shape != values.shape:
        tensor.data = values.clone()
    elif not torch.equal(tensor, values):
        # Through `data`, since a backward pass that is still to come may have saved it.
        tensor.data.copy_(values)


def _same(tensor: Tensor) -> Tensor:
    return tensor
