"""What is minimised: the user's `loss_fn`, or the loss that a model gives for its `labels`."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import paddle
from paddle import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle.state import layers
from elastic.runtime.backend import LossFunction, WeightFunction
from elastic.runtime.data.batches import arguments_of, by_name

IGNORED = -100
# PaddleNLP says what a model is for in the name of its class.
_CAUSAL = ("ForCausalLM", "LMHeadModel")
_BY_TOKEN = ("ForMaskedLM", "ForConditionalGeneration", "ForTokenClassification")


class Objective:
    """The user's."""

    # None counts samples.
    weight: WeightFunction | None = None

    def __init__(self, loss_fn: LossFunction) -> None:
        self.loss_fn = loss_fn

    def in_force(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()

    def run(self, model: nn.Layer, batch: Any) -> Any:
        arguments, keywords = arguments_of(batch)
        return model(*arguments, **keywords)

    def measure(self, output: Any, batch: Any) -> Any:
        return self.loss_fn(output, batch)

    def loss(self, output: Any, batch: Any) -> Tensor:
        loss = self.measure(output, batch)
        if not isinstance(loss, Tensor) or loss.size != 1:
            what = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else type(loss).__name__
            raise TrainingError(
                f"the loss must be a tensor with one value, the micro-batch's mean, not {what}."
            )
        return loss.reshape([]) if loss.ndim else loss


class _OwnLoss(Objective):
    def __init__(self, model: nn.Layer, cuts: Any) -> None:
        super().__init__(_given_loss)
        self._cuts = cuts
        is_causal = _is_kind(model, _CAUSAL)
        self._keywords = _with_next_tokens if is_causal else _as_dict
        if is_causal or _is_kind(model, _BY_TOKEN):
            self.weight = lambda batch: (self._keywords(batch)["labels"] != IGNORED).sum()

    def in_force(self) -> contextlib.AbstractContextManager[object]:
        return self._cuts.leaving_outputs_cut() if self._cuts else super().in_force()

    def run(self, model: nn.Layer, batch: Any) -> Any:
        return model(**self._keywords(batch))


def objective_of(model: nn.Layer, cuts: Any, loss_fn: LossFunction | None) -> Objective:
    if loss_fn is not None:
        return Objective(loss_fn)
    model = layers.unwrapped(model)
    if "labels" not in inspect.signature(type(model).forward).parameters:
        raise TrainingError(
            "the model needs loss_fn(output, batch), since it takes no labels and so has no loss "
            "of its own."
        )
    return _OwnLoss(model, cuts)


def _is_kind(model: nn.Layer, endings: tuple[str, ...]) -> bool:
    return any(kind.__name__.endswith(endings) for kind in type(model).__mro__)


def _given_loss(output: Any, batch: Any) -> Any:
    if isinstance(output, Mapping):
        return output.get("loss")
    return output[0] if isinstance(output, tuple | list) else getattr(output, "loss", output)


def _as_dict(batch: Any) -> dict[str, Any]:
    if not (isinstance(batch, Mapping) and "labels" in batch):
        raise TrainingError(
            "for the model's own loss a batch must be a dict with labels. Or give a "
            "loss_fn(output, batch)."
        )
    return dict(batch)


def _with_next_tokens(batch: Any) -> dict[str, Any]:
    """Unlike torch's, Paddle's language models take labels that are shifted already."""
    if "labels" in (batch := by_name(batch)):
        return dict(batch)
    tokens = batch["input_ids"].astype("int64")
    mask = batch.get("attention_mask")
    ignored = paddle.full_like(tokens, IGNORED)
    if mask is not None and mask.shape == tokens.shape:
        tokens = paddle.where(mask.astype("bool"), tokens, ignored)
    return {**batch, "labels": paddle.concat([tokens[..., 1:], ignored[..., :1]], axis=-1)}
