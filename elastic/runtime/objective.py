"""What is minimised: how a model is called on a micro-batch, and how its output is scored."""

import contextlib
import math
from typing import Any

from elastic.collectives.group import Tensor
from elastic.errors import TrainingError
from elastic.runtime.backend import LossFunction, WeightFunction
from elastic.runtime.data.batches import model_arguments

# The label of a token that does not count.
IGNORED = -100
# transformers and PaddleNLP say what a model is for in the name of its class.
CAUSAL_MODELS = ("ForCausalLM", "LMHeadModel")
PER_TOKEN_MODELS = ("ForMaskedLM", "ForConditionalGeneration", "ForTokenClassification")


class Objective:
    """The script's `loss_fn`. Each framework has subclasses for a model's own loss."""

    # How many things a micro-batch's loss is the mean of. None counts its samples.
    weight: WeightFunction | None = None

    def __init__(self, loss_fn: LossFunction, options: dict[str, Any] | None = None) -> None:
        """`options` are keyword arguments for the model, unless the batch has its own."""
        self.loss_fn = loss_fn
        self._options = options or {}

    def active(self) -> contextlib.AbstractContextManager[object]:
        """Returns the context in which the model must run for this objective."""
        return contextlib.nullcontext()

    def run(self, model: Any, batch: Any) -> Any:
        """Returns the model's output for the batch."""
        arguments, keywords = model_arguments(batch)
        return model(*arguments, **self._options | keywords)

    def loss(self, output: Any, batch: Any, tensor_type: type) -> Tensor:
        """Returns the loss as a tensor with no dimensions."""
        loss: Tensor = self.loss_fn(output, batch)
        is_tensor = isinstance(loss, tensor_type)
        if not is_tensor or math.prod(loss.shape) != 1:
            what = f"shape {list(loss.shape)}" if is_tensor else type(loss).__name__
            raise TrainingError(
                f"the loss must be a tensor with one value, the micro-batch's mean, not {what}."
            )
        return loss.reshape([]) if loss.ndim else loss


def is_kind(model: object, suffixes: tuple[str, ...]) -> bool:
    """Returns whether the name of the model's class, or of a base, has one of those suffixes."""
    return any(kind.__name__.endswith(suffixes) for kind in type(model).__mro__)
