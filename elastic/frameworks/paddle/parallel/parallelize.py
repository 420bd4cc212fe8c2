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
from elastic.frameworks.paddle.parallel.check import PaddleFramework
from elastic.frameworks.paddle.parallel.comm import AxisComm, SequenceAxisComm
from elastic.frameworks.paddle.parallel.context import (
    ParallelContext,
    keep_marks_in_copies,
    layout_of,
)
from elastic.frameworks.paddle.parallel.init import WeightInitializer
from elastic.frameworks.paddle.parallel.pipeline import PaddlePipeline, PaddleStage, RootForward
from elastic.frameworks.paddle.parallel.plans import check_fit
from elastic.runtime.export.shard_sizes import absent_weights
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel import stages, validate
from elastic.runtime.parallel.check.cut_model import CutModel
from elastic.runtime.parallel.check.plan_check import PlanCheck
from elastic.runtime.parallel.gradient_hooks import HookRegistry
from elastic.runtime.parallel.parts import Part
from elastic.runtime.parallel.placement import ParamPlacement, check_share_no_memory, placings_of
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
    placings = _placings(model, roles, mesh, stage_of)
    held = {it.original: it.spread(mesh.sizes) for it in placings if it.is_held(mesh.coordinates)}
    cuts = ParallelContext(
        AxisComm(mesh.group("tp")) if mesh.tp > 1 else None,
        SequenceAxisComm(mesh.group("sp")) if mesh.sp > 1 else None,
    )
    ep = AxisComm(mesh.group("ep")) if mesh.ep > 1 else None
    parts = {
        placing.original: Part.of(placing, tp=cuts.tp, sp=cuts.sp, ep=ep)
        for placing in placings
        if placing.original in held
    }
    hooks.check_has_none_yet(placings, mesh.sp)
    framework = PaddleFramework(mesh.backend.device)
    absent = absent_weights(placings, mesh.coordinates, framework.requires_grad)
    is_built_in = plan is None and known is not None
    # With no layers in the plan, the check would hold the whole model at once.
    units = roles["layer"] or _listed_layers(model)
    record = CutModel(framework, model, mesh, roles=roles, layers=units, is_built_in=is_built_in)

    with ExitStack() as opened:
        first = WeightInitializer(
            model, mesh, placings, PretrainedWeights(weights, opened) if weights else None
        )
        with record.changes.recording(model):
            for role in roles.distinct("experts") if ep or expert_capacity else ():
                experts.apply(role, ep, expert_capacity)
                record.routed.append(role.module.forward)
            _cut_layers(model, roles, mesh, cuts)
        if mesh.pp > 1:
            stage = PaddleStage(model, roles, stage_of, mesh.coordinates["pp"], set(held))
            stage.watch_last_layer()
            cuts.pipeline = PaddlePipeline(stage, mesh)
            cuts.pipeline.after_run.append(SharedStatistics(framework, model, mesh, stage_of).share)
            vars(model)["forward"] = RootForward(model.forward, cuts.pipeline)
        first.fill()

    keep_marks_in_copies(model)
    if mesh.pp * mesh.sp > 1:
        model.register_forward_pre_hook(_without_cache, with_kwargs=True)
    on_mesh = PaddleGradSync(model, mesh, held, len(placings), absent=absent)
    on_mesh.parallel_context = cuts
    registry = HookRegistry(mesh, framework)
    registry.report_to(on_mesh.review)
    hooks.show_whole_gradients(parts, registry)
    if mesh.tp * mesh.sp * mesh.pp * mesh.ep > 1:
        listed = [role.module for role in roles["experts"] if experts.is_listed(role)]
        record.finish(cuts, parts, listed)
        PlanCheck(record, on_mesh, compares=check_plan)
    return model


def _placings(
    model: nn.Layer, roles: Roles, mesh: JobMesh, stage_of: dict[str, int]
) -> list[ParamPlacement]:
    dimensions = tensor.dimensions(roles) if mesh.tp > 1 else {}
    placings = placings_of(model, roles, mesh.sizes, stage_of, dimensions)
    owners = experts.owners(roles, mesh.ep) if mesh.ep > 1 else {}
    for placing in placings:
        placing.owner = owners.get(placing.original)
    in_memory = [placing for placing in placings if _compat.has_memory(placing.original)]
    addresses = {placing: placing.original.data_ptr() for placing in in_memory}
    check_share_no_memory(addresses, fully_shards=False)
    return placings


def _listed_layers(model: nn.Layer) -> list[Role]:
    return [
        Role(f"{name}.{key}".lstrip("."), child)
        for name, layer in model.named_sublayers(include_self=True)
        if isinstance(layer, nn.LayerList | nn.Sequential)
        for key, child in layer.named_children()
    ]


def _cut_layers(model: nn.Layer, roles: Roles, mesh: JobMesh, cuts: ParallelContext) -> None:
    """Gives them the form that they have on this rank. The values come afterwards."""
    if cuts.tp:
        tensor.apply(roles, cuts, mesh.backend.device)
    if cuts.sp:
        sequence.apply(model, roles, cuts)
    if cuts.tp or cuts.sp:
        heads.share_out(roles, mesh.tp, mesh.sp)
        loss.apply(roles, cuts)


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
            "gradients and the optimizer's state, and tp and pp cut the parameters."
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
