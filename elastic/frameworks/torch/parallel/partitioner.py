"""Giving a model the form that it has on this rank. The values come afterwards."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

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
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel import placement
from elastic.runtime.parallel.check.sharded_model import ShardedModel
from elastic.runtime.parallel.param_sharding import ParamSharding
from elastic.runtime.parallel.placement import ParamPlacement
from elastic.runtime.parallel.plan import Roles
from elastic.runtime.parallel.statistics import SharedStatistics
from elastic.sharding.box import strides_of
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout

# MERGED
# Which dimensions of torch's parameters tp shards.


def place_parameters(
    model: nn.Module, roles: Roles, mesh: Mesh, stages: dict[str, int], use_fsdp: bool
) -> list[ParamPlacement]:
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if nn.parameter.is_lazy(parameter) or type(parameter) is not nn.Parameter:
            raise TrainingError(
                f"{name} is a {type(parameter).__name__}. elastic.parallelize takes a model for "
                "one device, with plain parameters."
            )
    tp_splits = _tp_splits(roles) if mesh.tp > 1 else {}
    placements = placement.place_parameters(model, roles, mesh, stages, tp_splits)
    owners = experts.owners(roles, mesh.ep) if mesh.ep > 1 else {}
    for placed in placements:
        placed.owner = owners.get(placed.original)
    in_memory = [placed for placed in placements if placed.original.layout is torch.strided]
    addresses = {placed: placed.original.data_ptr() for placed in in_memory}
    placement.check_share_no_memory(addresses, use_fsdp and mesh.sharding > 1)
    return placements


def _tp_splits(roles: Roles) -> dict[str, tuple[int, int]]:
    context = {}
    for name, module, _ in roles["row"]:
        context[f"{name}.weight"] = 0 if tensor.is_transposed(module) else 1, 1
    for name, module, parts in (*roles["column"], *roles["embedding"], *roles["head"]):
        context[f"{name}.weight"] = 1 if tensor.is_transposed(module) else 0, parts
        context[f"{name}.bias"] = 0, parts
    for name, _, _ in filter(experts.is_gated, roles["experts"]):
        context |= {f"{name}.gate_up_proj": (1, 2), f"{name}.down_proj": (2, 1)}
    return context


class ModelPartitioner:
    def __init__(
        self,
        model: nn.Module,
        mesh: JobMesh,
        roles: Roles,
        placements: list[ParamPlacement],
        use_fsdp: bool,
    ) -> None:
        self._model = model
        self._mesh = mesh
        self._roles = roles
        self._device = mesh.backend.device
        self._stage = mesh.coordinates["pp"]
        whole = _tied_across_units(model, roles) | _sparse_tables(model)
        self.specs = {
            placement: placement.spec(
                mesh.sizes,
                use_fsdp and placement.original not in whole and _fsdp_can_shard(placement, mesh),
            )
            for placement in placements
            if placement.is_held(mesh.coordinates)
        }
        self._unplaced = {it.original: it for it in self.specs}
        self.dtensor_makers: dict[int, Callable[[Tensor], Tensor]] = {}
        self._kept_whole: set[Any] = set()
        # Those that FSDP2 shards over the whole sharding axis, the model itself last.
        self._dense_units: list[nn.Module] = []
        # Every rank makes the same device meshes, whatever its stage holds.
        axes = ["sharding"] * use_fsdp + ["ep", "tp"]
        self._dense = self._device_mesh(False, axes)
        self._of_experts = self._device_mesh(True, axes) if mesh.ep > 1 else None
        sp = self._device_mesh(False, ["sp"])
        self.context = ParallelContext(
            AxisComm(self._dense["tp"]) if mesh.tp > 1 else None, sp and SequenceAxisComm(sp)
        )

    def sharding_of(self, placement: ParamPlacement) -> ParamSharding:
        device_mesh: Any = self._of_experts if placement.is_expert else self._dense
        is_sharded = self.specs[placement].is_fully_sharded
        return ParamSharding.of(
            placement,
            tp=self.context.tp,
            sp=self.context.sp,
            ep=AxisComm(device_mesh["ep"]) if placement.is_expert else None,
            sharding=AxisComm(device_mesh["sharding"]) if is_sharded else None,
        )

    def apply(self, stage_of: dict[str, int], capacity: float | None, record: ShardedModel) -> None:
        model = self._model
        mesh = self._mesh
        roles = self._roles
        context = self.context
        if context.tp or context.sp:
            transformers4.use_attention_interface(roles)
        unwrapped = transformers4.unwrap_layer_outputs(roles) if mesh.pp * mesh.sp > 1 else []
        may_branch = not (record.is_built_in and record.framework.is_tested(model, {}))
        with record.changes.recording(model):
            if context.tp:
                tensor.apply(model, roles, context)
            if context.sp:
                sequence.apply(model, roles, context)
            record.routed = self._shard_experts(capacity)
            if mesh.pp * mesh.sp * mesh.tp > 1:
                recorded_outputs.make_whole(model, context, len(roles["layer"]))
        if (
            roles["router"]
            and hasattr(model, "router_aux_loss_coef")
            and mesh.pp * mesh.sp * mesh.tp > 1
        ):
            context.routers = RouterLoss(model, roles, context.sp)
        stage = None
        if mesh.pp > 1:
            stage = TorchStage(model, roles, stage_of, self._stage, set(self._unplaced))
            context.pipeline = TorchPipeline(stage, mesh)
            statistics = SharedStatistics(record.framework, model, mesh, stage_of)
            context.pipeline.after_run.append(statistics.share)
            if mesh.next_stage is not None:
                transformers4.record_no_outputs(model)
        if context.pipeline or context.routers or context.sp:
            model.forward = RootForward(model.forward, context, self._device, is_pretrained(model))
        self._place_buffers()
        with record.fsdp_changes.recording(model, attributes=False):
            self._place_parameters()
        if self._dense_units and may_branch:
            fsdp.Lockstep(model, self._dense_units, AxisComm(self._dense["sharding"]), self._device)
        if stage:
            stage.watch_last_layer()
        transformers4.wrap_layer_outputs(model, unwrapped)

    def _shard_experts(self, capacity: float | None) -> list[Any]:
        """Returns what has taken the place of their `forward`."""
        routed = []
        ep = self._of_experts and AxisComm(self._of_experts["ep"])
        for role in self._roles["experts"]:
            if ep or capacity or (self.context.tp and experts.is_gated(role)):
                experts.apply(role, ep, self.context.tp, capacity)
                routed.append(role.module.forward)
        # Also those to which a user's plan gives no role, since FSDP2 shards them all the same.
        sharded_by_ep = {role.module for role in self._roles["experts"]} if ep else set()
        for module in self._model.modules():
            if isinstance(module, transformers4.ExpertList):
                device_mesh = self._of_experts if module in sharded_by_ep else self._dense
                if device_mesh and "sharding" in device_mesh.mesh_dim_names:
                    module.sharding = AxisComm(device_mesh["sharding"])
        return routed

    def _place_parameters(self) -> None:
        """Unit by unit, so that no more than one is ever whole on the device."""
        present = set(self._model.modules())
        layers = [layer for layer in _layer_units(self._roles) if layer in present]
        own_experts = [it.module for it in self._roles["experts"] if it.module in present]
        owners = Counter(it for _, it in self._model.named_parameters(remove_duplicate=False))
        for unit in own_experts if self._of_experts else ():
            self._place(unit, set(), self._of_experts)
        for unit in layers:
            inside = Counter(it for _, it in unit.named_parameters(remove_duplicate=False))
            # One that is tied to another layer's is left to the root.
            self._place(unit, {it for it, n in inside.items() if n < owners[it]}, self._dense)
        self._place(self._model, set(), self._dense)

    def _place(self, unit: nn.Module, left: set[Any], device_mesh: Any) -> None:
        made: dict[Tensor, nn.Parameter] = {}
        is_sharded = False
        for owner in unit.modules():
            for name, original in _compat.own_parameters(owner).items():
                if original is not None and original in self._unplaced and original not in left:
                    placement = self._unplaced.pop(original)
                    made[original] = self._allocate(placement, device_mesh)
                    is_sharded |= self.specs[placement].is_fully_sharded
                    if not self.specs[placement].is_fully_sharded:
                        self._kept_whole.add(made[original])
                if original is not None and original in made:
                    _compat.own_parameters(owner)[name] = made[original]
        has_sharded = any(it.is_fully_sharded for it in self.specs.values())
        if is_sharded or (has_sharded and unit is self._model):
            ignored = self._kept_whole | left
            fsdp.shard(unit, device_mesh["sharding"], ignored, is_root=unit is self._model)
            if device_mesh is self._dense:
                self._dense_units.append(unit)

    def _allocate(self, placement: ParamPlacement, device_mesh: Any) -> nn.Parameter:
        original = placement.original
        spec = self.specs[placement]
        grid = spec.layout.grid
        axes = []
        placements = []
        splits = [it for it in spec.layout.splits if grid.names[it.axis] != "sharding"]
        for split in splits:
            axes.append(grid.names[split.axis])
            parts = len(split.parts)
            placements.append(
                _compat.strided_shard(split.dim, parts) if parts else Shard(split.dim)
            )
        if not (splits or original.is_meta):
            assert isinstance(original, nn.Parameter)
            original.data = original.data.to(self._device)
            if spec.is_fully_sharded:
                # FSDP2 takes no other memory format.
                original.data = original.data.contiguous()
            return original
        shard = Layout(grid, tuple(splits)).shard(spec.shape, self._mesh.rank)
        assert shard is not None
        values = torch.empty(shard.shape, dtype=original.dtype, device=self._device)
        if splits:
            whole: Any = {"shape": original.shape, "stride": strides_of(spec.shape)}
            on: Any = {"device_mesh": device_mesh[tuple(axes)], "placements": placements}
            self.dtensor_makers[placement.number] = partial(DTensor.from_local, **on, **whole)
            values = self.dtensor_makers[placement.number](values)
        return nn.Parameter(values, original.requires_grad)

    def _place_buffers(self) -> None:
        made: dict[Tensor, Tensor] = {}
        for owner in self._model.modules():
            for name, buffer in _compat.own_buffers(owner).items():
                if buffer is not None and buffer not in made and buffer.device != self._device:
                    made[buffer] = torch.empty_like(buffer, device=self._device)
                if buffer is not None and buffer in made:
                    _compat.own_buffers(owner)[name] = made[buffer]

    def _device_mesh(self, of_experts: bool, axes: list[str]) -> Any:
        """Of those axes that are longer than 1, or None."""
        grid = Grid.of_stages(self._mesh.sizes, (self._stage,), of_experts)
        axes = [axis for axis in axes if grid.size_of(axis) > 1]
        made: DeviceMesh | None = self._mesh.backend.device_mesh(grid, axes) if axes else None
        return made


def _layer_units(roles: Roles) -> list[nn.Module]:
    """The layers that FSDP2 can hook, which a container with no `forward` is not."""
    layers = dict.fromkeys(role.module for role in roles["layer"])
    return [layer for layer in layers if type(layer).forward is not nn.Module.forward]


def _tied_across_units(model: nn.Module, roles: Roles) -> set[Tensor]:
    """These stay whole, since FSDP2 gathers a parameter only for the unit that it is in."""

    def uses_in(module: nn.Module) -> Counter[Tensor]:
        return Counter(tensor for _, tensor in module.named_parameters(remove_duplicate=False))

    everywhere = uses_in(model)
    return {
        parameter
        for layer in _layer_units(roles)
        for parameter, uses in uses_in(layer).items()
        if uses < everywhere[parameter]
    }


def _sparse_tables(model: nn.Module) -> set[Tensor]:
    """These stay whole, since FSDP2 reduces only dense gradients."""
    kinds = (nn.Embedding, nn.EmbeddingBag)
    tables = [module for module in model.modules() if isinstance(module, kinds) and module.sparse]
    return {parameter for table in tables for parameter in table.parameters()}


def _fsdp_can_shard(placement: ParamPlacement, mesh: JobMesh) -> bool:
    """Before torch 2.8, it shards the rows that tp has left only if they divide evenly."""
    if placement.tp_split is None or placement.tp_split[0] != 0 or _compat.is_at_least("2.8"):
        return True
    sharding = placement.spec(mesh.sizes).layout.grid.size_of("sharding")
    return bool(placement.original.shape[0] % (mesh.tp * sharding) == 0)
