"""`elastic.parallelize`: from a model for one device to this rank's part of it."""

import os
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from xxhash import xxh3_64, xxh3_64_intdigest

from elastic.checkpoint.loading import fill_tensor
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.dtypes import as_bytes
from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat, arrays
from elastic.frameworks.torch.grad.data_parallel import broadcast_from_rank_0
from elastic.frameworks.torch.grad.sync import TorchGradSync
from elastic.frameworks.torch.parallel import parameters, plans, transformers4
from elastic.frameworks.torch.parallel.framework import TorchFramework
from elastic.frameworks.torch.parallel.init import SeededInit, TorchPretrainedWeights
from elastic.frameworks.torch.parallel.partitioner import ModelPartitioner, place_parameters
from elastic.frameworks.torch.parallel.plans import check_fit
from elastic.frameworks.torch.parallel.transformers4 import ExpertList
from elastic.frameworks.torch.state import modules, tensors
from elastic.frameworks.torch.training import seeds
from elastic.frameworks.torch.training.pretrained import pretrained_in
from elastic.runtime.export.shard_sizes import absent_weights
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel import stages, validate
from elastic.runtime.parallel.check.plan_check import PlanCheck
from elastic.runtime.parallel.check.sharded_model import ShardedModel
from elastic.runtime.parallel.gradient_hooks import HookRegistry
from elastic.runtime.parallel.placement import ParamPlacement
from elastic.runtime.parallel.plan import Plan, Roles

Model = TypeVar("Model", bound=nn.Module)


def parallelize(
    model: Model,
    mesh: JobMesh,
    *,
    plan: Plan | None = None,
    shard_parameters: bool = False,
    weights: str | os.PathLike[str] | None = None,
    expert_capacity: float | None = None,
    check_plan: bool = True,
) -> Model:
    """Changes the model in place, and returns it. Every rank calls it, with the same model."""
    if isinstance(model, nn.Module) and modules.wrapped(model) == _compat.COMPILED_MODULE:
        # torch.compile has seen nothing of it before its first call.
        options = {"shard_parameters": shard_parameters, "expert_capacity": expert_capacity}
        inner = model.get_submodule(_compat.COMPILED_MODULE)
        options["check_plan"] = check_plan
        parallelize(inner, mesh, plan=plan, weights=weights, **options)  # type: ignore[arg-type]
        return model
    if problem := _compat.problem("elastic.parallelize"):
        raise TrainingError(problem)
    if shard_parameters and (problem := _compat.problem("shard_parameters=")):
        raise TrainingError(problem)
    _check_arguments(model, mesh)
    transformers4.compute_meta_frequencies(model)
    if mesh.ep > 1 or shard_parameters or expert_capacity is not None:
        transformers4.make_experts_callable(model)
    known = plan if plan is not None else plans.known_plan(model)
    is_guessed = plan is None and mesh.pp == mesh.sp == 1
    guessed = plans.likely_layers(model) if is_guessed else {}
    followed = {**guessed, **(known or {})} if plan is None else plan
    roles = Roles(model, followed, plan is not None, extra="router")
    check_fit(model, roles, mesh.sizes, has_plan=known is not None)
    validate.check_capacity(expert_capacity, roles, mesh.sp)
    stage_of = stages.stages_of_modules(roles, mesh.pp) if mesh.pp > 1 else {}
    placements = place_parameters(model, roles, mesh.sizes, stage_of, shard_parameters)
    framework = TorchFramework(mesh.backend.device)
    absent = absent_weights(placements, mesh.coordinates, framework.requires_grad)
    is_built_in = plan is None and known is not None
    # With no layers in the plan, the check would hold the whole model at once.
    units = roles["layer"] or Roles(model, plans.likely_layers(model), False, "router")["layer"]
    record = ShardedModel(
        framework, model, mesh, roles=roles, layers=units, is_built_in=is_built_in
    )

    with ExitStack() as opened:
        stored = TorchPretrainedWeights(weights, model, opened) if weights else None
        first = _WeightInitializer(model, mesh, placements, stored)
        partitioner = ModelPartitioner(model, mesh, roles, placements, shard_parameters)
        partitioner.apply(stage_of, expert_capacity, record)
        first.fill(model)

    named = dict(modules.named_parameters(model))
    registry = HookRegistry(mesh, framework)
    specs = {}
    shardings = {}
    for placement in placements:
        if placement not in partitioner.specs:
            parameters.mark_as_absent(placement.original, placement.names[0])
            continue
        parameter = named[next(name for name in placement.names if name in named)]
        specs[parameter] = partitioner.specs[placement]
        shardings[parameter] = partitioner.sharding_of(placement)
        parameters.transfer(placement.original, parameter, shardings[parameter], registry)
    grad_sync = TorchGradSync(model, mesh, specs, len(placements), absent=absent)
    grad_sync.parallel_context = partitioner.context
    registry.report_to(grad_sync.review)
    if mesh.tp * mesh.sp * mesh.pp * mesh.ep > 1:
        listed = [module for module in model.modules() if isinstance(module, ExpertList)]
        framework.dtensor_makers = partitioner.dtensor_makers
        record.finish(partitioner.context, shardings, listed)
        PlanCheck(record, grad_sync, compares=check_plan)
    if mesh.ep > 1 or any(sharding.fsdp for sharding in shardings.values()):
        _generate_in_step(model)
    return model


def _generate_in_step(model: nn.Module) -> None:
    """A rank whose text has ended must go on running the model, since the others need it."""
    if (pretrained := pretrained_in(model)) and hasattr(pretrained, "generate"):
        pretrained.generate = partial(pretrained.generate, synced_gpus=True)


class _WeightInitializer:
    """Made while the model is whole, to fill it once it is sharded."""

    def __init__(
        self,
        model: nn.Module,
        mesh: JobMesh,
        placements: list[ParamPlacement],
        stored: TorchPretrainedWeights | None,
    ) -> None:
        self._mesh = mesh
        buffers: dict[Tensor, list[str]] = {}
        for name, buffer in model.named_buffers(remove_duplicate=False):
            buffers.setdefault(buffer, []).append(name)
        named = [(it.names, it.original) for it in placements] + [
            (n, b) for b, n in buffers.items()
        ]
        # Each has its names, its values so far, and what a file has for it.
        self._all = [
            (names, it.data, stored and stored.find(names, tuple(it.shape))) for names, it in named
        ]
        if stored:
            stored.check_absent([names[0] for names, _, found in self._all if not found], mesh.rank)
        seed, self._are_equal = self._agree()
        self._seeded = SeededInit(model, seed) if any(it.is_meta for _, it in named) else None

    def fill(self, model: nn.Module) -> None:
        mesh = self._mesh
        own = dict(modules.named_parameters(model)) | dict(
            model.named_buffers(remove_duplicate=False)
        )
        self._all.reverse()
        while self._all:
            names, values, found = self._all.pop()
            target = next((own[name] for name in names if name in own), None)
            if found is None and not values.is_meta and not self._are_equal:
                broadcast_from_rank_0(values := self._staged(values, target), mesh)
            if self._seeded and target is not None and found is None and values.is_meta:
                values = self._seeded.whole(names[0])
            if target is not None and (found or not _is_same_memory(values, target)):
                self._put(found or _in_memory(values), target)

    def _staged(self, values: Tensor, target: Tensor | None) -> Tensor:
        if target is not None and tensors.local_of(target) is target:
            return target.data if _is_same_memory(values, target) else target.data.copy_(values)
        return values.to(self._mesh.backend.device)

    def _put(self, source: LazyTensor, target: Tensor) -> None:
        fill_tensor(tensors.local_tensor(target, is_buffer=False), source, self._mesh.rank)

    def _agree(self) -> tuple[int, bool]:
        """On the model, on rank 0's seed, and on whether all have its values already."""
        mesh = self._mesh
        device = self._mesh.backend.device
        described = repr([(names, it.shape, it.dtype, it.is_meta) for names, it, _ in self._all])
        # Drawn on every mesh, so that what the script draws next does not depend on it.
        seed = int(torch.randint(2**62, (), device="cpu"))
        kind = xxh3_64_intdigest(described.encode()) >> 1
        own = torch.tensor([kind, seed, self._digest()], device=device)
        everyone = own.repeat(mesh.sizes.world_size, 1)
        if len(everyone) > 1:
            mesh.group().all_gather(everyone.unbind(), own)
        kinds, drawn, digests = everyone.t().tolist()
        validate.check_alike(kinds, "on the meta device or off it")
        if mesh.tp > 1:
            seeds.reseed(drawn[mesh.sizes.group("tp", mesh.rank)[0]], device)
        return int(drawn[0]), len(set(digests)) == 1

    def _digest(self) -> int:
        """Most scripts seed all ranks alike, and a hash costs far less than a broadcast."""
        built = [values for _, values, found in self._all if found is None and not values.is_meta]
        if self._mesh.sizes.world_size == 1 or not all(map(_is_plain_on_host, built)):
            return self._mesh.rank
        digest = xxh3_64()
        for values in built:
            digest.update(as_bytes(arrays.to_numpy(values, arrays.FROM_TORCH[values.dtype])))
        return digest.intdigest() >> 1


def _is_plain_on_host(values: Tensor) -> bool:
    is_dense = type(values) is Tensor and values.layout is torch.strided
    return is_dense and values.dtype in arrays.FROM_TORCH and arrays.is_packed_on_host(values)


def _in_memory(whole: Tensor) -> LazyTensor:
    return LazyTensor.of_array(tensors.local_tensor(whole, is_buffer=False).memory.read())


def _is_same_memory(one: Tensor, other: Tensor) -> bool:
    return tensors.identity_of(one) == tensors.identity_of(tensors.local_of(other))


def _check_arguments(model: object, mesh: object) -> None:
    if not (isinstance(model, nn.Module) and isinstance(mesh, JobMesh)):
        raise TrainingError("elastic.parallelize takes a torch.nn.Module, and then job.mesh.")
    for name, module in model.named_modules():
        if modules.wrapped(module):
            raise TrainingError(
                f"{name or 'the model'} is inside {type(module).__name__}. Give "
                "elastic.parallelize the plain model. It does DDP's and FSDP's work, and "
                "wrappers around its parts come after it."
            )
    if TorchGradSync.find(model):
        raise TrainingError(
            "the model is on the mesh already. Call elastic.parallelize first, and once."
        )
