"""Chooses a torch model's objective: the script's `loss_fn`, or a `transformers` model's loss."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat as hugging_face
from elastic.frameworks.torch.state import modules
from elastic.frameworks.torch.training.pretrained import pretrained_in
from elastic.runtime.backend import LossFunction
from elastic.runtime.data.batches import token_batch
from elastic.runtime.objective import (
    CAUSAL_MODELS,
    IGNORED,
    PER_TOKEN_MODELS,
    Objective,
    is_kind,
)


def objective_of(
    model: nn.Module, parallel_context: Any, loss_fn: LossFunction | None
) -> Objective:
    """Returns the objective for `loss_fn`, or with None for the model's own loss."""
    pretrained = pretrained_in(model)
    while name := modules.wrapped(model):
        model = model.get_submodule(name)
    is_causal = pretrained is model and is_kind(pretrained, CAUSAL_MODELS)
    # A cache of keys and values would only take memory, and hide packed sequences from the mask.
    options = {"use_cache": False} if is_causal and _takes_use_cache(pretrained) else {}
    if loss_fn is not None:
        return Objective(loss_fn, options)
    if pretrained is None:
        raise TrainingError(
            "the model needs loss_fn(output, batch), since it is not one of transformers' and so "
            "has no loss of its own."
        )
    is_split = parallel_context and (parallel_context.tp or parallel_context.sp)
    if is_causal and is_split and _has_the_usual_loss(pretrained, parallel_context):
        return _ParallelLoss(options, parallel_context)
    return _ModelLoss(options, pretrained)


class _ModelLoss(Objective):
    """The loss that the model computes itself, from its whole output."""

    def __init__(self, options: dict[str, Any], pretrained: nn.Module) -> None:
        super().__init__(_returned_loss, options)
        self._is_causal = is_kind(pretrained, CAUSAL_MODELS)
        if self._is_causal:
            self.weight = _count_predicted_tokens
        elif is_kind(pretrained, PER_TOKEN_MODELS):
            self.weight = _count_labelled_tokens

    def run(self, model: nn.Module, batch: Any) -> Any:
        keywords = _with_labels(batch) if self._is_causal else _as_dict(batch)
        return model(**self._options | keywords)


class _ParallelLoss(Objective):
    """Cross-entropy in which each rank scores its own tokens on its shard of the vocabulary."""

    def __init__(self, options: dict[str, Any], parallel_context: Any) -> None:
        def loss_fn(output: Any, batch: Any) -> Any:
            return parallel_context.language_loss(output, _targets(batch))

        super().__init__(loss_fn, options)
        self.weight = _count_predicted_tokens
        self._parallel_context = parallel_context

    def active(self) -> contextlib.AbstractContextManager[object]:
        return self._parallel_context.leaving_outputs_sharded()  # type: ignore[no-any-return]

    def run(self, model: nn.Module, batch: Any) -> Any:
        return super().run(model, _with_labels(batch))


def _has_the_usual_loss(model: Any, parallel_context: Any) -> bool:
    return (
        type(model).forward.__module__.startswith("transformers.")
        and not hugging_face.has_custom_loss(model)
        and (parallel_context.routers is not None or not hasattr(model, "router_aux_loss_coef"))
    )


def _takes_use_cache(model: nn.Module) -> bool:
    parameters = inspect.signature(type(model).forward).parameters
    kinds = {parameter.kind for parameter in parameters.values()}
    return "use_cache" in parameters or inspect.Parameter.VAR_KEYWORD in kinds


def _as_dict(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise TrainingError(
            f"for the model's own loss a batch must be a dict, not a {type(batch).__name__}. "
            "Or give a loss_fn(output, batch)."
        )
    return dict(batch)


def _returned_loss(output: Any, batch: Any) -> Any:
    loss = getattr(output, "loss", None)
    if loss is None:
        raise TrainingError(
            "the model has returned no loss. Put labels in the batch, or give a "
            "loss_fn(output, batch)."
        )
    return loss


def _with_labels(batch: Any) -> dict[str, Any]:
    """Returns a language model's batch, with its unmasked tokens as labels if it has none."""
    fields = token_batch(batch)
    if "labels" in fields:
        return fields
    labels = fields["input_ids"]
    mask = fields.get("attention_mask")
    if mask is not None and mask.shape == labels.shape:
        labels = labels.masked_fill(mask == 0, IGNORED)
    return {**fields, "labels": labels}


def _targets(batch: Any) -> Tensor:
    """Returns, for each position, the token that comes next."""
    fields = _with_labels(batch)
    shifted: Tensor | None = fields.get("shift_labels")
    if shifted is not None:
        return shifted
    return torch.nn.functional.pad(fields["labels"][..., 1:], (0, 1), value=IGNORED)


def _count_predicted_tokens(batch: Any) -> Tensor:
    return (_targets(batch) != IGNORED).sum()


def _count_labelled_tokens(batch: Any) -> Tensor | int:
    labels: Tensor | None = _as_dict(batch).get("labels")
    # With no labels there is no loss either, which says so.
    return 1 if labels is None else (labels != IGNORED).sum()
