"""Adapts an Accelerate loop to `job.steps`, where the job deals out the samples."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from accelerate import Accelerator
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState
from torch.nn.parallel import DistributedDataParallel

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.hugging_face.patching import patched, patched_class

# In an optimizer's first group, where a scheduler keeps its `initial_lr` too.
_ACCUMULATED = "elastic_accumulate_calls"


@functools.cache
def guard() -> None:
    """Keeps Accelerate's own counts from depending on the job's size or restarts, from now on."""
    _guard_schedulers()
    _keep_accumulation_count()


def _keep_accumulation_count() -> None:
    """Has the optimizer's state carry the count by which `accumulate` knows when to step."""
    accumulate = Accelerator.accumulate
    noted = weakref.WeakKeyDictionary[Accelerator, int]()

    @contextlib.contextmanager
    @functools.wraps(accumulate)
    def counted(accelerator: Accelerator, *models: Any) -> Iterator[None]:
        groups = [optimizer.param_groups[0] for optimizer in _compat.optimizers_of(accelerator)]
        for group in groups:
            is_restored = group.get(_ACCUMULATED) not in (None, noted.get(accelerator))
            if is_restored:
                accelerator.step = group[_ACCUMULATED]
        with accumulate(accelerator, *models):
            if accelerator.gradient_accumulation_steps > 1:
                noted[accelerator] = accelerator.step
                for group in groups:
                    group[_ACCUMULATED] = accelerator.step
            yield

    Accelerator.accumulate = counted


def _guard_schedulers() -> None:
    """Refuses a prepared scheduler that would step once for each worker.

    Stepping it once would be as wrong for the many scripts that make up for this, by multiplying
    their schedule's length by the number of workers. The class is changed, since a scheduler need
    not be in the state.
    """
    step = AcceleratedScheduler.step

    @functools.wraps(step)
    def checked_step(scheduler: AcceleratedScheduler, *args: Any, **kwargs: Any) -> None:
        workers = AcceleratorState().num_processes
        if workers > 1 and scheduler.step_with_optimizer and not scheduler.split_batches:
            raise TrainingError(
                f"a scheduler from accelerator.prepare takes {workers} steps at a time, one for "
                "each worker, so its rates would depend on the job's size. Leave the scheduler "
                "out of prepare, and give its length in steps of job.steps, with no factor of "
                "num_processes."
            )
        step(scheduler, *args, **kwargs)

    AcceleratedScheduler.step = checked_step


@contextlib.contextmanager
def running_passes(model: object) -> Iterator[None]:
    """Keeps Accelerate from making `forward_backward` depend on the job's size."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            patched_class(Accelerator, gather=_refuse_gather, reduce=_refuse_gather)
        )
        # `accumulate` turns the reduction off, and clipping would then see one rank's gradients.
        # What is no module is refused by `forward_backward` itself.
        modules = model.modules() if isinstance(model, torch.nn.Module) else ()
        for module in modules:
            if isinstance(module, DistributedDataParallel):
                stack.enter_context(patched(module, require_backward_grad_sync=True))
        yield


def _refuse_gather(*_: object, **__: object) -> NoReturn:
    raise TrainingError(
        "accelerator.gather or reduce was called inside forward_backward, where it would mix in "
        "other workers' micro-batches and padding. Leave it out: forward_backward returns the "
        "global batch's loss, and job.evaluate averages other metrics."
    )
