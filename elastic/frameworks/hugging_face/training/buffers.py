"""Refuses a micro-batch that changes a buffer, other than batch norm's statistics.

DDP would keep rank 0's, which has seen only that rank's micro-batches.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from elastic.frameworks.hugging_face.validation import refuse
from elastic.frameworks.torch.review.norms import batch_norms_in
from elastic.runtime.job_mesh import JobMesh


class ModelBuffers:
    """Watches the saved buffers of a model, unless they are statistics that the ranks merge."""

    def __init__(self, model: nn.Module, mesh: JobMesh) -> None:
        self._model = model
        self._names: list[str] = []
        if mesh.sizes.world_size == 1:
            return
        norms = dict(batch_norms_in(model, mesh.backend.device))
        # Those outside the state dict are caches, such as rotary frequencies.
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        for name, buffer in model.named_buffers():
            if id(buffer) in saved and name.rpartition(".")[0] not in norms:
                self._names.append(name)

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Raises if the block changes one."""
        copies = {name: self._model.get_buffer(name).clone() for name in self._names}
        yield
        for name, before in copies.items():
            if not _is_same(before, self._model.get_buffer(name)):
                raise refuse(
                    f"a micro-batch that changes the buffer {name}, since they run on several "
                    "workers at the same time",
                    "Change it in a callback's on_step_end, or train on one worker",
                )


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape:
        return False
    # A sparse tensor, such as a graph's edges, cannot be compared.
    if first.layout != torch.strided:
        return True
    return bool(((first == second) | (first != first)).all())
