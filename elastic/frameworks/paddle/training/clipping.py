"""An optimizer's own `grad_clip`, by norms over the whole mesh and not over one rank's share."""

from collections.abc import Sequence
from typing import Any

import paddle
from paddle import nn

from elastic.frameworks.paddle.training import gradients
from elastic.frameworks.paddle.training.pieces import Piece
from elastic.runtime.errors import TrainingError
from elastic.runtime.reduction import Reduction

_BY_NORM = (nn.ClipGradByGlobalNorm, nn.ClipGradByNorm)


def needs_whole_mesh(clip: object) -> bool:
    if clip is None or type(clip) is nn.ClipGradByValue:
        return False
    if type(clip) not in _BY_NORM:
        raise TrainingError(
            f"{type(clip).__name__} would see only this rank's share of the gradients. Use "
            "ClipGradByGlobalNorm, ClipGradByNorm, ClipGradByValue or max_grad_norm."
        )
    return True


def clip(on_mesh: Reduction, groups: Sequence[tuple[Any, list[Piece]]]) -> None:
    """Each group has its clip or None, and the pieces with a gradient. Every rank calls it.

    As in Paddle, a global norm is that of one group, less what has no `need_clip`.
    """
    # Which norm bounds each piece: its parameter's, or after those its group's.
    bounded = [
        (piece, on_mesh.count + at if type(how) is _BY_NORM[0] else piece.number, how.clip_norm)
        for at, (how, pieces) in enumerate(groups)
        for piece in (pieces if how else ())
        if getattr(piece.parameter, "need_clip", True)
    ]
    squares = [0.0] * (on_mesh.count + len(groups))
    if own := [(piece, slot) for piece, slot, _ in bounded if piece.counts_toward_norm]:
        found: Any = paddle.stack([gradients.squared_norm(piece.gradient()) for piece, _ in own])
        for (_, slot), square in zip(own, found.tolist(), strict=True):
            squares[slot] += square
    if (mesh := on_mesh.mesh).sizes.world_size > 1:
        summed: Any = gradients.doubles(squares, mesh.trainer.device)
        mesh.group().all_reduce(summed)
        squares = summed.tolist()
    for piece, slot, most in bounded:
        if (norm := squares[slot] ** 0.5) > most:
            gradients.scaled(piece.gradient(), most / norm)
