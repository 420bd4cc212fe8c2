"""Every private or undocumented name of torch's that we use, and a probe for each.

Each section begins with a table of probes, and then wraps those names in plain functions:

- tensors and autograd
- modules
- hooks and FSDP2, for `parallelize`
- optimizers and the gradient scaler
- process groups
- the flight recorder and the compiler, which we can do without

The last section, `FEATURES`, says which tables each feature needs. To use another private name, add
a function and a probe to its section: `test_private_names.py` fails for a name that is used
elsewhere or has no probe. Nothing here reaches for one at import, so that any torch gets as far as
`problem`.
"""

# torch's type stubs have few of these names, so the types here are our own claim.
# mypy: no-warn-return-any

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Collection
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from elastic import versions
from elastic.frameworks.probes import attributes, find_mention, mentions
from elastic.versions import Probes

_torch: Any = torch
Function = TypeVar("Function", bound=Callable[..., Any])


def is_at_least(release: str) -> bool:
    """Returns whether torch is of that release, or a later one."""
    return versions.is_at_least(torch.__version__, release)


# Tensors and autograd

TENSORS = {
    **attributes("torch:Tensor", "_version", "_base", "_is_view"),
    **attributes("torch.autograd:Variable", "_execution_engine.queue_callback"),
    **attributes("torch._C", "_current_autograd_node"),
    **attributes("torch.utils._pytree", "tree_map"),
    **attributes("torch._compile", "_disable_dynamo"),
    **attributes("torch._C._dynamo.eval_frame", "set_code_exec_strategy", "_FrameExecStrategy"),
    **attributes("torch._C._dynamo.eval_frame", "_FrameAction"),
    **attributes("torch:Tensor", "_make_wrapper_subclass"),
    **attributes("torch._C", "DisableTorchFunctionSubclass"),
    **attributes("torch", "_has_compatible_shallow_copy_type"),
    "torch._foreach_, as in _foreach_norm": lambda: getattr(torch, f"{FOREACH_PREFIX}norm"),
}
DTENSORS = {
    **attributes("torch.distributed.tensor:DTensor", "_local_tensor", "_spec"),
    **attributes("torch.distributed.tensor:DTensor", "_op_dispatcher._custom_op_handlers"),
    **attributes("torch.distributed.tensor.placement_types", "_StridedShard"),
    **attributes("torch.distributed._functional_collectives:AsyncCollectiveTensor", "trigger_wait"),
    **attributes("torch:ops._c10d_functional", "all_reduce", "all_gather_into_tensor"),
    **attributes("torch:ops._c10d_functional", "all_to_all_single", "wait_tensor"),
    **attributes("torch._C._distributed_c10d", "_register_process_group"),
    **attributes("torch._C._distributed_c10d", "_unregister_process_group"),
    "torch._fused_, as in _fused_adamw_": lambda: torch.ops.aten._fused_adamw_,
}


# As `__torch_function__` sees them: how the name of an operation on a list of tensors begins, and
# what `Module.to` and dynamo ask about each gradient.
FOREACH_PREFIX = "_foreach_"
SHALLOW_COPY_CHECK = "_has_compatible_shallow_copy_type"
PRIVATE_METADATA = (SHALLOW_COPY_CHECK, "_is_view", "_base", "_version")
# What we ask of a parameter, or set on it, without using its values.
PRIVATE_METADATA_OF_WEIGHTS = ("_version", "_backward_hooks", "_post_accumulate_grad_hooks")


def new_without_storage(kind: type, size: Any, dtype: torch.dtype, device: torch.device) -> Any:
    """Makes a tensor with no elements, of a subclass that has `__torch_dispatch__`."""
    strides = [0] * len(size)
    return _torch.Tensor._make_wrapper_subclass(kind, size, strides, dtype=dtype, device=device)


def without_subclass_functions() -> contextlib.AbstractContextManager[object]:
    """Returns a context in which no tensor subclass's `__torch_function__` is called."""
    return _torch._C.DisableTorchFunctionSubclass()


def version_of(tensor: Tensor) -> int:
    """Returns a count that grows with each change in place."""
    return tensor._version


def norms(tensors: list[Tensor], order: float, dtype: torch.dtype) -> list[Tensor]:
    """Returns each tensor's norm, summed in that dtype. A device does many in one kernel."""
    return list(_torch._foreach_norm(tensors, order, dtype=dtype))


def free_cached_pinned_memory() -> None:
    """Gives back the pinned blocks that CUDA's allocator keeps for reuse."""
    if hasattr(_torch._C, "_host_emptyCache"):
        _torch._C._host_emptyCache()


def base_of(tensor: Tensor) -> Tensor | None:
    """Returns the tensor that this one is a view of, or None."""
    return tensor._base


def is_view(tensor: Tensor) -> bool:
    """Returns whether it is a view of another tensor."""
    return tensor._is_view()


def after_backward(callback: Callable[[], None]) -> None:
    """Queues a call for the end of the backward pass that is under way."""
    _torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_node() -> Any:
    """Returns the node of a backward pass that this thread is in the middle of, or None."""
    return _torch._C._current_autograd_node()


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    """Maps over every container that torch knows, such as a `transformers` output."""
    return _torch.utils._pytree.tree_map(function, tree)


def never_compiled(function: Function) -> Function:
    """Does as `torch.compiler.disable`, which would spend a second on importing dynamo."""
    disable = getattr(torch, "_disable_dynamo", None)
    return disable(function) if disable else function


def starts_no_graph(function: Function) -> Function:
    """Keeps torch.compile from beginning a graph at this function, but not at those that it calls.

    It can then call what is `never_compiled` with no graph break. A graph that has begun further
    out still takes it in.
    """
    frames = getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None)
    if frames and hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def name_group(group: Any, name: str) -> None:
    """Gives a process group one more name for `traceable_collective`, and takes it from others."""
    _torch._C._distributed_c10d._unregister_process_group(name)
    _torch._C._distributed_c10d._register_process_group(name, group)


def traceable_collective(name: str, *arguments: Any) -> Tensor:
    """Runs a collective that torch.compile can put in a graph, and whose order it keeps."""
    operators = torch.ops._c10d_functional
    return operators.wait_tensor(getattr(operators, name)(*arguments))


def awaited(tensor: Any) -> Tensor:
    """Waits for a functional collective's result. Returns any other tensor as it is."""
    return tensor.wait() if hasattr(tensor, "trigger_wait") else tensor


def local_tensor(tensor: Tensor) -> Tensor:
    """Returns a DTensor's shard, and any other tensor as it is.

    `to_local` goes through autograd, which costs more than a small save.
    """
    return awaited(getattr(tensor, "_local_tensor", tensor))


def spec_of(dtensor: Any) -> Any:
    """Returns a DTensor's `mesh` and `placements`, in one value that is quick to compare."""
    return dtensor._spec


def dtensor_handlers() -> dict[Any, Callable[..., Any]]:
    """Returns the table, by operator, of functions that run in place of DTensor's own dispatch.

    Each takes the operator, its arguments and its keywords.
    """
    return _torch.distributed.tensor.DTensor._op_dispatcher._custom_op_handlers


def dtensor_like(dtensor: Any, shard: Tensor) -> Tensor:
    """Returns a DTensor around `shard`, which has the shape and dtype of the other's own shard."""
    return type(dtensor)(shard, dtensor._spec, requires_grad=False)


def list_operators(foreach: Collection[str], fused: Collection[str]) -> list[Any]:
    """Returns every form of those foreach operations and fused optimizers that this torch has."""
    stems = [FOREACH_PREFIX + name for name in foreach] + [f"_fused_{name}" for name in fused]
    names = [stem + ending for stem in stems for ending in ("", "_")]
    packets = filter(None, (getattr(torch.ops.aten, name, None) for name in names))
    return [getattr(packet, form) for packet in packets for form in packet.overloads()]


def strided_shard(dim: int, parts: int) -> Any:
    """Returns the placement that shards each of several weights which are fused along `dim`."""
    module = importlib.import_module("torch.distributed.tensor.placement_types")
    return module._StridedShard(dim, split_factor=parts)


# Modules

COMPILED_MODULE = "_orig_mod"
# By the name of a wrapper's class, to spare the imports: the attribute that holds the module.
WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "OptimizedModule": COMPILED_MODULE,
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
# A class that has its own of one of these may list other state than its tables hold.
LISTING_METHODS = (
    *("state_dict", "_save_to_state_dict", "get_extra_state"),
    *("named_parameters", "named_modules", "named_children", "_named_members", "_get_fsdp_state"),
)
MODULES = {
    **mentions("torch.nn:Module", "_parameters", "_buffers", "_modules", "_forward_hooks"),
    **mentions("torch.nn:Module", "_non_persistent_buffers_set", "_forward_pre_hooks"),
    **mentions("torch.nn:Module", "_state_dict_hooks", "_state_dict_pre_hooks", "_metadata"),
    **mentions("torch.nn:Module", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
    **attributes("torch.nn:Module", "_save_to_state_dict", "_load_from_state_dict"),
    **attributes("torch.nn:Module", "_named_members"),
}
_CHECKPOINT_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
# We only look for these on what a script gives us.
WRAPPED_MODULES = {
    **mentions("torch._dynamo:OptimizedModule", COMPILED_MODULE),
    **mentions(f"{_CHECKPOINT_WRAPPER}:ActivationWrapper", "_checkpoint_wrapped_module"),
    **mentions("torch.distributed.fsdp:FullyShardedDataParallel", "_fsdp_wrapped_module"),
    **attributes("torch.distributed.fsdp:FSDPModule", "_get_fsdp_state"),
    **attributes("torch.nn:MultiheadAttention", "_reset_parameters"),
}


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """Returns the module's own table of parameters.

    Changing it runs no hook, and a tied parameter has all its names.
    """
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """Returns the module's own table of buffers."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """Returns the module's own table of submodules."""
    return module._modules


def non_persistent_buffers(module: nn.Module) -> Collection[str]:
    """Returns the names of the buffers that `state_dict` leaves out."""
    return module._non_persistent_buffers_set


def shallow_copy(module: nn.Module) -> nn.Module:
    """Copies a module's tables, which then hold the same parameters, buffers and children."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module))
    for table in ("_parameters", "_buffers", "_modules"):
        vars(copy)[table] = dict(vars(module)[table])
    return copy


def insert_second_pre_hook(module: Any, hook: Callable[..., Any]) -> None:
    """Registers a forward pre-hook that runs right after the module's first one."""
    later = list(module._forward_pre_hooks)[1:]
    module.register_forward_pre_hook(hook)
    for key in later:
        module._forward_pre_hooks.move_to_end(key)


def has_state_dict_hooks(module: nn.Module) -> bool:
    """Returns whether any hook runs before or after the module's `state_dict`."""
    return bool(module._state_dict_hooks or module._state_dict_pre_hooks)


def state_dict_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the hooks that run before or after the module's `state_dict`."""
    return [*module._state_dict_pre_hooks.values(), *module._state_dict_hooks.values()]


def metadata_of(state_dict: object) -> dict[str, Any]:
    """Returns what `load_state_dict` tells each module about its entries: their version."""
    return getattr(state_dict, "_metadata", {})


def set_metadata(state_dict: Any, metadata: dict[str, Any]) -> None:
    """Sets what `metadata_of` returns."""
    state_dict._metadata = metadata


def state_loaders(module: nn.Module) -> list[Callable[..., Any]]:
    """Returns the hooks and methods that `load_state_dict` runs for this module."""
    before = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    methods: list[Any] = [type(module)._load_from_state_dict, type(module).load_state_dict]
    return [*before, *methods, *module._load_state_dict_post_hooks.values()]


def parameter_resetter(module: nn.Module) -> Callable[[], object] | None:
    """Returns the module's `reset_parameters`, which torch's own attention keeps private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def is_fully_sharded(module: nn.Module) -> bool:
    """Returns whether it is an `FSDPModule`, without the import."""
    return hasattr(type(module), "_get_fsdp_state")


# Hooks and FSDP2, which `parallelize` must keep working

_HOOK_TABLES = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_FSDP = "torch.distributed.fsdp._fully_shard"
_FSDP_PHASES = ("pre_forward", "pre_backward", "post_backward")
HOOKS = {
    **attributes("torch:Tensor", "_backward_hooks", "_post_accumulate_grad_hooks"),
    **attributes("torch.utils._python_dispatch", "TorchDispatchMode"),
    **attributes("torch:ops.aten.dropout.default", "_schema.arguments"),
    **mentions("torch.nn:Module", *_HOOK_TABLES),
}


def _probe_fsdp_groups() -> None:
    """Looks for FSDP2's parameter group, of which later releases have a list."""
    state = f"{_FSDP}._fsdp_state:FSDPState"
    try:
        find_mention(state, "_fsdp_param_groups")
    except AttributeError:
        find_mention(state, "_fsdp_param_group")


FSDP_GROUPS = {
    f"{_FSDP}'s _fsdp_param_groups or _fsdp_param_group": _probe_fsdp_groups,
    **attributes("torch.distributed.fsdp:FSDPModule", "_get_fsdp_state"),
    **attributes(f"{_FSDP}._fsdp_param_group:FSDPParamGroup", *_FSDP_PHASES),
    **mentions(f"{_FSDP}._fsdp_param_group:FSDPParamGroup", "fsdp_params"),
    **mentions(f"{_FSDP}._fsdp_param:FSDPParam", "_unsharded_param"),
    **mentions(f"{_FSDP}._fsdp_param:FSDPParam", "unsharded_accumulated_grad"),
}


def around_operators(run: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which `run(operator, arguments, keywords)` stands in for each.

    That includes the operators of backward.
    """
    base: Any = importlib.import_module("torch.utils._python_dispatch").TorchDispatchMode

    class Mode(base):  # type: ignore[misc]
        def __torch_dispatch__(
            self, operator: Any, _: Any, arguments: Any = (), keywords: Any = None
        ) -> Any:
            return run(operator, arguments, keywords or {})

    return Mode()


def argument_names(operator: Any) -> list[str]:
    """Returns the names of an ATen operator's arguments."""
    return [argument.name for argument in operator._schema.arguments]


def hook_tables(module: nn.Module) -> list[Any]:
    """Returns the module's forward and backward hooks, each table by the ids of the handles."""
    return [getattr(module, name) for name in _HOOK_TABLES]


def forward_hooks(module: nn.Module) -> dict[int, Callable[..., Any]]:
    """Returns the module's table of forward hooks."""
    return module._forward_hooks


def gradient_hooks(tensor: Any) -> dict[int, Callable[..., Any]] | None:
    """Returns the table of `register_hook`, which autograd reads at each call."""
    return tensor._backward_hooks


def set_gradient_hooks(tensor: Any, hooks: dict[int, Callable[..., Any]]) -> None:
    """Replaces the table of `register_hook`."""
    tensor._backward_hooks = hooks


def post_accumulate_hooks(tensor: Any) -> dict[int, Callable[..., Any]] | None:
    """Returns the table of `register_post_accumulate_grad_hook`."""
    return tensor._post_accumulate_grad_hooks


def set_post_accumulate_hooks(tensor: Any, hooks: object) -> None:
    """Replaces the table of `register_post_accumulate_grad_hook`."""
    tensor._post_accumulate_grad_hooks = hooks


def fsdp_groups(module: Any) -> list[Any]:
    """Returns the sets of parameters that an `FSDPModule` gathers and reduces together."""
    state = module._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []


def fsdp_unsharded(group: Any) -> list[Tensor | None]:
    """Returns the whole parameters that get a group's gradients, or None if not gathered yet."""
    return [getattr(parameter, "_unsharded_param", None) for parameter in group.fsdp_params]


def has_unreduced_gradients(group: Any) -> bool:
    """Returns True as after a backward pass with `set_requires_gradient_sync(False)`."""
    wider = [parameter.unsharded_accumulated_grad for parameter in group.fsdp_params]
    own = [whole.grad for whole in fsdp_unsharded(group) if whole is not None]
    return any(gradient is not None for gradient in wider + own)


def before_fsdp_phases(
    group: Any,
    *,
    forward: Callable[[], object] | None = None,
    backward: Callable[[], object] | None = None,
    reduce: Callable[[], object] | None = None,
) -> None:
    """Calls these before the group gathers for forward, gathers for backward, and reduces."""

    def run(before: Callable[[], object], phase: Callable[..., Any], *given: Any) -> Any:
        before()
        return phase(*given)

    for name, before in zip(_FSDP_PHASES, (forward, backward, reduce), strict=True):
        if before:
            setattr(group, name, functools.partial(run, before, getattr(group, name)))


# Optimizers and the gradient scaler

_OPTIMIZER_HOOKS = (
    *("_optimizer_state_dict_pre_hooks", "_optimizer_state_dict_post_hooks"),
    *("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks"),
)
_STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
OPTIMIZERS = mentions("torch.optim:Optimizer", *_OPTIMIZER_HOOKS, *_STEP_HOOKS)
# Keys of a scheduler's state that change as it steps. We only leave them out where they are.
SCHEDULER_POSITION = ("_step_count", "_last_lr")
SCHEDULERS = mentions("torch.optim.lr_scheduler:LRScheduler", *SCHEDULER_POSITION)
SCALER = mentions("torch.amp:GradScaler", "_unscale_grads_", "_step_supports_amp_scaling", "_scale")


def has_optimizer_state_hooks(optimizer: object) -> bool:
    """Returns whether any hook runs when the optimizer saves or loads its state."""
    return any(getattr(optimizer, name, None) for name in _OPTIMIZER_HOOKS)


def without_optimizer_hooks(attributes: dict[str, Any]) -> dict[str, Any]:
    """Returns an optimizer's attributes with empty tables of hooks."""
    return attributes | {name: {} for name in (*_OPTIMIZER_HOOKS, *_STEP_HOOKS)}


def step_without_hooks(kind: Any) -> Callable[[Any], object]:
    """Returns an optimizer class's `step`, without torch's wrapper that calls the hooks."""
    return kind.step.__wrapped__ if getattr(kind.step, "hooked", False) else kind.step


class SkipsOwnSteps:
    """An optimizer whose `step` a `GradScaler` calls even after an overflow."""

    _step_supports_amp_scaling = True


def scale_version(scaler: Any) -> int | None:
    """Returns a count that grows whenever the scaler may have changed its scale."""
    # One that is disabled lacks the attribute.
    scale = getattr(scaler, "_scale", None)
    return None if scale is None else version_of(scale)


def unscale_method(scaler: Any) -> Callable[..., dict[torch.device, Tensor]]:
    """Returns torch's own method, unbound: (scaler, optimizer, inv_scale, found_inf, fp16)."""
    return type(scaler)._unscale_grads_


def replace_unscale_method(scaler: Any, unscale: Callable[..., object]) -> None:
    """Replaces the method that torch's own `ShardedGradScaler` replaces."""
    vars(scaler)["_unscale_grads_"] = unscale


# Process groups

_C10D = "torch._C._distributed_c10d"
DISTRIBUTED = {
    **attributes("torch.distributed.distributed_c10d", "_get_default_store", "_world.pg_names"),
    **attributes("torch.distributed:Backend", "_plugins"),
    **attributes("torch.distributed:ProcessGroup", "_allgather_base", "_reduce_scatter_base"),
    **attributes("torch.distributed:ProcessGroup", "_get_backend"),
    **attributes("torch.distributed:Work", "_source_rank"),
}
LIBRARY_GROUPS = {
    **attributes(_C10D, "AllgatherOptions", "Backend._allgather_base"),
    **attributes(_C10D, "Backend._reduce_scatter_base", "Backend.Options._timeout"),
    **attributes(_C10D, "ProcessGroupGloo._Options._devices", "_DistributedBackendOptions"),
}


def default_store() -> Any:
    """Returns the store of the default process group."""
    return _torch.distributed.distributed_c10d._get_default_store()


def process_groups() -> list[Any]:
    """Returns the groups that `torch.distributed` has made, of which this rank is a member."""
    return list(_torch.distributed.distributed_c10d._world.pg_names)


def backend_on_host(group: Any) -> Any:
    """Returns a `ProcessGroup`'s back end for the CPU, and a back end as it is."""
    return group._get_backend(torch.device("cpu")) if hasattr(group, "_get_backend") else group


def is_plugin_backend(name: str) -> bool:
    """Returns whether `Backend.register_backend` has added that back end."""
    return name.upper() in _torch.distributed.Backend._plugins


def make_plugin_backend(
    name: str, store: object, *, group_name: str, ranks: list[int], rank: int, timeout: timedelta
) -> Any:
    """Makes a group of a registered back end, which `torch.distributed` does not hear of."""
    create, takes_options = _torch.distributed.Backend._plugins[name.upper()]
    if not takes_options:
        return create(store, rank, len(ranks), timeout)
    options = _torch._C._distributed_c10d._DistributedBackendOptions()
    options.store = store
    options.group_rank = rank
    options.group_size = len(ranks)
    options.timeout = timeout
    options.group_id = group_name
    options.global_ranks_in_group = ranks
    return create(options, None)


def all_gather_single(backend: Any, whole: Tensor, part: Tensor) -> Any:
    """Starts an all-gather into one tensor, on a `ProcessGroupNCCL` or one like it."""
    return backend._allgather_base(whole, part, _torch._C._distributed_c10d.AllgatherOptions())


def reduce_scatter_single(backend: Any, total: Tensor, terms: Tensor, options: Any) -> Any:
    """Starts a reduce-scatter from one tensor, on a `ProcessGroupNCCL` or one like it."""
    return backend._reduce_scatter_base(total, terms, options)


def set_timeout(options: Any, timeout: timedelta) -> None:
    """Sets the timeout in the `Options` of a `ProcessGroupNCCL`, or one like it."""
    options._timeout = timeout


def count_interfaces(gloo: Any) -> int:
    """Returns how many network interfaces a gloo group uses."""
    return len(gloo.options._devices)


class PrivateGroupMethods:
    """What torch calls on a process group under a private name."""

    @never_compiled
    def _allgather_base(self: Any, *arguments: Any) -> Any:
        return self.all_gather_single(*arguments)

    @never_compiled
    def _reduce_scatter_base(self: Any, *arguments: Any) -> Any:
        return self.reduce_scatter_single(*arguments)

    def _get_backend(self, device: torch.device) -> Any:
        """From 2.14 on, `batch_isend_irecv` asks this of a group that has no C++ back end too."""
        return SimpleNamespace(
            supports_coalescing=False, supports_splitting=False, supports_time_estimate=False
        )


class PrivateWorkMethods:
    """What torch calls on a `Work` under a private name."""

    def _source_rank(self: Any) -> int:
        return self.source_rank()


# The flight recorder and the compiler. Without these a hang report lacks its list of collectives,
# and compiling is slower.

# One for NCCL, and from 2.8 on one for the other libraries. A build has those that it needs.
_FLIGHT_RECORDERS = ("_dump_fr_trace_json", "_dump_nccl_trace_json")
# The ending of the folder that inductor has beside a kernel while it builds that.
BUILD_FOLDER_SUFFIX = "_CxxBuild"
_COMPILER_MODULES = (
    *("_inductor.compile_fx", "_inductor.async_compile", "_inductor.select_algorithm"),
    *("_dynamo.backends.distributed", "_dynamo.backends.debugging", "_dynamo.repro.after_dynamo"),
    *("_dynamo.testing", "distributed.tensor.experimental", "utils.cpp_extension"),
)


_ALLOW_SIDE_EFFECTS = "_disable_side_effect_safety_checks_for_current_subtracer"


def flight_recorders() -> list[Callable[[bool, bool], bytes]]:
    """Returns the functions that dump torch's record of collectives as JSON.

    Each takes whether to list the collectives, and whether only those in flight.
    """
    c10d = getattr(torch._C, "_distributed_c10d", None)
    return [getattr(c10d, name) for name in _FLIGHT_RECORDERS if hasattr(c10d, name)]


def call_before_compiling(callback: Callable[..., None]) -> None:
    """Registers a callback with dynamo, if that has been imported and lacks the callback."""
    handler = getattr(sys.modules.get("torch._dynamo.callback"), "callback_handler", None)
    if handler and callback not in handler.start_callbacks:
        handler.register_start_callback(callback)


def with_side_effects(function: Callable[..., Any], *arguments: Any) -> Any:
    """While compiling, calls a function that changes objects outside a recomputed block.

    An older torch has no way to allow that, and runs such a block in eager mode.
    """
    utilities = _torch._dynamo.utils
    if not hasattr(utilities, _ALLOW_SIDE_EFFECTS):
        return function(*arguments)
    return utilities._disable_side_effect_safety_checks_for_current_subtracer(function, *arguments)


def traced_graph_id() -> int:
    """While compiling, returns a number for the graph, or for the recomputed block in it."""
    translator = _torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return id(translator.output.current_tracer)


# As `torch.compiler.assume_constant_result` does, which would import dynamo.
vars(traced_graph_id)["_dynamo_marked_constant"] = True


def has_imported_compiler() -> bool:
    """Returns whether dynamo has been imported."""
    return "torch._dynamo" in sys.modules


def import_dynamo() -> None:
    """Imports dynamo, as making any optimizer does."""
    importlib.import_module("torch._dynamo")


def import_compiler() -> None:
    """Imports and computes what the first `torch.compile` would, even with a full cache."""
    for name in _COMPILER_MODULES:
        # They differ between releases.
        with contextlib.suppress(ImportError):
            importlib.import_module(f"torch.{name}")
    # It hashes all of torch's source, once in a process.
    with contextlib.suppress(ImportError, AttributeError):
        importlib.import_module("torch._inductor.codecache").torch_key()


def has_unsaved_artifacts() -> bool:
    """Returns whether a graph was compiled or found cached since `save_cache_artifacts`."""
    manager: Any = getattr(sys.modules.get("torch.compiler._cache"), "CacheArtifactManager", None)
    return hasattr(manager, "need_serialize") and manager.need_serialize()


def _probe_flight_recorders() -> object:
    return flight_recorders()[0] if is_at_least("2.8") else None


def _probe_pinned_cache() -> object:
    return _torch._C._host_emptyCache if torch.version.cuda else None


def _probe_build_folder() -> object:
    name = importlib.import_module("torch._inductor.cpp_builder")._BUILD_TEMP_DIR
    return {BUILD_FOLDER_SUFFIX: name}[f"_{name}"]


def _probe_side_effects() -> object:
    return getattr(_torch._dynamo.utils, _ALLOW_SIDE_EFFECTS) if is_at_least("2.13") else None


def _probe_constant_mark() -> object:
    return _torch.compiler.assume_constant_result(lambda: None)._dynamo_marked_constant


def _probe_compiler(probe: Callable[[], object]) -> object:
    import_compiler()
    return probe()


_COMPILER: Probes = {
    **attributes("torch._dynamo.callback:callback_handler", "start_callbacks"),
    f"torch._dynamo.utils.{_ALLOW_SIDE_EFFECTS}": _probe_side_effects,
    **attributes("torch._dynamo.symbolic_convert:InstructionTranslator", "current_tx"),
    **attributes("torch._dynamo.output_graph:OutputGraph", "current_tracer"),
    "torch.compiler.assume_constant_result's _dynamo_marked_constant": _probe_constant_mark,
    **attributes("torch._inductor.codecache", "torch_key"),
    "torch._inductor.cpp_builder._BUILD_TEMP_DIR, as in _CxxBuild": _probe_build_folder,
    **attributes("torch.compiler._cache", "CacheArtifactManager.need_serialize"),
}
OPTIONAL: Probes = {
    **{name: functools.partial(_probe_compiler, probe) for name, probe in _COMPILER.items()},
    f"{_C10D}'s {' or '.join(_FLIGHT_RECORDERS)}": _probe_flight_recorders,
    "torch._C._host_emptyCache, in a build for CUDA": _probe_pinned_cache,
}

# What each feature needs

_CHECKPOINTS = (TENSORS, MODULES, OPTIMIZERS)
FEATURES: dict[str, tuple[Probes, ...]] = {
    "a checkpoint of torch's objects": _CHECKPOINTS,
    "elastic.init()": (*_CHECKPOINTS, DISTRIBUTED),
    "elastic.parallelize": (DTENSORS, HOOKS),
    "shard_parameters=": (FSDP_GROUPS,),
    "scaler=": (SCALER,),
    "the grpc back end": (),
    "a back end other than grpc": (LIBRARY_GROUPS,),
}
PROBES: Probes = {
    name: probe
    for tables in (*FEATURES.values(), (WRAPPED_MODULES, SCHEDULERS, OPTIONAL))
    for table in tables
    for name, probe in table.items()
}


@functools.cache
def problem(feature: str) -> str | None:
    """Returns one line that says why one of `FEATURES` cannot run on this torch, or None."""
    probes = {name: probe for table in FEATURES[feature] for name, probe in table.items()}
    return versions.TORCH.problem(torch.__version__, feature, probes)
