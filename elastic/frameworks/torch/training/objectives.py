"""What is minimised: the user's `loss_fn`, or a `transformers` model's own loss."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from elastic.frameworks.torch.training import batches
from elastic.frameworks.torch.training.on_mesh import OnMesh
from elastic.runtime.errors import TrainingError
from elastic.runtime.trainer import LossFunction, WeightFunction

IGNORED = -100


class Objective:
    """The user's."""

    # None counts samples.
    weight: WeightFunction | None = None

    def __init__(self, loss_fn: LossFunction, options: dict[str, Any]) -> None:
        self._loss_fn, self._options = loss_fn, options

    def in_force(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def run(self, model: nn.Module, batch: Any) -> Any:
        arguments, keywords = batches.arguments_of(batch)
        return model(*arguments, **self._options | keywords)

    def loss(self, output: Any, batch: Any) -> Tensor:
        loss = self._loss_fn(output, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            what = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TrainingError(
                f"the loss must be a tensor with one value, the micro-batch's mean, not {what}."
            )
        return loss.reshape(())


class _OwnLoss(Objective):
    """The model is whole, and computes it."""

    def __init__(self, options: dict[str, Any], kind: str) -> None:
        super().__init__(lambda output, _: output.loss, options)
        self._is_causal = is_causal(kind)
        if self._is_causal:
            self.weight = _predicted_tokens
        elif kind.endswith(("ForMaskedLM", "ForConditionalGeneration", "ForTokenClassification")):
            self.weight = lambda batch: (batch["labels"] != IGNORED).sum()

    def run(self, model: nn.Module, batch: Any) -> Any:
        return model(**self._options | (_with_labels(batch) if self._is_causal else dict(batch)))


class _CutLoss(Objective):
    """Each rank scores its own tokens against its own part of the vocabulary."""

    def __init__(self, options: dict[str, Any], cuts: Any) -> None:
        super().__init__(lambda output, batch: cuts.language_loss(output, _targets(batch)), options)
        self.weight, self._cuts = _predicted_tokens, cuts

    def in_force(self) -> contextlib.AbstractContextManager[object]:
        return self._cuts.leaving_outputs_cut()  # type: ignore[no-any-return]

    def run(self, model: nn.Module, batch: Any) -> Any:
        return super().run(model, _with_labels(batch))


def objective_of(model: nn.Module, on_mesh: OnMesh, loss_fn: LossFunction | None) -> Objective:
    inner, mesh = pretrained_in(model), on_mesh.mesh
    # A cache of keys and values would only take memory, and hide packed sequences from the mask.
    options = {"use_cache": False} if inner is model and is_causal(type(inner).__name__) else {}
    if loss_fn is not None:
        return Objective(loss_fn, options)
    if inner is None:
        raise TrainingError(
            "forward_backward needs loss_fn(output, batch), since the model is not one of "
            "transformers' and so has no loss of its own."
        )
    if mesh.tp == mesh.sp == mesh.pp == 1:
        return _OwnLoss(options, type(inner).__name__)
    if not is_causal(type(inner).__name__):
        raise TrainingError(
            f"on the mesh {mesh}, only a causal language model has a loss of its own. Give "
            "forward_backward a loss_fn(output, batch)."
        )
    return _CutLoss(options, on_mesh.cuts)


def pretrained_in(model: nn.Module) -> Any:
    """The outermost `transformers` model, if there is one."""
    kind = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return next((module for module in model.modules() if isinstance(module, kind)), None)


def is_causal(kind: str) -> bool:
    return kind.endswith(("ForCausalLM", "LMHeadModel"))


def _with_labels(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        parts = batch if isinstance(batch, tuple | list) else [batch]
        batch = dict(zip(("input_ids", "labels"), parts, strict=False))
    if "labels" in batch:
        return dict(batch)
    if "input_ids" not in batch:
        raise TrainingError(f"a batch needs input_ids, and this one has {', '.join(batch)}.")
    labels, mask = batch["input_ids"], batch.get("attention_mask")
    is_padded = mask is not None and mask.shape == labels.shape
    return {**batch, "labels": labels.masked_fill(mask == 0, IGNORED) if is_padded else labels}


def _targets(batch: Any) -> Tensor:
    """At each position, the token that comes next."""
    batch = _with_labels(batch)
    given: Tensor | None = batch.get("shift_labels")
    if given is not None:
        return given
    return torch.nn.functional.pad(batch["labels"][..., 1:], (0, 1), value=IGNORED)


def _predicted_tokens(batch: Any) -> Tensor:
    return (_targets(batch) != IGNORED).sum()
