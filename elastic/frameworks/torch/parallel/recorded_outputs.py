"""Gathers a `transformers` model's hidden states and attentions, of which a rank has shards."""

from collections.abc import MutableMapping, Sequence
from functools import partial
from typing import Any, NoReturn

from torch import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.torch.parallel.context import ParallelContext
from elastic.frameworks.torch.training.pretrained import pretrained_in


def make_whole(model: nn.Module, context: ParallelContext, layers: int) -> None:
    """Hooks the model to gather them. `layers` is how many it has on all stages."""
    if pretrained := pretrained_in(model):
        pretrained.base_model.register_forward_hook(partial(_complete, context, layers))


def after_earlier_stages(own: Sequence[Any], total: int, field: str) -> tuple[Any, ...]:
    """Pads this stage's outputs in front, so that each has its index of one process."""
    return (*[OnAnotherStage(field)] * (total - len(own)), *own)


class OnAnotherStage:
    """Takes the place of a tensor that an earlier stage has computed, and raises when used."""

    def __init__(self, field: str) -> None:
        self._field = field

    def __repr__(self) -> str:
        return f"<one of the {self._field} of an earlier pipeline stage>"

    def __getattr__(self, key: str) -> NoReturn:
        if key.startswith("_") or not hasattr(Tensor, key):
            raise AttributeError(key)
        self._refuse()

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        cls("hidden_states, attentions or router_logits")._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise TrainingError(
            f"with pp, the output has the {self._field} of the last stage's layers only, and the "
            "script uses an earlier one. Use only those, or leave pp out of the mesh."
        )

    __getitem__ = __neg__ = __pow__ = __matmul__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse


def _complete(
    context: ParallelContext, layers: int, base: Any, arguments: Any, output: Any
) -> None:
    # The model's own loss reads neither, and an earlier stage has no output.
    if not (context.gathers_outputs and isinstance(output, MutableMapping)):
        return
    if states := output.get("hidden_states"):
        tokens = output["last_hidden_state"].shape[1] if context.sp else 0
        states = tuple(_with_all_tokens(state, tokens, context) for state in states)
        total = layers + 1 if context.pipeline else 0
        output["hidden_states"] = after_earlier_stages(states, total, "hidden_states")
    if attentions := output.get("attentions"):
        heads = getattr(base.config, "num_attention_heads", 0)
        attentions = tuple(_with_all_heads(weights, heads, context) for weights in attentions)
        total = layers if context.pipeline else 0
        output["attentions"] = after_earlier_stages(attentions, total, "attentions")


def _with_all_tokens(state: Any, tokens: int, context: ParallelContext) -> Any:
    if context.sp and isinstance(state, Tensor) and state.shape[1] < tokens:
        return context.sp.gather(state, 1, tokens)
    return state


def _with_all_heads(weights: Any, heads: int, context: ParallelContext) -> Any:
    """Gathers [batch, heads, tokens, tokens]. sp has sharded the heads that tp had left."""
    for axis in (context.sp, context.tp):
        if axis and isinstance(weights, Tensor) and weights.shape[1] < heads:
            weights = axis.gather(weights, 1, weights.shape[1] * axis.size)
    return weights
