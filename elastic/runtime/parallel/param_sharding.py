"""Converts between this rank's shard of a weight, or of its gradient, and the whole."""

from dataclasses import dataclass

from elastic.collectives.group import Tensor
from elastic.runtime.parallel.axis import Axis
from elastic.runtime.parallel.placement import ParamPlacement, TpSplit
from elastic.sharding.box import Shape


@dataclass(frozen=True)
class ParamSharding:
    """How one parameter is sharded. Unlike a `ParamPlacement`, it does not keep the weight."""

    name: str
    number: int
    shape: Shape
    tp_split: TpSplit | None
    is_headwise: bool
    # None where the mesh has size 1.
    tp: Axis | None
    # Also None for an expert's, which some ranks of sp may not use.
    sp: Axis | None
    # None unless it holds stacked experts, which ep shards.
    ep: Axis | None
    # None unless FSDP2 shards what the other axes have left.
    fsdp: Axis | None
    # Whether it is an expert's, whose tokens on a rank are not those of one whole micro-batch.
    has_other_tokens: bool
    # The pipeline stages that hold it.
    stages: tuple[int, ...]

    @staticmethod
    def of(
        placement: ParamPlacement,
        *,
        tp: Axis | None,
        sp: Axis | None,
        ep: Axis | None,
        fsdp: Axis | None = None,
    ) -> "ParamSharding":
        """Describes a parameter, which must still be whole."""
        is_stacked = placement.is_expert and placement.owner is None
        return ParamSharding(
            name=placement.names[0],
            number=placement.number,
            shape=tuple(placement.original.shape),
            tp_split=placement.tp_split,
            is_headwise=placement.is_headwise,
            tp=tp,
            sp=None if placement.is_routed else sp,
            ep=ep if is_stacked else None,
            fsdp=fsdp,
            has_other_tokens=placement.is_expert or (placement.is_routed and sp is not None),
            stages=tuple(sorted(placement.stages)),
        )

    @property
    def sharded_axes(self) -> list[str]:
        """The axes that shard the parameter, other than FSDP2's."""
        axes = ["tp"] if self.tp_split else []
        if self.ep:
            axes.append("ep")
        return axes

    @property
    def gradient_axes(self) -> list[str]:
        """The axes whose ranks each have a shard or a partial sum of a micro-batch's gradient."""
        axes = self.sharded_axes
        if self.tp and self.is_headwise:
            axes.append("tp")
        if self.sp:
            axes.append("sp")
        return axes

    def gather_fsdp(self, shard: Tensor) -> Tensor:
        """Gathers over FSDP2's axis only."""
        if self.fsdp is None:
            return shard
        rows = self.shape[0] // (self.ep.size if self.ep else 1)
        if self.tp and self.tp_split and self.tp_split.dim == 0:
            fused = self.tp_split.fused
            _, local_rows = self.tp.local_range(rows // fused)
            rows = fused * local_rows
        return self.fsdp.gather(shard, 0, rows)

    def whole(self, shard: Tensor) -> Tensor:
        """Gathers over tp and ep, differentiably."""
        if self.tp and self.tp_split:
            dim, fused = self.tp_split
            gathered = self.tp.gather(_unfuse(shard, dim, fused), dim + 1, self.shape[dim] // fused)
            shard = _fuse(gathered, dim)
        if self.ep:
            # The ranks of ep have other tokens, so their gradients add up.
            shard = self.ep.fan_out(self.ep.gather(shard, 0, self.shape[0]))
        return shard

    def local_shard(self, whole: Tensor) -> Tensor:
        """Returns this rank's shard over tp and ep: the inverse of `whole`."""
        if self.ep:
            whole = self.ep.local_shard(whole, 0)
        if self.tp and self.tp_split:
            whole = local_features(whole, self.tp, *self.tp_split)
        return whole.contiguous()


def local_features(whole: Tensor, tp: Axis, dim: int, fused: int) -> Tensor:
    """Returns this rank's shard of each of the weights that are fused along `dim`."""
    return _fuse(tp.local_shard(_unfuse(whole, dim, fused), dim + 1), dim)


def _unfuse(tensor: Tensor, dim: int, fused: int) -> Tensor:
    shape = list(tensor.shape)
    shape[dim : dim + 1] = [fused, shape[dim] // fused]
    return tensor.reshape(shape)


def _fuse(tensor: Tensor, dim: int) -> Tensor:
    shape = list(tensor.shape)
    shape[dim : dim + 2] = [shape[dim] * shape[dim + 1]]
    return tensor.reshape(shape)
