"""`elastic.parallelize`: from a Paddle model for one device to this rank's part of it."""

import os
from contextlib import ExitStack
from typing import Any, TypeVar

import paddle
from paddle import nn

from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat
from elastic.frameworks.paddle.grad.sync import PaddleGradSync
from elastic.frameworks.paddle.parallel import experts, heads, hooks, loss, plans, sequence, tensor
from elastic.frameworks.paddle.parallel.comm import AxisComm, SequenceAxisComm
from elastic.frameworks.paddle.parallel.context import (
    ParallelContext,
    keep_marks_in_copies,
    layout_of,
)
from elastic.frameworks.paddle.parallel.framework import PaddleFramework
from elastic.frameworks.paddle.parallel.init import WeightInitializer
from elastic.frameworks.paddle.parallel.pipeline import PaddlePipeline, PaddleStage, RootForward
from elastic.frameworks.paddle.parallel.plans import check_fit
from elastic.runtime.export.shard_sizes import absent_weights
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel import stages, validate
from elastic.runtime.parallel.check.plan_check import PlanCheck
from elastic.runtime.parallel.check.sharded_model import ShardedModel
from elastic.runtime.parallel.gradient_hooks import HookRegistry
from elastic.runtime.parallel.param_sharding import ParamSharding
from elastic.runtime.parallel.placement import (
    ParamPlacement,
    check_share_no_memory,
    place_parameters,
)
from elastic.runtime.parallel.plan import Plan, Role, Roles
from elastic.runtime.parallel.pretrained import PretrainedWeights
from elastic.runtime.parallel.statistics import SharedStatistics

Model = TypeVar("Model", bound=nn.Layer)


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
    if problem := _compat.problem("elastic.parallelize"):
        raise TrainingError(problem)
    _check_arguments(model, mesh, shard_parameters)
    known = plan if plan is not None else plans.known_plan(model)
    roles = Roles(model, {} if known is None else known, plan is not None, extra="loss")
    check_fit(roles, mesh.sizes, has_plan=known is not None)
    validate.check_capacity(expert_capacity, roles, mesh.sp)
    stage_of = stages.stages_of_modules(roles, mesh.pp) if mesh.pp > 1 else {}
    placements = _placements(model, roles, mesh, stage_of)
    held = {it.original: it.spec(mesh.sizes) for it in placements if it.is_held(mesh.coordinates)}
    context = ParallelContext(
        AxisComm(mesh.group("tp")) if mesh.tp > 1 else None,
        SequenceAxisComm(mesh.group("sp")) if mesh.sp > 1 else None,
    )
    ep = AxisComm(mesh.group("ep")) if mesh.ep > 1 else None
    shardings = {
        placement.original: ParamSharding.of(placement, tp=context.tp, sp=context.sp, ep=ep)
        for placement in placements
        if placement.original in held
    }
    hooks.check_has_none_yet(placements, mesh.sp)
    framework = PaddleFramework(mesh.backend.device)
    absent = absent_weights(placements, mesh.coordinates, framework.requires_grad)
    is_built_in = plan is None and known is not None
    # With no layers in the plan, the check would hold the whole model at once.
    units = roles["layer"] or _listed_layers(model)
    record = ShardedModel(
        framework, model, mesh, roles=roles, layers=units, is_built_in=is_built_in
    )

    with ExitStack() as opened:
        first = WeightInitializer(
            model, mesh, placements, PretrainedWeights(weights, opened) if weights else None
        )
        with record.changes.recording(model):
            for role in roles.distinct("experts") if ep or expert_capacity else ():
                experts.apply(role, ep, expert_capacity)
                record.routed.append(role.module.forward)
            _shard_layers(model, roles, mesh, context)
        if mesh.pp > 1:
            stage = PaddleStage(model, roles, stage_of, mesh.coordinates["pp"], set(held))
            stage.watch_last_layer()
            context.pipeline = PaddlePipeline(stage, mesh)
            context.pipeline.after_run.append(
                SharedStatistics(framework, model, mesh, stage_of).share
            )
            vars(model)["forward"] = RootForward(model.forward, context.pipeline)
        first.fill()

    keep_marks_in_copies(model)
    if mesh.pp * mesh.sp > 1:
        model.register_forward_pre_hook(_without_cache, with_kwargs=True)
    grad_sync = PaddleGradSync(model, mesh, held, len(placements), absent=absent)
    grad_sync.parallel_context = context
    registry = HookRegistry(mesh, framework)
    registry.report_to(grad_sync.review)
    hooks.show_whole_gradients(shardings, registry)
    if mesh.tp * mesh.sp * mesh.pp * mesh.ep > 1:
        listed = [role.module for role in roles["experts"] if experts.is_listed(role)]
        record.finish(context, shardings, listed)
        PlanCheck(record, grad_sync, compares=check_plan)
    return model


def _placements(
    model: nn.Layer, roles: Roles, mesh: JobMesh, stage_of: dict[str, int]
) -> list[ParamPlacement]:
    dimensions = tensor.dimensions(roles) if mesh.tp > 1 else {}
    placements = place_parameters(model, roles, mesh.sizes, stage_of, dimensions)
    owners = experts.owners(roles, mesh.ep) if mesh.ep > 1 else {}
    for placement in placements:
        placement.owner = owners.get(placement.original)
    in_memory = [placement for placement in placements if _compat.has_memory(placement.original)]
    addresses = {placement: placement.original.data_ptr() for placement in in_memory}
    check_share_no_memory(addresses, use_fsdp=False)
    return placements


def _listed_layers(model: nn.Layer) -> list[Role]:
    return [
        Role(f"{name}.{key}".lstrip("."), child)
        for name, layer in model.named_sublayers(include_self=True)
        if isinstance(layer, nn.LayerList | nn.Sequential)
        for key, child in layer.named_children()
    ]


def _shard_layers(model: nn.Layer, roles: Roles, mesh: JobMesh, context: ParallelContext) -> None:
    """Gives them the form that they have on this rank. The values come afterwards."""
    if context.tp:
        tensor.apply(roles, context, mesh.backend.device)
    if context.sp:
        sequence.apply(model, roles, context)
    if context.tp or context.sp:
        heads.set_local_counts(roles, mesh.tp, mesh.sp)
        loss.apply(roles, context)


def _without_cache(_: nn.Layer, arguments: Any, keywords: dict[str, Any]) -> Any:
    """PaddleNLP's `generate` asks for one whatever it is told, and goes on if it gets none."""
    validate.check_has_no_cache(keywords)
    return arguments, (keywords | {"use_cache": False} if "use_cache" in keywords else keywords)


def _check_arguments(model: object, mesh: object, shard_parameters: bool) -> None:
    if not (isinstance(model, nn.Layer) and isinstance(mesh, JobMesh)):
        raise TrainingError("elastic.parallelize takes a paddle.nn.Layer, and then job.mesh.")
    if shard_parameters:
        raise TrainingError(
            "shard_parameters is for PyTorch only. Leave it out: ShardedOptimizer shards the "
            "gradients and the optimizer's state, and tp and pp shard the parameters."
        )
    for name, layer in model.named_sublayers(include_self=True):
        if isinstance(layer, paddle.DataParallel):
            raise TrainingError(
                f"{name or 'the model'} is inside DataParallel. Give elastic.parallelize the "
                "plain model. It does DataParallel's work."
            )
        if PaddleGradSync.find(layer) or any(
            map(layout_of, layer.parameters(include_sublayers=False))
        ):
            raise TrainingError(
                "the model is on the mesh already. Call elastic.parallelize first, and once."
            )
    for name, parameter in model.named_parameters():
        if parameter.is_dist() or getattr(parameter, "is_distributed", False):
            raise TrainingError(
                f"{name} is distributed already. elastic.parallelize takes a model for one "
                "device: build it with plain layers, or with tensor_parallel_degree=1."
            )
