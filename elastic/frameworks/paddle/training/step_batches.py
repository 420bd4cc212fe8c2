"""Paddle's part in the passes that a script runs over `step.batches`."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle import Tensor

from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.distributed.device_ops import Streams
from elastic.frameworks.paddle.optim import step_hooks
from elastic.frameworks.paddle.review.live_objects import LEAVES
from elastic.frameworks.paddle.training import batches, seeds
from elastic.runtime.data.sampler import LoadedMicroBatch
from elastic.runtime.job_mesh import JobMesh, seed_on
from elastic.runtime.loop import step_batches


@contextlib.contextmanager
def own_pass(mesh: JobMesh, loaded: LoadedMicroBatch) -> Iterator[Any]:
    """Implements `Backend.own_pass`."""
    _watch_passes()
    device = mesh.backend.device
    with (
        seeds.seeded(seed_on(mesh, loaded.spec.seed), device),
        LEAVES.around_own_pass(mesh),
        Streams.running_ahead(),
    ):
        yield batches.on_device(loaded.batch, device)


@functools.cache
def watch_hooks() -> None:
    """Wraps gradient hooks from the job's start, since one cannot be reached once registered."""
    original = Tensor.register_hook

    @functools.wraps(original)
    def register_hook(tensor: Tensor, hook: Callable[[Tensor], Any]) -> Any:
        unscaled = step_batches.UnscaledHook(hook)
        # Paddle has no arithmetic for a sparse gradient.
        return original(tensor, lambda given: unscaled(given) if given.is_dense() else hook(given))

    Tensor.register_hook = register_hook  # type: ignore[method-assign, assignment]


@functools.cache
def _watch_passes() -> None:
    """Patches the framework, once, so that the script's passes give one process's gradient."""
    step_hooks.before_step(step_batches.check_may_step)
    step_batches.synchronize_last_micro_batch(paddle.DataParallel)
    _compat.around_backward(_scaled_backward)


def _scaled_backward(original: Callable[..., Any], losses: Sequence[Tensor], *rest: Any) -> Any:
    with step_batches.backward_scale() as scale:
        if scale != 1:
            with paddle.enable_grad():
                losses = [loss * scale for loss in losses]
        return original(losses, *rest)
