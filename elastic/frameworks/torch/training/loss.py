"""What is minimised: the user's `loss_fn`, or a `transformers` model's own loss."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat as hugging_face
from elastic.frameworks.torch.state import modules
from elastic.frameworks.torch.training.pretrained import CAUSAL, is_kind, pretrained_in
from elastic.runtime.backend import LossFunction, WeightFunction
from elastic.runtime.data.batches import arguments_of, by_name

IGNORED = -100
_BY_TOKEN = ("ForMaskedLM", "ForConditionalGeneration", "ForTokenClassification")


class Objective:
    """The user's."""

    # None counts samples.
    weight: WeightFunction | None = None

    def __init__(self, loss_fn: LossFunction, options: dict[str, Any]) -> None:
        self.loss_fn = loss_fn
        self._options = options

    def in_force(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def run(self, model: nn.Module, batch: Any) -> Any:
        arguments, keywords = arguments_of(batch)
        return model(*arguments, **self._options | keywords)

    def measure(self, output: Any, batch: Any) -> Any:
        return self.loss_fn(output, batch)

    def loss(self, output: Any, batch: Any) -> Tensor:
        loss = self.measure(output, batch)
        if not isinstance(loss, Tensor) or loss.numel() != 1:
            what = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TrainingError(
                f"the loss must be a tensor with one value, the micro-batch's mean, not {what}."
            )
        return loss.reshape(())


class _OwnLoss(Objective):
    """The model computes it, from its whole output."""

    def __init__(self, options: dict[str, Any], inner: nn.Module) -> None:
        super().__init__(_given_loss, options)
        self._is_causal = is_kind(inner, CAUSAL)
        if self._is_causal:
            self.weight = _predicted_tokens
        elif is_kind(inner, _BY_TOKEN):
            self.weight = _labelled_tokens

    def run(self, model: nn.Module, batch: Any) -> Any:
        return model(**self._options | (_with_labels if self._is_causal else _as_dict)(batch))


class _CutLoss(Objective):
    """Each rank scores its own tokens against its own part of the vocabulary."""

    def __init__(self, options: dict[str, Any], cuts: Any) -> None:
        super().__init__(lambda output, batch: cuts.language_loss(output, _targets(batch)), options)
        self.weight = _predicted_tokens
        self._cuts = cuts

    def in_force(self) -> contextlib.AbstractContextManager[object]:
        return self._cuts.leaving_outputs_cut()  # type: ignore[no-any-return]

    def run(self, model: nn.Module, batch: Any) -> Any:
        return super().run(model, _with_labels(batch))


def objective_of(model: nn.Module, cuts: Any, loss_fn: LossFunction | None) -> Objective:
    inner = pretrained_in(model)
    while name := modules.wrapped(model):
        model = model.get_submodule(name)
    is_causal = inner is model and is_kind(inner, CAUSAL)
    # A cache of keys and values would only take memory, and hide packed sequences from the mask.
    options = {"use_cache": False} if is_causal and _takes_use_cache(inner) else {}
    if loss_fn is not None:
        return Objective(loss_fn, options)
    if inner is None:
        raise TrainingError(
            "the model needs loss_fn(output, batch), since it is not one of transformers' and so "
            "has no loss of its own."
        )
    if is_causal and cuts and (cuts.tp or cuts.sp) and _has_the_usual_loss(inner, cuts):
        return _CutLoss(options, cuts)
    return _OwnLoss(options, inner)


def _has_the_usual_loss(model: Any, cuts: Any) -> bool:
    return (
        type(model).forward.__module__.startswith("transformers.")
        and not hugging_face.has_custom_loss(model)
        and (cuts.routers is not None or not hasattr(model, "router_aux_loss_coef"))
    )


def _takes_use_cache(model: nn.Module) -> bool:
    taken = inspect.signature(type(model).forward).parameters
    return "use_cache" in taken or any(it.kind is it.VAR_KEYWORD for it in taken.values())


def _as_dict(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise TrainingError(
            f"for the model's own loss a batch must be a dict, not a {type(batch).__name__}. "
            "Or give a loss_fn(output, batch)."
        )
    return dict(batch)


def _given_loss(output: Any, batch: Any) -> Any:
    if (loss := getattr(output, "loss", None)) is None:
        raise TrainingError(
            "the model has returned no loss. Put labels in the batch, or give a "
            "loss_fn(output, batch)."
        )
    return loss


def _labelled_tokens(batch: Any) -> Any:
    # With no labels there is no loss either, which says so.
    labels = _as_dict(batch).get("labels")
    return 1 if labels is None else (labels != IGNORED).sum()


def _with_labels(batch: Any) -> dict[str, Any]:
    if "labels" in (batch := by_name(batch)):
        return dict(batch)
    labels = batch["input_ids"]
    mask = batch.get("attention_mask")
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
