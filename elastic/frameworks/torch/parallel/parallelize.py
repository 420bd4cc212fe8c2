"""`elastic.parallelize` for torch: turns a model for one device into this rank's shard of it."""

import logging
import os
from contextlib import ExitStack
from functools import partial
from typing import TypeVar

from torch import compiler, nn

from elastic.errors import TrainingError
from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.grad.sync import TorchGradSync
from elastic.frameworks.torch.optim import foreach
from elastic.frameworks.torch.parallel import parameters, plans, regions, transformers4
from elastic.frameworks.torch.parallel.framework import TorchFramework
from elastic.frameworks.torch.parallel.init import WeightInitializer
from elastic.frameworks.torch.parallel.partitioner import ModelPartitioner, placements_of
from elastic.frameworks.torch.parallel.pretrained import TorchPretrainedWeights
from elastic.frameworks.torch.parallel.transformers4 import ExpertList
from elastic.frameworks.torch.parallel.validate import check_fit
from elastic.frameworks.torch.state import modules
from elastic.frameworks.torch.training.pretrained import pretrained_in
from elastic.runtime.export.shard_sizes import absent_weights
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel import stages, validate
from elastic.runtime.parallel.check.checked_model import CheckedModel
from elastic.runtime.parallel.check.plan_check import CheckedForward, PlanCheck
from elastic.runtime.parallel.gradient_hooks import HookRegistry
from elastic.runtime.parallel.plan import Plan, Roles
from elastic.runtime.parallel.positions import guard_positions

log = logging.getLogger(__name__)

Model = TypeVar("Model", bound=nn.Module)

# So the plan check runs ahead of a compiled model's graph, and not in a break of it.
_compat.starts_no_graph(CheckedForward.__call__)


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
    if isinstance(model, nn.Module) and modules.wrapped(model) == _compat.COMPILED_MODULE:
        # torch.compile has seen nothing of it before its first call.
        parallelize(
            model.get_submodule(_compat.COMPILED_MODULE),
            mesh,
            plan=plan,
            shard_parameters=shard_parameters,
            weights=weights,
            expert_capacity=expert_capacity,
            check_plan=check_plan,
        )
        return model
    _check_arguments(model, mesh, shard_parameters)
    transformers4.compute_meta_frequencies(model)
    if mesh.ep > 1 or shard_parameters or expert_capacity is not None:
        transformers4.make_experts_callable(model)

    # Decide what goes where.
    built_in = plans.built_in_plan(model) if plan is None else None
    roles = _find_roles(model, mesh, plan=plan, built_in=built_in)
    check_fit(model, roles, mesh.sizes, has_plan=plan is not None or built_in is not None)
    validate.check_capacity(expert_capacity, roles, mesh.sp)
    stage_of = stages.assign_stages(roles, mesh.pp)
    log.debug("parallelizing on %s: built-in plan %s, stages %s", mesh, bool(built_in), stage_of)
    placements = placements_of(model, roles, mesh.sizes, stages=stage_of, use_fsdp=shard_parameters)
    framework = TorchFramework(mesh.backend.device)
    absent = absent_weights(placements, mesh.coordinates, framework.requires_grad)
    # With no layers in the plan, the check would hold the whole model at once.
    layers = roles["layer"] or _roles(model, plans.guess_layers(model))["layer"]
    sharded = CheckedModel(
        framework, model, mesh, roles=roles, layers=layers, is_built_in=built_in is not None
    )

    # Shard the modules, and fill in their weights.
    with ExitStack() as opened:
        pretrained = TorchPretrainedWeights(weights, model, opened) if weights else None
        initializer = WeightInitializer(
            model, mesh, placements, pretrained=pretrained, opened=opened
        )
        partitioner = ModelPartitioner(
            model, mesh, roles, placements=placements, use_fsdp=shard_parameters
        )
        partitioner.apply(stage_of, expert_capacity, sharded)
        initializer.fill(model)

    # Move the script's hooks to the new parameters, and set up the reduction of their gradients.
    named = dict(modules.named_parameters(model))
    registry = HookRegistry(mesh, framework)
    specs = {}
    shardings = {}
    for placement in placements:
        if placement not in partitioner.specs:
            parameters.mark_as_absent(placement.original, placement.names[0])
            continue
        parameter = next(named[name] for name in placement.names if name in named)
        specs[parameter] = partitioner.specs[placement]
        shardings[parameter] = partitioner.sharding_of(placement)
        parameters.transfer(placement.original, parameter, shardings[parameter], registry=registry)
    in_lockstep = [role.module for role in roles["experts" if mesh.ep > 1 else "layer"]]
    grad_sync = TorchGradSync(
        model, mesh, specs, len(placements), absent=absent, in_lockstep=in_lockstep
    )
    grad_sync.parallel_context = partitioner.context
    registry.report_to(grad_sync.review)
    foreach.run_on_local_shards()

    if mesh.tp * mesh.sp * mesh.pp * mesh.ep > 1:
        expert_lists = [module for module in model.modules() if isinstance(module, ExpertList)]
        framework.dtensor_makers = partitioner.dtensor_makers
        sharded.finish(partitioner.context, shardings, expert_lists)
        # If the script changes a built-in model, the check sees that ahead of the graph.
        partitioner.context.are_regions_known = check_plan and sharded.is_tested({})
        after_trials = partial(regions.note_check, partitioner.context)
        PlanCheck(sharded, grad_sync, compares=check_plan, after_trials=after_trials)
        guard_positions(model, placements, "named_modules", is_compiling=compiler.is_compiling)
    if mesh.ep > 1 or any(sharding.fsdp for sharding in shardings.values()):
        _synchronize_generate(model)
    return model


def _find_roles(
    model: nn.Module, mesh: JobMesh, *, plan: Plan | None, built_in: Plan | None
) -> Roles:
    """Applies the user's plan, or else the built-in one."""
    if plan is not None:
        return _roles(model, plan, is_user_plan=True)
    # FSDP2 can do with guessed layers, but pp and sp cannot.
    guessed = plans.guess_layers(model) if mesh.pp == mesh.sp == 1 else {}
    return _roles(model, {**guessed, **(built_in or {})})


def _roles(model: nn.Module, plan: Plan, *, is_user_plan: bool = False) -> Roles:
    return Roles(model, plan, is_user_plan=is_user_plan, extra_role="router")


def _synchronize_generate(model: nn.Module) -> None:
    """Keeps a rank whose text has ended running the model, since the others need its weights."""
    pretrained = pretrained_in(model)
    if pretrained and hasattr(pretrained, "generate"):
        pretrained.generate = partial(pretrained.generate, synced_gpus=True)


def _check_arguments(model: object, mesh: object, shard_parameters: bool) -> None:
    problem = _compat.problem("elastic.parallelize")
    if shard_parameters and not problem:
        problem = _compat.problem("shard_parameters=")
    if problem:
        raise TrainingError(problem)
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
