"""Chooses a Paddle model's objective: the script's `loss_fn`, or its loss for its `labels`."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import paddle
from paddle import nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle.state import layers
from elastic.runtime.backend import LossFunction
from elastic.runtime.data.batches import token_batch
from elastic.runtime.objective import (
    CAUSAL_MODELS,
    IGNORED,
    PER_TOKEN_MODELS,
    Objective,
    is_kind,
)


def objective_of(model: nn.Layer, parallel_context: Any, loss_fn: LossFunction | None) -> Objective:
    """Returns the objective for `loss_fn`, or with None for the model's own loss."""
    if loss_fn is not None:
        return Objective(loss_fn)
    model = layers.unwrapped(model)
    if "labels" not in inspect.signature(type(model).forward).parameters:
        raise TrainingError(
            "the model needs loss_fn(output, batch), since it takes no labels and so has no loss "
            "of its own."
        )
    return _ModelLoss(model, parallel_context)


class _ModelLoss(Objective):
    """The loss that the model computes itself."""

    def __init__(self, model: nn.Layer, parallel_context: Any) -> None:
        super().__init__(_returned_loss)
        self._parallel_context = parallel_context
        is_causal = is_kind(model, CAUSAL_MODELS)
        self._keywords_of = _with_next_tokens if is_causal else _as_dict
        if is_causal or is_kind(model, PER_TOKEN_MODELS):
            self.weight = lambda batch: (self._keywords_of(batch)["labels"] != IGNORED).sum()

    def active(self) -> contextlib.AbstractContextManager[object]:
        context = self._parallel_context
        return context.leaving_outputs_sharded() if context else super().active()

    def run(self, model: nn.Layer, batch: Any) -> Any:
        return model(**self._keywords_of(batch))


def _returned_loss(output: Any, batch: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("loss")
    if isinstance(output, tuple | list):
        return output[0]
    return getattr(output, "loss", output)


def _as_dict(batch: Any) -> dict[str, Any]:
    if not (isinstance(batch, Mapping) and "labels" in batch):
        raise TrainingError(
            "for the model's own loss a batch must be a dict with labels. Or give a "
            "loss_fn(output, batch)."
        )
    return dict(batch)


def _with_next_tokens(batch: Any) -> dict[str, Any]:
    """Returns a language model's batch, with labels made from its tokens if it has none."""
    fields = token_batch(batch)
    if "labels" in fields:
        return fields
    tokens = fields["input_ids"].astype("int64")
    mask = fields.get("attention_mask")
    ignored = paddle.full_like(tokens, IGNORED)
    if mask is not None and mask.shape == tokens.shape:
        tokens = paddle.where(mask.astype("bool"), tokens, ignored)
    # Unlike torch's, Paddle's language models take labels that are shifted already.
    return {**fields, "labels": paddle.concat([tokens[..., 1:], ignored[..., :1]], axis=-1)}
