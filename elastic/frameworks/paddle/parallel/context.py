"""What the layers of a sharded model share while it runs, and the layouts of its parameters."""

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
    from elastic.runtime.parallel.pipeline import Pipeline

_LAYOUT = "_elastic_layout"


@dataclass(eq=False)
class ParallelContext:
    """The axes and the state of one sharded model."""

    # None where the mesh has size 1.
    tp: "AxisComm | None"
    sp: "SequenceAxisComm | None"
    # The size of the vocabulary, if tp shards the head.
    vocabulary: int | None = None
    pipeline: "Pipeline | None" = None
    # Whether the model's criterion can score logits that are still sharded.
    has_sharded_loss: bool = False
    gathers_outputs: bool = True
    # The input of the latest columns, before and after `fan_out`.
    fanned_out: list[Tensor] = field(default_factory=list)

    def __deepcopy__(self, _: object) -> "ParallelContext":
        return self

    def end_region(self) -> None:
        """Forgets the latest columns."""
        self.fanned_out.clear()

    @contextlib.contextmanager
    def leaving_outputs_sharded(self) -> Iterator[None]:
        """Leaves the logits sharded, while only the model's own loss is read from its output."""
        self.gathers_outputs = not self.has_sharded_loss
        try:
            yield
        finally:
            self.gathers_outputs = True


def layout_of(parameter: Tensor) -> tuple[Shape, Layout] | None:
    """Returns the whole shape and the layout of a parameter that `parallelize` has sharded."""
    found: tuple[Shape, Layout] | None = getattr(parameter, _LAYOUT, None)
    return found


def set_layout(parameter: Tensor, shape: Shape, layout: Layout) -> None:
    """Notes on a shard what `layout_of` returns for it."""
    setattr(parameter, _LAYOUT, (shape, layout))


def keep_layouts_in_copies(model: nn.Layer) -> None:
    """Makes a deep copy of the model keep its parameters' layouts."""
    for layer in model.sublayers(include_self=True):
        sharded = list(filter(layout_of, layer.parameters(include_sublayers=False)))
        if sharded:
            vars(layer)[_LAYOUT] = _LayoutCopier(sharded)


@dataclass(eq=False)
class _LayoutCopier:
    """Sets the layouts in a deep copy, since Paddle's copy of a parameter drops attributes."""

    parameters: list[Tensor]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        copies = copy.deepcopy(self.parameters, memo)
        for original, copied in zip(self.parameters, copies, strict=True):
            setattr(copied, _LAYOUT, layout_of(original))
        return type(self)(copies)
