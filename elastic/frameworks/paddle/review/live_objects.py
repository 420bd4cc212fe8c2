"""Finds and watches Paddle's optimizers, wrappers and leaf tensors."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import CellType
from typing import Any

import paddle
from paddle import Tensor, nn, optimizer
from paddle.nn.utils import spectral_norm_hook

from elastic.frameworks.paddle import _compat, devices
from elastic.frameworks.paddle.grad.backward_end import BACKWARD_END, watch_backward
from elastic.frameworks.paddle.optim.state import GIVEN_GROUPS
from elastic.frameworks.paddle.review import operations
from elastic.runtime.review.batch_norms import BatchNorm
from elastic.runtime.review.leaves import LeafRegistry, instances_among
from elastic.runtime.review.spectral_norms import SpectralNorm


class PaddleObjects:
    """Implements `FrameworkObjects`, which documents each method."""

    optimizer_type: type = optimizer.Optimizer
    reference_type: Any = weakref.ref
    wrapper_types: tuple[type, ...] = (paddle.DataParallel,)

    def watch_optimizers(self, note: Callable[[Any], None]) -> None:
        watch_backward()
        # AdamW alone does not call its base's constructor.
        for optimizer_type in (optimizer.Optimizer, optimizer.AdamW):
            optimizer_type.__init__ = _followed_by(optimizer_type.__init__, note)  # type: ignore[method-assign]

    def batch_norms_in(self, model: nn.Layer, device: str) -> Iterator[tuple[str, BatchNorm]]:
        attributes = _compat.BATCH_STATISTICS
        for path, layer in model.named_sublayers(include_self=True):
            mean = dict(_compat.statistics(layer)).get(attributes[0])
            # SyncBatchNorm's are the same on all ranks already.
            if mean is None or isinstance(layer, nn.SyncBatchNorm):
                continue
            if _compat.has_memory(mean) and devices.device_of(mean) == device:
                decay = functools.partial(_compat.momentum_of, layer)
                yield path, BatchNorm(layer, attributes, int(mean.size), decay)

    def spectral_norms_in(self, model: nn.Layer) -> Iterator[SpectralNorm]:
        for name, layer in model.named_sublayers(include_self=True):
            for hook in _compat.hook_tables(layer)[0].values():
                if isinstance(hook, spectral_norm_hook.SpectralNorm):
                    yield SpectralNorm(
                        name=name or "the model",
                        module=weakref.ref(layer),
                        settings=weakref.ref(hook),
                        vector_names=[f"{hook.name}_{vector}" for vector in "uv"],
                        never_compiled=lambda function: function,
                    )

    def groups_of(self, optimizer: Any) -> list[Sequence[Tensor]]:
        if GIVEN_GROUPS in vars(optimizer):
            return list(vars(optimizer)[GIVEN_GROUPS])
        try:
            groups = _compat.groups_of(optimizer)
        except AttributeError:
            # Its constructor has failed.
            return []
        return [group["params"] or () for group in groups]

    def averaged_by(self, wrapper: Any) -> Iterable[Tensor]:
        return [parameter for parameter in wrapper.parameters() if not parameter.stop_gradient]

    def leaves_among(self, objects: list[Any]) -> Iterable[Tensor]:
        # The collector tracks parameters, but not plain tensors, so those are found where held.
        held = gc.get_referents(*instances_among(objects, (dict, CellType)))
        tensors = instances_among(objects, (Tensor,)) + instances_among(held, (Tensor,))
        return [tensor for tensor in tensors if not tensor.stop_gradient]

    def is_plain(self, tensor: Any) -> bool:
        if not (tensor.is_dense() and _compat.has_memory(tensor) and tensor.is_leaf):
            return False
        is_inexact = tensor.is_floating_point() or tensor.is_complex()
        return is_inexact and not getattr(tensor, "is_distributed", False)

    def is_parameter(self, tensor: Tensor) -> bool:
        return _compat.is_parameter(tensor)

    def watch_gradient(self, tensor: Tensor, call: Callable[[], None]) -> Callable[[], object]:
        # Paddle has no way to remove the hook, so it is left with nothing to call.
        calls = [call]

        def hook() -> None:
            for callback in calls:
                callback()

        # A frozen one takes no hook, and may be thawed later.
        is_frozen = tensor.stop_gradient
        tensor.stop_gradient = False
        _compat.after_accumulation(tensor, hook)
        tensor.stop_gradient = is_frozen
        return calls.clear

    def after_outermost_backward(self, call: Callable[[], None]) -> None:
        # Behind the reviews, which need to know what the pass has reached.
        BACKWARD_END.queue(call, is_last=True)


def _followed_by(constructor: Callable[..., None], note: Callable[[Any], None]) -> Any:
    @functools.wraps(constructor)
    def construct(instance: Any, *arguments: Any, **keywords: Any) -> None:
        constructor(instance, *arguments, **keywords)
        note(instance)

    return construct


LEAVES = LeafRegistry(PaddleObjects(), operations)
