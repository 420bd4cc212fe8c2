"""What the modules of a sharded model share while it runs, and its vocabulary-parallel loss."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from elastic.frameworks.torch.parallel.comm import AxisComm, SequenceAxisComm
from elastic.frameworks.torch.parallel.pipeline import TorchPipeline
from elastic.frameworks.torch.parallel.routers import RouterLoss
from elastic.runtime.objective import IGNORED

# Each is a module, and the name of its attribute that holds a rate.
DropoutRates = list[tuple[nn.Module, str]]


@dataclass(eq=False)
class ParallelContext:
    """The axes and the state of one sharded model."""

    # None where the mesh has size 1.
    tp: AxisComm | None
    sp: SequenceAxisComm | None
    # The size of the vocabulary, if tp shards the head.
    vocabulary: int | None = None
    # Under sp, whether the layers get `transformers`' angles for the whole sequence.
    has_rotary_angles: bool = False
    pipeline: TorchPipeline | None = None
    routers: RouterLoss | None = None
    # False while only our own loss reads the logits, which can then stay sharded.
    gathers_outputs: bool = True
    # The input of the latest columns, before and after `fan_out`.
    fanned_out: list[Tensor] = field(default_factory=list)
    # The compiled graph or recomputed block that has made those, or None in eager mode.
    fanned_out_in: int | None = None
    # The generators' states as the first of those columns has reseeded them, until its row.
    generator_states: list[Tensor] = field(default_factory=list)
    # Whether the model has been seen to draw random numbers between a column and its row.
    draws_when_sharded: bool = False
    # Whether that would have been seen by now, apart from what `dropout_rates` turn on.
    are_regions_known: bool = False
    # For each column, the rates around it.
    dropout_rates: list[DropoutRates] = field(default_factory=list)

    def __deepcopy__(self, _: object) -> "ParallelContext":
        return self

    def end_region(self) -> None:
        """Forgets the latest columns."""
        self.fanned_out.clear()
        self.generator_states.clear()

    @contextlib.contextmanager
    def leaving_outputs_sharded(self) -> Iterator[None]:
        """Leaves the logits sharded while the block runs, for `language_loss`."""
        self.gathers_outputs = False
        try:
            yield
        finally:
            self.gathers_outputs = True

    def language_loss(self, output: Any, targets: Tensor) -> Tensor:
        """Returns a cross entropy on sharded logits, whose mean over sp is that of all tokens."""
        tokens = (targets != IGNORED).sum().clamp(min=1) / (self.sp.size if self.sp else 1)
        if self.sp:
            targets = self.sp.local_shard(targets, 1)
        logits = output.logits.flatten(0, -2)
        targets = targets.flatten()
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if self.tp and self.vocabulary:
            loss = _summed_cross_entropy(logits, targets, self.tp, self.vocabulary)
        else:
            loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        mean: Tensor = loss / tokens
        if self.routers and output.aux_loss is not None:
            mean = mean + self.routers.coefficient * output.aux_loss
        return mean


def _summed_cross_entropy(logits: Tensor, targets: Tensor, tp: AxisComm, vocabulary: int) -> Tensor:
    """Sums the tokens' losses. Only three numbers for each token pass between the ranks."""
    counts = targets != IGNORED
    places, is_foreign = to_local_vocabulary(targets.where(counts, 0), tp, vocabulary)
    logits = logits - tp.max(logits.amax(-1, keepdim=True))
    own = logits.gather(-1, places[:, None])[:, 0].masked_fill(is_foreign, 0)
    exponentials, chosen = tp.sum(torch.stack([logits.exp().sum(-1), own]))
    losses: Tensor = exponentials.log() - chosen
    return losses.where(counts, 0).sum()


def to_local_vocabulary(words: Tensor, tp: AxisComm, vocabulary: int) -> tuple[Tensor, Tensor]:
    """Returns the words as rows of this rank's shard, and a mask of those that another has.

    A word outside the vocabulary stays out of range, and so raises.
    """
    start, length = tp.local_range(vocabulary)
    is_own = (start <= words) & (words < start + length)
    is_foreign = (words >= 0) & (words < vocabulary) & ~is_own
    return (words - start).masked_fill(is_foreign, 0), is_foreign
