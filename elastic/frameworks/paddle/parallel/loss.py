"""Computes a language model's loss on logits that tp and sp have sharded."""

from collections.abc import Callable
from functools import partial
from typing import Any

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

from elastic.frameworks.paddle.parallel.comm import AxisComm
from elastic.frameworks.paddle.parallel.context import ParallelContext
from elastic.frameworks.paddle.parallel.tensor import to_local_vocabulary, zeroed_where
from elastic.runtime.parallel.plan import Roles

_PLAIN = {
    "reduction": "mean",
    "soft_label": False,
    "axis": -1,
    "use_softmax": True,
    "label_smoothing": 0,
}
_OF_PADDLENLP = ("LlamaPretrainingCriterion", "Qwen2PretrainingCriterion")


def is_plain(criterion: Any) -> bool:
    """Whether it is a mean of the tokens' cross entropy, and no more."""
    kind = type(criterion)
    if kind is nn.CrossEntropyLoss:
        return criterion.weight is None and vars(criterion).items() >= _PLAIN.items()
    return kind.__module__.startswith("paddlenlp.") and kind.__name__ in _OF_PADDLENLP


def apply(roles: Roles, context: ParallelContext) -> None:
    """Replaces the `forward` of each layer with the role loss."""
    for _, criterion, _ in roles["loss"]:
        criterion.forward = partial(_loss, criterion, criterion.forward, context)
        context.has_sharded_loss = True


def _loss(
    criterion: Any,
    forward: Callable[..., Tensor],
    context: ParallelContext,
    *given: Any,
    **named: Any,
) -> Tensor:
    """Returns a cross entropy whose mean over sp is that of all the tokens."""
    if context.gathers_outputs:
        return forward(*given, **named)
    logits, labels = (*given, *named.values())
    ignored = criterion.ignore_index
    # Paddle's own mean is over the ignored tokens too, if their label is negative.
    counts_all = ignored < 0 and isinstance(criterion, nn.CrossEntropyLoss)
    tokens = ((labels != ignored) | paddle.full([], counts_all, "bool")).sum().clip(min=1)
    if context.sp:
        labels = context.sp.local_shard(labels, 1)
    with paddle.amp.auto_cast(False):
        logits = logits.flatten(0, -2)
        labels = labels.flatten()
        logits = logits if logits.dtype == paddle.float64 else logits.astype("float32")
        if context.tp and context.vocabulary:
            loss = _summed_cross_entropy(
                logits, labels, ignored=ignored, tp=context.tp, vocabulary=context.vocabulary
            )
        else:
            loss = functional.cross_entropy(logits, labels, ignore_index=ignored, reduction="sum")
        mean: Tensor = loss * (context.sp.size if context.sp else 1) / tokens.astype(loss.dtype)
    return mean


def _summed_cross_entropy(
    logits: Tensor, labels: Tensor, *, ignored: int, tp: AxisComm, vocabulary: int
) -> Tensor:
    """Sums the tokens' losses. Only three numbers for each token pass between the ranks."""
    is_ignored = labels == ignored
    places, is_foreign = to_local_vocabulary(zeroed_where(is_ignored, labels), tp, vocabulary)
    logits = logits - tp.max(logits.detach().max(-1, keepdim=True))
    own = zeroed_where(is_foreign, logits.index_sample(places.unsqueeze(1)).squeeze(1))
    exponentials, chosen = tp.sum(paddle.stack([logits.exp().sum(-1), own])).unbind()
    return zeroed_where(is_ignored, exponentials.log() - chosen).sum()
