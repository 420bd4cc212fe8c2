"""Finds and watches torch's optimizers, wrappers and leaf tensors."""

import functools
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn, optim
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdRef

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.review import norms, operations
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.review.leaves import LeafRegistry, instances_among


class TorchObjects:
    """Implements `FrameworkObjects`, which documents each method."""

    optimizer_type: type = optim.Optimizer
    reference_type: Any = WeakIdRef
    batch_norms_in = staticmethod(norms.batch_norms_in)
    spectral_norms_in = staticmethod(norms.spectral_norms_in)

    @property
    def wrapper_types(self) -> tuple[type, ...]:
        # Until the script has imported FSDP2, there is none.
        fsdp = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None)
        return (DistributedDataParallel, fsdp) if fsdp else (DistributedDataParallel,)

    def averaged_by(self, wrapper: nn.Module) -> Iterable[Tensor]:
        trained = [parameter for parameter in wrapper.parameters() if parameter.requires_grad]
        if isinstance(wrapper, DistributedDataParallel):
            return trained
        return [parameter for parameter in trained if local_of(parameter) is not parameter]

    def watch_optimizers(self, note: Callable[[Any], None]) -> None:
        # Every optimizer's constructor calls it, and torch has no hook that runs before a step's
        # backward pass.
        original = optim.Optimizer.add_param_group

        @functools.wraps(original)
        def add_param_group(optimizer: optim.Optimizer, param_group: dict[str, Any]) -> None:
            original(optimizer, param_group)
            note(optimizer)

        optim.Optimizer.add_param_group = add_param_group  # type: ignore[method-assign,assignment]

    def groups_of(self, optimizer: Any) -> list[Sequence[Tensor]]:
        # One whose constructor has failed has none.
        return [group["params"] for group in getattr(optimizer, "param_groups", ())]

    def leaves_among(self, objects: list[Any]) -> Iterable[Tensor]:
        tensors = instances_among(objects, (Tensor,))
        # Not a subclass, such as the compiler's fake tensors.
        plain = [tensor for tensor in tensors if type(tensor) in (Tensor, nn.Parameter)]
        return [tensor for tensor in plain if tensor.requires_grad]

    def is_plain(self, tensor: Tensor) -> bool:
        if local_of(tensor) is not tensor or not operations.has_plain_memory(tensor):
            return False
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        return is_inexact and tensor.is_leaf and not tensor.is_inference()

    def is_parameter(self, tensor: Tensor) -> bool:
        return isinstance(tensor, nn.Parameter)

    def watch_gradient(self, tensor: Any, call: Callable[[], None]) -> Callable[[], object]:
        # A frozen one takes no hook, and may be thawed later.
        trains = tensor.requires_grad
        tensor.requires_grad_()
        handle = tensor.register_post_accumulate_grad_hook(lambda _: call())
        tensor.requires_grad_(trains)
        remove: Callable[[], object] = handle.remove
        return remove

    def after_outermost_backward(self, call: Callable[[], None]) -> None:
        _compat.after_backward(functools.partial(self._call_unless_nested, call))

    def _call_unless_nested(self, call: Callable[[], None]) -> None:
        # Reentrant checkpointing runs a backward pass inside a node of another.
        if (node := _compat.running_node()) is None:
            call()
        else:
            node.register_hook(lambda *_: self.after_outermost_backward(call))


LEAVES = LeafRegistry(TorchObjects(), operations)
