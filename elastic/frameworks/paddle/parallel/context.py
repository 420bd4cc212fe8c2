"""What the parts of a sharded model share while it runs, and how its parameters say they are sharded."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from paddle import Tensor, nn

from elastic.sharding.box import Shape
from elastic.sharding.layout import Layout

if TYPE_CHECKING:
    from elastic.frameworks.paddle.parallel.comm import AxisComm, SequenceAxisComm
    from elastic.frameworks.paddle.parallel.pipeline import PaddlePipeline

_MARK = "_elastic_cut"


@dataclass(eq=False)
class ParallelContext:
    # None where the mesh has size 1.
    tp: "AxisComm | None"
    sp: "SequenceAxisComm | None"
    # Of a head that tp has sharded.
    vocabulary: int | None = None
    pipeline: "PaddlePipeline | None" = None
    # Whether the model's criterion can score logits that are still sharded.
    has_sharded_loss: bool = False
    gathers_outputs: bool = True
    # The input of the latest columns, before and after `fan_out`.
    fanned_out: list[Tensor] = field(default_factory=list)

    def __deepcopy__(self, _: object) -> "ParallelContext":
        return self

    @contextlib.contextmanager
    def leaving_outputs_sharded(self) -> Iterator[None]:
        """While nothing but the model's own loss is read from its output."""
        self.gathers_outputs = not self.has_sharded_loss
        try:
            yield
        finally:
            self.gathers_outputs = True


def layout_of(parameter: Tensor) -> tuple[Shape, Layout] | None:
    """Its whole shape and its layout, if `parallelize` has left this rank only a part of it."""
    found: tuple[Shape, Layout] | None = getattr(parameter, _MARK, None)
    return found


def mark(parameter: Tensor, shape: Shape, layout: Layout) -> None:
    setattr(parameter, _MARK, (shape, layout))


def keep_marks_in_copies(model: nn.Layer) -> None:
    for layer in model.sublayers(include_self=True):
        if marked := [it for it in layer.parameters(include_sublayers=False) if layout_of(it)]:
            vars(layer)[_MARK] = _Marked(marked)


@dataclass(eq=False)
class _Marked:
    """Paddle's copy of a parameter has none of the attributes that others have put on it."""

    parameters: list[Tensor]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copies = copy.deepcopy(self.parameters, memo)
        for original, copied in zip(self.parameters, copies, strict=True):
            setattr(copied, _MARK, layout_of(original))
        return type(self)(copies)
