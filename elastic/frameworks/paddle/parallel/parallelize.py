"""`elastic.parallelize` for Paddle: turns a model for one device into this rank's shard of it."""

import logging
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
    keep_layouts_in_copies,
    layout_of,
)
from elastic.frameworks.paddle.parallel.framework import PaddleFramework
from elastic.frameworks.paddle.parallel.init import WeightInitializer
from elastic.frameworks.paddle.parallel.pipeline import PaddlePipeline, PaddleStage, RootForward
from elastic.frameworks.paddle.parallel.validate import check_fit
from elastic.runtime.export.shard_sizes import absent_weights
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel import stages, validate
from elastic.runtime.parallel.check.checked_model import CheckedModel
from elastic.runtime.parallel.check.plan_check import PlanCheck
from elastic.runtime.parallel.gradient_hooks import HookRegistry
from elastic.runtime.parallel.param_sharding import ParamSharding
from elastic.runtime.parallel.placement import (
    ParamPlacement,
    check_share_no_memory,
    place_parameters,
)
from elastic.runtime.parallel.plan import Plan, Role, Roles
from elastic.runtime.parallel.positions import guard_positions
from elastic.runtime.parallel.pretrained import PretrainedWeights
from elastic.runtime.parallel.statistics import SharedStatistics

log = logging.getLogger(__name__)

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
    """Shards the model in place, and returns it. Every rank calls it, with the same model."""
    if problem := _compat.problem("elastic.parallelize"):
        raise TrainingError(problem)
    _check_arguments(model, mesh, shard_parameters)

    # Decide what goes where.
    built_in = plans.built_in_plan(model) if plan is None else None
    followed = plan if plan is not None else built_in or {}
    roles = Roles(model, followed, is_user_plan=plan is not None, extra_role="loss")
    check_fit(roles, mesh.sizes, has_plan=plan is not None or built_in is not None)
    validate.check_capacity(expert_capacity, roles, mesh.sp)
    stage_of = stages.assign_stages(roles, mesh.pp)
    log.debug("parallelizing on %s: built-in plan %s, stages %s", mesh, bool(built_in), stage_of)
    placements = _placements(model, roles, mesh, stages=stage_of)
    held = [placement for placement in placements if placement.is_held(mesh.coordinates)]
    specs = {placement.original: placement.spec(mesh.sizes) for placement in held}
    context = ParallelContext(
        tp=AxisComm(mesh.group("tp")) if mesh.tp > 1 else None,
        sp=SequenceAxisComm(mesh.group("sp"), mesh.host_group("sp")) if mesh.sp > 1 else None,
    )
    ep = AxisComm(mesh.group("ep")) if mesh.ep > 1 else None
    shardings = {
        placement.original: ParamSharding.of(placement, tp=context.tp, sp=context.sp, ep=ep)
        for placement in held
    }
    hooks.check_has_none_yet(placements, mesh.sp)
    framework = PaddleFramework(mesh.backend.device)
    absent = absent_weights(placements, mesh.coordinates, framework.requires_grad)
    # With no layers in the plan, the check would hold the whole model at once.
    layers = roles["layer"] or _listed_layers(model)
    sharded = CheckedModel(
        framework, model, mesh, roles=roles, layers=layers, is_built_in=built_in is not None
    )

    # Shard the layers, and fill in their weights.
    with ExitStack() as opened:
        pretrained = PretrainedWeights(weights, opened) if weights else None
        initializer = WeightInitializer(
            model, mesh, placements, pretrained=pretrained, opened=opened
        )
        with sharded.changes.recording(model):
            if ep or expert_capacity:
                for role in roles.distinct("experts"):
                    experts.apply(role, ep, expert_capacity)
                    sharded.dispatchers.append(role.module.forward)
            _shard_layers(model, roles, mesh, context=context)
        if mesh.pp > 1:
            index = mesh.coordinates["pp"]
            stage = PaddleStage(model, roles, stage_of, index=index, held=set(specs))
            stage.watch_last_layer()
            pipeline = PaddlePipeline(stage, mesh)
            context.pipeline = pipeline
            statistics = SharedStatistics(framework, model, mesh, stages=stage_of)
            pipeline.after_run.append(statistics.share)
            vars(model)["forward"] = RootForward(model.forward, pipeline)
        initializer.fill()
    keep_layouts_in_copies(model)
    if mesh.pp * mesh.sp > 1:
        model.register_forward_pre_hook(_without_cache, with_kwargs=True)

    # Set up the reduction of gradients, and the script's hooks on them.
    grad_sync = PaddleGradSync(model, mesh, specs, len(placements), absent=absent)
    grad_sync.parallel_context = context
    registry = HookRegistry(mesh, framework)
    registry.report_to(grad_sync.review)
    hooks.show_whole_gradients(shardings, registry)

    if mesh.tp * mesh.sp * mesh.pp * mesh.ep > 1:
        expert_lists = [role.module for role in roles["experts"] if experts.is_listed(role)]
        sharded.finish(context, shardings, expert_lists)
        PlanCheck(sharded, grad_sync, compares=check_plan)
        guard_positions(model, placements, "named_sublayers")
    return model


def _placements(
    model: nn.Layer, roles: Roles, mesh: JobMesh, *, stages: dict[str, int]
) -> list[ParamPlacement]:
    placements = place_parameters(
        model,
        roles,
        mesh.sizes,
        stages=stages,
        tp_splits=tensor.tp_splits(roles) if mesh.tp > 1 else {},
        owners=experts.owners(roles, mesh.ep) if mesh.ep > 1 else {},
    )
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


def _shard_layers(
    model: nn.Layer, roles: Roles, mesh: JobMesh, *, context: ParallelContext
) -> None:
    """Applies tp and sp to the layers. Their weights are filled in afterwards."""
    if context.tp:
        tensor.apply(roles, context, mesh.backend.device)
    if context.sp:
        sequence.apply(model, roles, context)
    if context.tp or context.sp:
        heads.set_local_counts(roles, mesh.tp, mesh.sp)
        loss.apply(roles, context)


def _without_cache(_: nn.Layer, arguments: Any, keywords: dict[str, Any]) -> Any:
    """Turns the cache off. PaddleNLP's `generate` always asks for one, and can do without."""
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
