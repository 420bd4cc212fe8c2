"""Runs a script's code as in one process, while other ranks are at other micro-batches.

In one process a gather returns its input. Across ranks it would mix in padding and batches of other
lengths, and its result would depend on the job's size.
"""

import contextlib
from collections.abc import Iterator
from typing import NoReturn

import torch
import torch.distributed as dist
from accelerate.state import PartialState
from accelerate.utils import DistributedType
from transformers import Trainer

from elastic.frameworks.hugging_face.patching import patched, patched_class
from elastic.frameworks.hugging_face.validation import refuse
from elastic.frameworks.torch.training import seeds
from elastic.runtime.data.batches import host_seeded

_COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_gather_object", "all_gather_single"),
    *("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_tensor", "gather", "gather_object"),
)
_TORCH_COLLECTIVES = {name: getattr(dist, name) for name in _COLLECTIVES if hasattr(dist, name)}


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seeds all generators for the block, so that its draws do not depend on the rank."""
    with host_seeded(seed), seeds.seeded(seed, device):
        yield


@contextlib.contextmanager
def gathering_nothing(trainer: Trainer) -> Iterator[None]:
    """Has Accelerate see one process, so that its collectives return their input."""
    alone = {"distributed_type": DistributedType.NO, "num_processes": 1}
    with patched(PartialState(), **alone), patched(trainer.accelerator.state, **alone):
        yield


@contextlib.contextmanager
def running_micro_batch(trainer: Trainer) -> Iterator[None]:
    """Shows the block one process, as rank 0, which is where a gather has put its rows."""
    if dist.get_world_size() == 1:
        yield
        return
    # These guard files and trackers that only the real rank 0 has.
    is_main = dist.get_rank() == 0
    with (
        gathering_nothing(trainer),
        refusing_torch_collectives("a micro-batch's loss"),
        patched(PartialState(), process_index=0),
        patched(trainer.accelerator.state, process_index=0),
        patched_class(PartialState, is_main_process=is_main),
        patched(trainer, is_world_process_zero=lambda: is_main),
    ):
        yield


def refusing_torch_collectives(where: str) -> contextlib.AbstractContextManager[None]:
    """Refuses torch's collectives, whose result a script may scale by the job's real size."""

    def refusal_of(name: str) -> object:
        def call(*_: object, **__: object) -> NoReturn:
            raise refuse(
                f"torch.distributed.{name} in {where}, whose result would depend on the job's size",
                "Use the trainer's accelerator.gather or accelerator.reduce, or leave the call "
                "out: what the trainer counts in its attributes is added up over the workers",
            )

        return call

    return patched(dist, **{name: refusal_of(name) for name in _TORCH_COLLECTIVES})


def allowing_torch_collectives() -> contextlib.AbstractContextManager[None]:
    """Allows them again, as in backward, where a hook of DDP's may reduce the gradients."""
    return patched(dist, **_TORCH_COLLECTIVES)
