"""Gives a model the modules and the parameter shapes that it has on this rank.

`init` fills in the values afterwards.
"""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.parallel import (
    experts,
    fsdp,
    recorded_outputs,
    sequence,
    tensor,
    transformers4,
)
from elastic.frameworks.torch.parallel.comm import AxisComm, SequenceAxisComm
from elastic.frameworks.torch.parallel.context import ParallelContext
from elastic.frameworks.torch.parallel.pipeline import TorchPipeline, TorchStage
from elastic.frameworks.torch.parallel.root import RootForward
from elastic.frameworks.torch.parallel.routers import RouterLoss
from elastic.frameworks.torch.training.pretrained import is_pretrained
from elastic.mesh import Mesh
from elastic.runtime.grad.param_spec import ParamSpec
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.check.checked_model import CheckedModel
from elastic.runtime.parallel.param_sharding import ParamSharding
from elastic.runtime.parallel.placement import (
    ParamPlacement,
    TpSplit,
    check_share_no_memory,
    place_parameters,
)
from elastic.runtime.parallel.plan import Roles
from elastic.runtime.parallel.statistics import SharedStatistics
from elastic.sharding.box import strides_of
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split


def placements_of(
    model: nn.Module, roles: Roles, mesh: Mesh, *, stages: dict[str, int], use_fsdp: bool
) -> list[ParamPlacement]:
    """Decides where each parameter goes, and refuses those that cannot be sharded."""
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(parameter) or type(parameter) is not nn.Parameter:
            raise TrainingError(
                f"{name} is a {type(parameter).__name__}. elastic.parallelize takes a model for "
                "one device, with plain parameters."
            )
    placements = place_parameters(
        model,
        roles,
        mesh,
        stages=stages,
        tp_splits=_tp_splits(roles) if mesh.tp > 1 else {},
        owners=experts.owners(roles, mesh.ep) if mesh.ep > 1 else {},
    )
    addresses = {
        placement: placement.original.data_ptr()
        for placement in placements
        if placement.original.layout is torch.strided
    }
    check_share_no_memory(addresses, use_fsdp and mesh.sharding > 1)
    return placements


def _tp_splits(roles: Roles) -> dict[str, TpSplit]:
    """Returns how tp shards each parameter, by name. A linear weight is [out, in]."""
    splits = {}
    for name, module, _ in roles["row"]:
        splits[f"{name}.weight"] = TpSplit(dim=0 if tensor.is_transposed(module) else 1)
    for name, module, fused in (*roles["column"], *roles["embedding"], *roles["head"]):
        dim = 1 if tensor.is_transposed(module) else 0
        splits[f"{name}.weight"] = TpSplit(dim, fused)
        splits[f"{name}.bias"] = TpSplit(0, fused)
    for name, _, _ in filter(experts.is_gated, roles["experts"]):
        splits[f"{name}.gate_up_proj"] = TpSplit(dim=1, fused=2)
        splits[f"{name}.down_proj"] = TpSplit(dim=2)
    return splits


class ModelPartitioner:
    """Applies each kind of parallelism to a model, and allocates this rank's shards."""

    def __init__(
        self,
        model: nn.Module,
        mesh: JobMesh,
        roles: Roles,
        *,
        placements: list[ParamPlacement],
        use_fsdp: bool,
    ) -> None:
        self._model = model
        self._mesh = mesh
        self._roles = roles
        self._device = mesh.backend.device
        self._stage = mesh.coordinates["pp"]
        unshardable = _tied_across_units(model, roles) | _sparse_tables(model)
        # For the parameters that this rank holds.
        self.specs: dict[ParamPlacement, ParamSpec] = {}
        for placement in placements:
            if placement.is_held(mesh.coordinates):
                wants_fsdp = use_fsdp and placement.original not in unshardable
                gets_fsdp = wants_fsdp and _fsdp_can_shard(placement, mesh)
                self.specs[placement] = placement.spec(mesh.sizes, gets_fsdp)
        self._unplaced = {placement.original: placement for placement in self.specs}
        # By the number of a parameter that tp or ep shards: makes a DTensor of this rank's shard.
        self.dtensor_makers: dict[int, Callable[[Tensor], Tensor]] = {}
        self._ignored_by_fsdp: set[Tensor] = set()
        # The modules that FSDP2 shards over the whole sharding axis, the model itself last.
        self._dense_units: list[nn.Module] = []
        # Every rank makes the same device meshes, whatever its stage holds.
        axes = ["sharding", "ep", "tp"] if use_fsdp else ["ep", "tp"]
        self._dense = self._device_mesh(axes)
        self._of_experts = self._device_mesh(axes, of_experts=True) if mesh.ep > 1 else None
        sp_mesh = self._device_mesh(["sp"])
        self.context = ParallelContext(
            tp=AxisComm(self._dense["tp"], name="elastic_tp") if mesh.tp > 1 else None,
            sp=SequenceAxisComm(sp_mesh, mesh.host_group("sp"), name="elastic_sp")
            if mesh.sp > 1
            else None,
        )

    def sharding_of(self, placement: ParamPlacement) -> ParamSharding:
        """Describes how a parameter of this rank is sharded."""
        device_mesh: Any = self._of_experts if placement.is_expert else self._dense
        is_sharded = self.specs[placement].is_fully_sharded
        return ParamSharding.of(
            placement,
            tp=self.context.tp,
            sp=self.context.sp,
            ep=AxisComm(device_mesh["ep"]) if placement.is_expert else None,
            fsdp=AxisComm(device_mesh["sharding"]) if is_sharded else None,
        )

    def apply(self, stages: dict[str, int], capacity: float | None, sharded: CheckedModel) -> None:
        """Changes the model in place, and records in `sharded` what the plan check must undo."""
        model = self._model
        mesh = self._mesh
        roles = self._roles
        context = self.context
        if context.tp or context.sp:
            transformers4.use_attention_interface(roles)
        unwrapped = transformers4.unwrap_layer_outputs(roles) if mesh.pp * mesh.sp > 1 else []
        may_branch = not (sharded.is_built_in and sharded.framework.is_tested(model, {}))
        shards_activations = mesh.pp * mesh.sp * mesh.tp > 1
        with sharded.changes.recording(model):
            if context.tp:
                tensor.apply(model, roles, context)
            if context.sp:
                sequence.apply(model, roles, context)
            sharded.dispatchers = self._shard_experts(capacity)
            if shards_activations:
                recorded_outputs.make_whole(model, context, len(roles["layer"]))
        if shards_activations and roles["router"] and hasattr(model, "router_aux_loss_coef"):
            context.routers = RouterLoss(model, roles, context.sp)
        if mesh.pp > 1:
            stage = TorchStage(model, roles, stages, index=self._stage, held=set(self._unplaced))
            context.pipeline = TorchPipeline(stage, mesh)
            statistics = SharedStatistics(sharded.framework, model, mesh, stages=stages)
            context.pipeline.after_run.append(statistics.share)
            if mesh.next_stage is not None:
                transformers4.record_no_outputs(model)
        if context.pipeline or context.routers or context.sp:
            model.forward = RootForward(
                model.forward, context, device=self._device, is_pretrained=is_pretrained(model)
            )
        self._place_buffers()
        with sharded.fsdp_changes.recording(model, attributes=False):
            self._place_parameters()
        if self._dense_units and may_branch:
            fsdp.LockstepCheck(model, self._dense_units, host_group=mesh.host_group("sharding"))
        if context.pipeline:
            context.pipeline.stage.watch_last_layer()
        transformers4.wrap_layer_outputs(model, unwrapped)

    def _shard_experts(self, capacity: float | None) -> list[Any]:
        """Shards the modules of experts. Returns the dispatchers that replace their `forward`."""
        dispatchers = []
        ep = self._of_experts and AxisComm(self._of_experts["ep"])
        for role in self._roles["experts"]:
            if ep or capacity or (self.context.tp and experts.is_gated(role)):
                experts.apply(role, ep=ep, tp=self.context.tp, capacity=capacity)
                dispatchers.append(role.module.forward)
        # Also those to which a user's plan gives no role, since FSDP2 shards them all the same.
        sharded_by_ep = {role.module for role in self._roles["experts"]} if ep else set()
        for module in self._model.modules():
            if isinstance(module, transformers4.ExpertList):
                device_mesh = self._of_experts if module in sharded_by_ep else self._dense
                if device_mesh and "sharding" in device_mesh.mesh_dim_names:
                    module.sharding = AxisComm(device_mesh["sharding"])
        return dispatchers

    def _place_parameters(self) -> None:
        """Allocates and shards one unit at a time, so that only one is ever whole on the device."""
        present = set(self._model.modules())
        uses = _parameter_uses(self._model)
        if self._of_experts:
            for _, module, _ in self._roles["experts"]:
                if module in present:
                    self._place(module, self._of_experts, skipped=set())
        for layer in _layer_units(self._roles):
            if layer in present:
                # A parameter that is tied to another layer's is left to the root.
                self._place(layer, self._dense, skipped=_also_used_outside(layer, uses))
        self._place(self._model, self._dense, skipped=set())

    def _place(self, unit: nn.Module, device_mesh: DeviceMesh, *, skipped: set[Tensor]) -> None:
        """Allocates the unit's remaining parameters, and gives it to FSDP2 if that shards any."""
        made: dict[Tensor, nn.Parameter] = {}
        needs_fsdp = False
        for owner in unit.modules():
            table = _compat.own_parameters(owner)
            for name, original in table.items():
                if original is None:
                    continue
                if original in self._unplaced and original not in skipped:
                    placement = self._unplaced.pop(original)
                    made[original] = self._allocate(placement, device_mesh)
                    if self.specs[placement].is_fully_sharded:
                        needs_fsdp = True
                    else:
                        self._ignored_by_fsdp.add(made[original])
                if original in made:
                    table[name] = made[original]
        is_root = unit is self._model
        if is_root:
            needs_fsdp = any(spec.is_fully_sharded for spec in self.specs.values())
        if needs_fsdp:
            ignored = self._ignored_by_fsdp | skipped
            fsdp.shard(unit, device_mesh["sharding"], ignored=ignored, is_root=is_root)
            if device_mesh is self._dense:
                self._dense_units.append(unit)

    def _allocate(self, placement: ParamPlacement, device_mesh: DeviceMesh) -> nn.Parameter:
        """Returns this rank's shard over tp and ep on the device, as FSDP2 will be given it."""
        original: nn.Parameter = placement.original
        spec = self.specs[placement]
        grid = spec.layout.grid
        splits = [split for split in spec.layout.splits if grid.names[split.axis] != "sharding"]
        if not (splits or original.is_meta):
            original.data = original.data.to(self._device)
            if spec.is_fully_sharded:
                # FSDP2 takes no other memory format.
                original.data = original.data.contiguous()
            return original
        shard = Layout(grid, tuple(splits)).shard(spec.shape, self._mesh.rank)
        assert shard is not None
        values = torch.empty(shard.shape, dtype=original.dtype, device=self._device)
        if splits:
            make_dtensor = partial(
                DTensor.from_local,
                device_mesh=device_mesh[tuple(grid.names[split.axis] for split in splits)],
                placements=[_dtensor_placement(split) for split in splits],
                shape=original.shape,
                stride=tuple(strides_of(spec.shape)),
            )
            self.dtensor_makers[placement.number] = make_dtensor
            values = make_dtensor(values)
        return nn.Parameter(values, original.requires_grad)

    def _place_buffers(self) -> None:
        made: dict[Tensor, Tensor] = {}
        for owner in self._model.modules():
            for name, buffer in _compat.own_buffers(owner).items():
                if buffer is not None and buffer not in made and buffer.device != self._device:
                    made[buffer] = torch.empty_like(buffer, device=self._device)
                if buffer is not None and buffer in made:
                    _compat.own_buffers(owner)[name] = made[buffer]

    def _device_mesh(self, axes: list[str], *, of_experts: bool = False) -> Any:
        """Returns a `DeviceMesh` of those axes that are longer than 1, or None if none is."""
        grid = Grid.of_stages(self._mesh.sizes, (self._stage,), of_experts)
        axes = [axis for axis in axes if grid.size_of(axis) > 1]
        made: DeviceMesh | None = self._mesh.backend.device_mesh(grid, axes) if axes else None
        return made


def _layer_units(roles: Roles) -> list[nn.Module]:
    """Returns the layers that FSDP2 can hook, which a container with no `forward` is not."""
    layers = dict.fromkeys(role.module for role in roles["layer"])
    return [layer for layer in layers if type(layer).forward is not nn.Module.forward]


def _dtensor_placement(split: Split) -> Placement:
    if split.parts:
        strided: Placement = _compat.strided_shard(split.dim, len(split.parts))
        return strided
    return Shard(split.dim)


def _parameter_uses(module: nn.Module) -> Counter[Tensor]:
    return Counter(parameter for _, parameter in module.named_parameters(remove_duplicate=False))


def _also_used_outside(layer: nn.Module, uses: Counter[Tensor]) -> set[Tensor]:
    inside = _parameter_uses(layer)
    return {parameter for parameter in inside if inside[parameter] < uses[parameter]}


def _tied_across_units(model: nn.Module, roles: Roles) -> set[Tensor]:
    """Returns the ties that FSDP2 cannot shard: it gathers a parameter for one unit only."""
    uses = _parameter_uses(model)
    return {tied for layer in _layer_units(roles) for tied in _also_used_outside(layer, uses)}


def _sparse_tables(model: nn.Module) -> set[Tensor]:
    """Returns the sparse embeddings, which FSDP2 cannot shard: it reduces only dense gradients."""
    kinds = (nn.Embedding, nn.EmbeddingBag)
    tables = [module for module in model.modules() if isinstance(module, kinds) and module.sparse]
    return {parameter for table in tables for parameter in table.parameters()}


def _fsdp_can_shard(placement: ParamPlacement, mesh: JobMesh) -> bool:
    """Whether FSDP2 can shard the rows that tp has left. Before 2.8 they must divide evenly."""
    if placement.tp_split is None or placement.tp_split.dim != 0 or _compat.is_at_least("2.8"):
        return True
    sharding = placement.spec(mesh.sizes).layout.grid.size_of("sharding")
    return bool(placement.original.shape[0] % (mesh.tp * sharding) == 0)
