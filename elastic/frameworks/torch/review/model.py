"""A torch model on the mesh, as the review's `ReviewedModel`."""

import weakref
from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from elastic.frameworks.torch import _compat, modules
from elastic.frameworks.torch.review import operations
from elastic.frameworks.torch.review.assignment import refuse_assignment_to_data
from elastic.frameworks.torch.review.embeddings import TorchTable, renormalises
from elastic.frameworks.torch.review.gathered import GatheredWatch
from elastic.frameworks.torch.review.live_objects import LEAVES
from elastic.frameworks.torch.tensors import local_of
from elastic.runtime.reduction import Reduction
from elastic.runtime.review.embeddings import OTHER_USE
from elastic.runtime.review.review import Review

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")
_CHANGES_A_COPY = (
    "a forward pass changes {} in place, as an embedding's max_norm does, but under FSDP2 it has "
    "only a temporary copy, so the change is lost. Make it after the optimizer's step, or leave "
    "out shard_parameters=True or fully_shard."
)


def review_of(model: nn.Module, reduction: Reduction) -> Review | None:
    """Returns None for a job of one rank, which needs none."""
    if reduction.mesh.sizes.world_size == 1:
        return None
    return Review(reduction, TorchModel(model, reduction), operations=operations, leaves=LEAVES)


class TorchModel:
    def __init__(self, model: nn.Module, reduction: Reduction) -> None:
        self.problem: str | None = None
        self.is_thorough = True
        self.names: dict[Tensor, str] = {}
        for name, parameter in modules.named_parameters(model):
            if parameter in reduction.spreads:
                self.names.setdefault(parameter, name)
        self.tables = self._find_tables(model, reduction)
        # The model holds this object, and should go without a garbage collection.
        self._model = weakref.ref(model)
        for parameter, name in self.names.items():
            if local_of(parameter) is not parameter:
                refuse_assignment_to_data(parameter, name)
        for unit in filter(_compat.is_fully_sharded, model.modules()):
            GatheredWatch(
                unit, self.names, is_thorough=self._needs_checksums, report=self._report_copy
            )

    def buffers(self) -> dict[str, Tensor]:
        model = self._model()
        assert model is not None
        found = {}
        for path, module in model.named_modules():
            # A subclass with a forward of its own, such as batch renormalisation, may read them.
            is_torchs = type(module).forward.__module__.startswith("torch.nn.modules.")
            for name, buffer in module.named_buffers(path, recurse=False):
                if not (is_torchs and name.endswith(_STATISTICS)):
                    found[name] = buffer
        return found

    def begin_passes(self) -> None:
        """What a pass must not do to torch's cut weights is refused as it happens."""

    def end_passes(self, changed: Sequence[Tensor]) -> None:
        """As `begin_passes`."""

    def _needs_checksums(self) -> bool:
        """Not in an evaluation or for a frozen model, where no review would end the need."""
        if not (self.is_thorough and torch.is_grad_enabled()):
            return False
        return any(parameter.requires_grad for parameter in self.names)

    def _report_copy(self, name: str) -> None:
        self.problem = self.problem or _CHANGES_A_COPY.format(name)

    def _find_tables(self, model: nn.Module, reduction: Reduction) -> list[TorchTable]:
        owners: dict[Tensor, list[nn.Module]] = defaultdict(list)
        for module in model.modules():
            for parameter in module.parameters(recurse=False):
                owners[parameter].append(module)
        tables = []
        for weight in sorted(self.names, key=lambda weight: reduction.spreads[weight].number):
            embeddings = list(filter(renormalises, owners[weight]))
            if not embeddings or local_of(weight) is not weight:
                continue
            if len(embeddings) == len(owners[weight]):
                tables.append(TorchTable(weight, embeddings))
            elif reduction.mesh.data_size * reduction.mesh.pp > 1:
                self.problem = OTHER_USE.format(self.names[weight])
        return tables
