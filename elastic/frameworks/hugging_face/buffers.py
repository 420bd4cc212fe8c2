"""The model's buffers, when micro-batches that change them run on several ranks.

DDP would keep rank 0's, which have seen only its micro-batches. Batch norm's statistics are running
means, so every rank can add each micro-batch's part, in the order of one process.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

from elastic.frameworks.hugging_face.validation import refuse

_BatchNorm = nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d


@dataclass(frozen=True)
class NormStatistics:
    # The running mean above the running variance, on the CPU.
    moments: torch.Tensor
    calls: int

    @classmethod
    def of(cls, norm: nn.Module) -> "NormStatistics":
        moments = torch.stack([norm.get_buffer("running_mean"), norm.get_buffer("running_var")])
        return cls(moments.cpu().double(), int(norm.get_buffer("num_batches_tracked")))

    def put_into(self, norm: nn.Module) -> None:
        norm.get_buffer("running_mean").copy_(self.moments[0])
        norm.get_buffer("running_var").copy_(self.moments[1])
        norm.get_buffer("num_batches_tracked").fill_(self.calls)


# What one micro-batch has made of the step's first statistics, by the names of the modules.
NormUpdates = dict[str, NormStatistics]


class ModelBuffers:
    def __init__(self, model: nn.Module, world_size: int) -> None:
        self._model = model
        self._norms: dict[str, _BatchNorm] = {}
        # Those outside the state dict are caches, such as rotary frequencies.
        self._other_names: list[str] = []
        if world_size == 1:
            return
        for name, module in model.named_modules():
            if isinstance(module, _BatchNorm) and module.track_running_stats:
                self._norms[name] = module
        saved = set(map(id, model.state_dict(keep_vars=True).values()))
        for name, buffer in model.named_buffers():
            if id(buffer) in saved and name.rpartition(".")[0] not in self._norms:
                self._other_names.append(name)

    @contextlib.contextmanager
    def recording(self) -> Iterator[NormUpdates]:
        """Yields what has the block's updates once it ends, and takes them back from the model."""
        starts = {name: NormStatistics.of(norm) for name, norm in self._norms.items()}
        others = {name: self._model.get_buffer(name).clone() for name in self._other_names}
        updates: NormUpdates = {}
        yield updates
        for name, before in others.items():
            if not _is_same(before, self._model.get_buffer(name)):
                raise refuse(
                    f"a micro-batch that changes the buffer {name}, since they run on several "
                    "workers at the same time",
                    "Change it in a callback's on_step_end, or train on one worker",
                )
        for name, norm in self._norms.items():
            statistics = NormStatistics.of(norm)
            if statistics.calls != starts[name].calls:
                updates[name] = statistics
                starts[name].put_into(norm)

    def merge(self, micro_batches: list[NormUpdates]) -> None:
        for name, norm in self._norms.items():
            start = merged = NormStatistics.of(norm)
            for updates in micro_batches:
                if name in updates:
                    merged = _continued(merged, start=start, end=updates[name], norm=norm)
            merged.put_into(norm)


def _continued(
    current: NormStatistics, *, start: NormStatistics, end: NormStatistics, norm: _BatchNorm
) -> NormStatistics:
    """Returns what the calls that have led from `start` to `end` make of `current`."""
    new_calls = end.calls - start.calls
    calls = current.calls + new_calls
    if norm.momentum is None:
        added = end.calls * end.moments - start.calls * start.moments
        return NormStatistics((current.calls * current.moments + added) / calls, calls)
    kept = (1 - norm.momentum) ** new_calls
    return NormStatistics(end.moments + kept * (current.moments - start.moments), calls)


def _is_same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.shape != second.shape:
        return False
    # A sparse tensor, such as a graph's edges, cannot be compared.
    if first.layout != torch.strided:
        return True
    return bool(((first == second) | (first != first)).all())
