"""Going between this rank's part of a weight, or of its gradient, and the whole."""

from dataclasses import dataclass

from elastic.collectives.group import Tensor
from elastic.runtime.parallel.framework import Axis
from elastic.runtime.parallel.placement import ParamPlacement
from elastic.sharding.box import Shape


@dataclass(frozen=True)
class Part:
    """How one parameter is cut. Unlike a `ParamPlacement`, it does not hold the uncut weight."""

    name: str
    number: int
    shape: Shape
    # The dimension that tp cuts, and how many weights are fused along it.
    tp_cut: tuple[int, int] | None
    is_headwise: bool
    # None where the mesh has size 1.
    tp: Axis | None
    # Also None for an expert's, which some ranks of sp may not use.
    sp: Axis | None
    # None unless it holds stacked experts, which ep cuts.
    ep: Axis | None
    # None unless FSDP2 shards what the other axes have left.
    sharding: Axis | None
    # Whether it is an expert's, whose tokens on a rank are not those of one whole micro-batch.
    has_other_tokens: bool
    # The pipeline stages that hold it.
    stages: tuple[int, ...]

    @staticmethod
    def of(
        placing: ParamPlacement,
        *,
        tp: Axis | None,
        sp: Axis | None,
        ep: Axis | None,
        sharding: Axis | None = None,
    ) -> "Part":
        """Call it while the parameter is whole."""
        is_stacked = placing.is_expert and placing.owner is None
        return Part(
            name=placing.names[0],
            number=placing.number,
            shape=tuple(placing.original.shape),
            tp_cut=placing.tp_cut,
            is_headwise=placing.is_headwise,
            tp=tp,
            sp=None if placing.is_routed else sp,
            ep=ep if is_stacked else None,
            sharding=sharding,
            has_other_tokens=placing.is_expert or (placing.is_routed and sp is not None),
            stages=tuple(sorted(placing.stages)),
        )

    @property
    def cut_axes(self) -> list[str]:
        """Other than FSDP2's."""
        is_cut = {"tp": self.tp_cut is not None, "ep": self.ep is not None}
        return [axis for axis in is_cut if is_cut[axis]]

    @property
    def gradient_axes(self) -> list[str]:
        """Those whose ranks each have a part or a term of a micro-batch's gradient."""
        has_terms = {"tp": bool(self.tp and self.is_headwise), "sp": self.sp is not None}
        return [*self.cut_axes, *(axis for axis in has_terms if has_terms[axis])]

    def unsharded(self, shard: Tensor) -> Tensor:
        """Undoes FSDP2's cut."""
        if self.sharding is None:
            return shard
        rows = self.shape[0] // (self.ep.size if self.ep else 1)
        if self.tp and self.tp_cut and self.tp_cut[0] == 0:
            fused = self.tp_cut[1]
            rows = fused * self.tp.own_range(rows // fused)[1]
        return self.sharding.gather(shard, 0, rows)

    def whole(self, part: Tensor) -> Tensor:
        """Undoes the cuts of tp and ep. Backward gives `part` its share of the gradient."""
        if self.tp and self.tp_cut:
            dim, fused = self.tp_cut
            gathered = self.tp.gather(_unfused(part, dim, fused), dim + 1, self.shape[dim] // fused)
            part = _fused(gathered, dim)
        if self.ep:
            # The ranks of ep have other tokens, so their gradients add up.
            part = self.ep.fan_out(self.ep.gather(part, 0, self.shape[0]))
        return part

    def own_part(self, whole: Tensor) -> Tensor:
        if self.ep:
            whole = self.ep.own_part(whole, 0)
        if self.tp and self.tp_cut:
            whole = own_features(whole, self.tp, *self.tp_cut)
        return whole.contiguous()


def own_features(whole: Tensor, tp: Axis, dim: int, fused: int) -> Tensor:
    """This rank's share of each of the weights that are fused along `dim`."""
    return _fused(tp.own_part(_unfused(whole, dim, fused), dim + 1), dim)


def _unfused(tensor: Tensor, dim: int, fused: int) -> Tensor:
    shape = list(tensor.shape)
    shape[dim : dim + 1] = fused, shape[dim] // fused
    return tensor.reshape(shape)


def _fused(tensor: Tensor, dim: int) -> Tensor:
    shape = list(tensor.shape)
    shape[dim : dim + 2] = [shape[dim] * shape[dim + 1]]
    return tensor.reshape(shape)
