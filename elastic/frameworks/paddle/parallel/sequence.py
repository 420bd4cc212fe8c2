"""Sequence parallelism. In the layers a rank has some of the tokens.

Between an attention's columns and its row it has all of them, and some of the heads.
"""

from functools import partial
from typing import Any

from paddle import Tensor, nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle.parallel import heads
from elastic.frameworks.paddle.parallel.comm import SequenceAxisComm
from elastic.frameworks.paddle.parallel.context import ParallelContext
from elastic.frameworks.paddle.training import nested
from elastic.runtime.parallel import stages
from elastic.runtime.parallel.plan import Role, Roles


def apply(model: nn.Layer, roles: Roles, context: ParallelContext) -> None:
    """Shards the tokens at the first layer, gathers them after the last, and hooks attention."""
    assert context.sp is not None
    model.register_forward_pre_hook(partial(_with_whole_gradients, context.sp), with_kwargs=True)
    first = roles["layer"][0]
    last = roles["layer"][-1]
    first.module.register_forward_pre_hook(
        partial(_split_tokens, context.sp, first.name), with_kwargs=True
    )
    last.module.register_forward_post_hook(partial(_gather_tokens, context, last.name))
    for attention in roles.distinct("attention"):
        _AttentionExchange(attention, roles, context.sp)


def _with_whole_gradients(sp: SequenceAxisComm, _: nn.Layer, arguments: Any, keywords: Any) -> Any:
    """Averages an input's gradient over sp, for a script that asks for it, as for a penalty."""
    if all(given.stop_gradient for given in nested.tensors_in((arguments, keywords))):
        return None
    return nested.map_tensors(sp.with_mean_gradient, (arguments, keywords))


def _split_tokens(
    sp: SequenceAxisComm, name: str, _: nn.Layer, arguments: Any, keywords: Any
) -> Any:
    whole = stages.input_of(arguments, keywords, name)
    sp.check_length(whole.shape[1])
    return stages.with_input(sp.local_shard(whole, 1), arguments, keywords)


def _gather_tokens(
    context: ParallelContext, name: str, _: nn.Layer, arguments: Any, output: Any
) -> Tensor:
    part: Tensor = stages.require_tensor(output, name)
    if not (context.sp and context.gathers_outputs):
        return part
    return context.sp.gather(part, 1, context.sp.total(part.shape[1]))


class _AttentionExchange:
    """Hooks an attention's columns to trade heads for tokens, and its row to trade them back."""

    def __init__(self, attention: Role, roles: Roles, sp: SequenceAxisComm) -> None:
        self._name = attention.name
        self._sp = sp
        self._width: int | None = getattr(attention.module, "head_dim", None)
        # Each rank's tokens, once a column has asked, and until the row.
        self._lengths: list[int] | None = None
        attention.module.register_forward_pre_hook(self._begin)
        for _, column, fused in heads.inside(attention, roles, "column"):
            column.register_forward_post_hook(partial(self._to_heads, fused))
        for _, row, _ in heads.inside(attention, roles, "row"):
            row.register_forward_pre_hook(self._to_tokens, with_kwargs=True)

    def _begin(self, _: nn.Layer, arguments: Any) -> None:
        self._lengths = None

    def _to_heads(self, fused: int, _: nn.Layer, arguments: Any, states: Tensor) -> Tensor:
        """Turns [batch, local tokens, features] into [batch, tokens, local features]."""
        sp = self._sp
        batch, tokens, features = self._shape_of(states)
        self._lengths = self._lengths or sp.lengths(sp.total(tokens))
        times = heads.repeats(features // fused // self._width, sp.size) if self._width else 1
        if self._width and times > 1:
            states = states.reshape([batch, tokens, -1, self._width]).repeat_interleave(times, 2)
        rows = states.reshape([batch, tokens, fused, sp.size, -1]).transpose([3, 1, 0, 2, 4])
        rows = rows.reshape([sp.size * tokens, batch, -1])
        return (
            sp.exchange(rows, self._lengths, [tokens] * sp.size).transpose([1, 0, 2]).contiguous()
        )

    def _to_tokens(self, _: nn.Layer, arguments: Any, keywords: Any) -> Any:
        """Inverts `_to_heads`."""
        states = stages.input_of(arguments, keywords, self._name)
        sp = self._sp
        batch, tokens, _features = self._shape_of(states)
        lengths = sp.lengths(tokens)
        rows = sp.exchange(states.transpose([1, 0, 2]), [lengths[sp.rank]] * sp.size, lengths)
        rows = rows.reshape([sp.size, lengths[sp.rank], batch, -1]).transpose([2, 1, 0, 3])
        # Not `flatten`, which has no second derivative.
        return stages.with_input(rows.reshape([0, 0, -1]), arguments, keywords)

    def _shape_of(self, states: Tensor) -> list[int]:
        if states.ndim != 3:
            raise TrainingError(
                f"sp needs the columns and the row of {self._name} to work on [batch, tokens, "
                f"features], and one has shape {list(states.shape)}."
            )
        return list(states.shape)
