"""Refuses a micro-batch that changes a buffer, other than batch norm's statistics.

DDP would keep rank 0's, which has seen only that rank's micro-batches.
"""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from elastic.frameworks.hugging_face.validation import refuse
from elastic.frameworks.torch import transfers
from elastic.frameworks.torch.review.norms import batch_norms_in
from elastic.runtime.job_mesh import JobMesh


class ModelBuffers:
    """Watches the saved buffers of a model, unless they are statistics that the ranks merge."""

    def __init__(self, model: nn.Module, mesh: JobMesh) -> None:
        self._model = model
        self._names: list[str] = []
        self._is_on_device = transfers.is_asynchronous(mesh.backend.device)
        # For each micro-batch since `check`, gives whether each buffer has stayed the same.
        self._unread: list[Callable[[], list[bool]]] = []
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
        """Raises if the block changes one. On a device `check` does, so that no block waits."""
        copies = {name: self._model.get_buffer(name).clone() for name in self._names}
        yield
        if not copies:
            return
        flags = [_is_same(before, self._model.get_buffer(name)) for name, before in copies.items()]
        stacked = torch.stack([flag.to(flags[0].device) for flag in flags])
        self._unread.append(transfers.start_reading(stacked))
        if not self._is_on_device:
            self.check()

    def check(self) -> None:
        """Raises if any block has changed one. It must come before the model is saved."""
        while self._unread:
            for name, is_same in zip(self._names, self._unread.pop(0)(), strict=True):
                if not is_same:
                    raise refuse(
                        f"a micro-batch that changes the buffer {name}, since they run on several "
                        "workers at the same time",
                        "Change it in a callback's on_step_end, or train on one worker",
                    )


def _is_same(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    # A sparse tensor, such as a graph's edges, cannot be compared.
    if first.shape != second.shape or first.layout != torch.strided:
        return torch.full((), first.shape == second.shape, device=first.device)
    return ((first == second) | (first != first)).all()
