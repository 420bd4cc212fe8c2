"""Describes a torch model on the mesh to its `Review`."""

import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from elastic.frameworks.torch import _compat, data_attribute
from elastic.frameworks.torch.review.embeddings import TorchTable, renormalises
from elastic.frameworks.torch.review.gathered import GatheredParameterCheck
from elastic.frameworks.torch.review.norms import STATISTICS, spectral_norms_in
from elastic.frameworks.torch.state import modules
from elastic.frameworks.torch.state.tensors import local_of
from elastic.runtime.grad.sync import GradSync
from elastic.runtime.review.embeddings import find_tables

_CHANGES_A_COPY = (
    "a forward pass changes {} in place, as an embedding's max_norm does, but under FSDP2 it has "
    "only a temporary copy, so the change is lost. Make it after the optimizer's step, or leave "
    "out shard_parameters=True or fully_shard."
)


class TorchModel:
    """Implements `ReviewedModel`, which documents each method."""

    def __init__(self, model: nn.Module, grad_sync: GradSync) -> None:
        self.is_thorough = True
        self.names: dict[Tensor, str] = {}
        for name, parameter in modules.named_parameters(model):
            if parameter in grad_sync.specs:
                self.names.setdefault(parameter, name)
        holders = [
            (module, parameter)
            for module in model.modules()
            for parameter in module.parameters(recurse=False)
            if local_of(parameter) is parameter
        ]
        tables, self.problem = find_tables(
            grad_sync, self.names, holders=holders, renormalises=renormalises
        )
        self.tables = [TorchTable(weight, embeddings) for weight, embeddings in tables.items()]
        self.spectral_norms = list(spectral_norms_in(model))
        # The model holds this object, and should go without a garbage collection.
        self._model = weakref.ref(model)
        for parameter, name in self.names.items():
            if local_of(parameter) is not parameter:
                data_attribute.refuse_assignment(parameter, name)
        for unit in filter(_compat.is_fully_sharded, model.modules()):
            GatheredParameterCheck(
                unit, self.names, is_thorough=self._needs_checksums, report=self._report_copy
            )

    def module(self) -> nn.Module | None:
        return self._model()

    def buffers(self) -> dict[str, Tensor]:
        found = {}
        for path, module in self.named_modules():
            # A subclass with a forward of its own, such as batch renormalisation, may read them.
            is_torchs = type(module).forward.__module__.startswith("torch.nn.modules.")
            for name, buffer in module.named_buffers(path, recurse=False):
                if not (is_torchs and name.endswith(STATISTICS)):
                    found[name] = buffer
        return found

    def named_modules(self) -> Iterator[tuple[str, nn.Module]]:
        # A review that awaits collection may outlive its model.
        if (model := self._model()) is not None:
            yield from model.named_modules()

    def problem_with_changing(self, parameter: Tensor) -> str | None:
        # A DTensor computes as the whole would, and FSDP2's copies have a watch of their own.
        return None

    def _needs_checksums(self) -> bool:
        """Returns False in an evaluation or for a frozen model, which no review follows."""
        if not (self.is_thorough and torch.is_grad_enabled()):
            return False
        return any(parameter.requires_grad for parameter in self.names)

    def _report_copy(self, name: str) -> None:
        self.problem = self.problem or _CHANGES_A_COPY.format(name)
