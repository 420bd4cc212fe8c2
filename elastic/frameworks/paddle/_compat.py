"""Every private or undocumented name of Paddle's that we use, and a probe for each.

Each section begins with a table of probes, and then wraps those names in plain functions:

- tensors
- layers
- embeddings, hooks and lazy parameters, for `parallelize`
- optimizers
- the gradient scaler
- autograd
- random numbers and batches
- stores and process groups

The last section, `FEATURES`, says which tables each feature needs. To use another private name, add
a function and a probe to its section: `test_private_names.py` fails for a name that is used
elsewhere or has no probe. Nothing here reaches for one at import, so that any Paddle gets as far as
`problem`.
"""

# Paddle's type stubs have none of these names, so the types here are our own claim.
# mypy: no-warn-return-any

import contextlib
import functools
import types
from collections import ChainMap, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NoReturn

import paddle
from paddle import Tensor

from elastic import versions
from elastic.frameworks.probes import attributes, find_mention
from elastic.versions import Probes

_paddle: Any = paddle

Group = dict[str, Any]


def _attributes(owner: str, *names: str) -> Probes:
    """Makes probes for a module or a class, by its path from `paddle`. They import nothing."""
    return attributes(f"paddle:{owner}", *names)


def _fields(owner: str, *names: str) -> Probes:
    """Makes probes for the attributes of a class's instances.

    They read its code, since making an instance would use up a unique name.
    """
    find = functools.partial(find_mention, f"paddle:{owner}")
    return {f"paddle.{owner}().{name}": functools.partial(find, name) for name in names}


# Tensors

TENSORS = {
    **_attributes("Tensor", "_is_initialized", "_local_value", "_bump_inplace_version"),
    **_attributes("Tensor", "_grad_ivar", "_inplace_version", "_register_backward_hook"),
    **_attributes("Tensor", "_copy_to", "_slice", "_clear_data"),
    **_attributes("Tensor", "_share_buffer_to", "_is_shared_buffer_with"),
    **_attributes("base.core.DenseTensor", "_set_dims", "_slice", "_place"),
    **_attributes("base.core.DenseTensor", "_mutable_data", "_share_data_with"),
    **_attributes("base.core", "DataType", "VarDesc.VarType"),
    **_attributes("pir.core", "datatype_to_vartype"),
    **_attributes("_C_ops", "full", "squared_l2_norm"),
}


def dtype_named(name: str) -> Any:
    """Returns the dtype of that name, or None if this Paddle lacks it."""
    try:
        return getattr(_paddle.base.core.DataType, name.upper())
    except AttributeError:
        return None


def has_memory(tensor: Any) -> bool:
    """Returns False for an empty tensor, and for one from `LazyGuard`."""
    return tensor._is_initialized()


def free_memory(tensor: Any) -> None:
    """Frees the tensor's memory."""
    tensor._clear_data()


def local_part(distributed: Any) -> Tensor:
    """Returns this rank's shard of a distributed tensor."""
    return distributed._local_value()


def mark_as_changed(tensor: Any) -> None:
    """Raises the tensor's version, so that autograd notices as after an operation in place."""
    tensor._bump_inplace_version()


def copy_to(tensor: Any, place: Any) -> Tensor:
    """Copies a tensor to a place, and waits for the copy. It needs no kernel."""
    return tensor._copy_to(place, True)


def shares_memory(tensor: Any, other: Tensor) -> bool:
    """Returns whether the two tensors are on one buffer."""
    return tensor._is_shared_buffer_with(other)


def use_memory(tensor: Tensor, of: Any) -> None:
    """Gives the tensor the memory of another. It keeps its own shape."""
    of._share_buffer_to(tensor)


def become_view(tensor: Any, of: Any) -> None:
    """Gives the tensor the other's memory, shape and strides. It stays the same object."""
    tensor.get_tensor()._share_data_with(of.get_tensor())


def rows(tensor: Any, start: int, stop: int) -> Tensor:
    """Returns a view of at least one row, also on a device where indexing would copy."""
    return tensor._slice(start, stop)


def alias(tensor: Any) -> Tensor:
    """Returns a view of a contiguous tensor. Autograd sees nothing of what is done to it."""
    view = _paddle.Tensor()
    tensor._share_buffer_to(view)
    view.get_tensor()._set_dims(list(tensor.shape))
    return view


def reshaped(tensor: Any, shape: Sequence[int]) -> Tensor:
    """Returns a view, in another shape, of a contiguous tensor that is not empty."""
    # A slice is made several times faster.
    view: Any = tensor._slice(0, tensor.shape[0]) if tensor.ndim else alias(tensor)
    view.get_tensor()._set_dims(list(shape))
    return view


def memory_of(tensor: Any) -> Any:
    """Returns what keeps the tensor's present memory alive, whatever becomes of the tensor."""
    dense = _paddle.base.core.DenseTensor()
    dense._share_data_with(tensor.get_tensor())
    return dense


def strided_alias(tensor: Tensor) -> Any:
    """Returns a view with the same strides, on the tensor's own device."""
    return _tensor_of(memory_of(tensor))


def window(
    tensor: Tensor, start: int, shape: Sequence[int], retyped: tuple[Any, Any] | None = None
) -> Tensor:
    """Returns the tensor's memory from element `start` on, as a contiguous tensor.

    That may reach past its end. It needs no kernel. `Tensor.view` does, and `Tensor._slice` copies
    to the default device. `retyped` is the tensor's place, and another dtype to read its memory as.
    """
    dense = memory_of(tensor)
    if start:
        dense._set_dims([start + 1])
        dense = dense._slice(start, start + 1)
    dense._set_dims(list(shape))
    if retyped:
        place, dtype = retyped
        # It keeps memory that is large enough.
        dense._mutable_data(place, _var_type(dtype))
    return _tensor_of(dense)


def empty(count: int, dtype: Any, place: Any) -> Tensor:
    """Allocates a flat tensor. It needs no kernel."""
    dense = _paddle.base.core.DenseTensor()
    dense._set_dims([count])
    dense._mutable_data(place, _var_type(dtype))
    return _tensor_of(dense)


def zeros(count: int, dtype: Any, place: Any) -> Tensor:
    """Makes a flat tensor of zeros at a place."""
    return _paddle._C_ops.full([count], 0, dtype, place)


def sum_of_squares(tensor: Tensor) -> Tensor:
    """Returns the sum of the squares of all elements."""
    return _paddle._C_ops.squared_l2_norm(tensor)


def _tensor_of(dense: Any) -> Tensor:
    return _paddle.Tensor(dense, place=dense._place())


@functools.cache
def _var_type(dtype: Any) -> Any:
    known = _paddle.pir.core.datatype_to_vartype.get(dtype)
    return known or getattr(_paddle.base.core.VarDesc.VarType, dtype.name)


# Layers

LAYERS = {
    **_fields("nn.Layer", "_sub_layers", "_parameters", "_buffers"),
    **_fields("nn.Layer", "_non_persistable_buffer_names_set", "_state_dict_hooks"),
    **_fields("nn.Layer", "_forward_pre_hooks", "_forward_post_hooks"),
    **_fields("nn.BatchNorm1D", "_mean", "_variance", "_momentum"),
    **_fields("nn.Embedding", "_max_norm", "_sparse"),
    **_attributes("base.framework", "EagerParamBase"),
    **_fields("DataParallel", "_layers"),
}

# By the name of a wrapper's class, to spare the imports: the attribute that holds the layer.
_WRAPPERS = {
    "DataParallel": "_layers",
    "MetaParallelBase": "_layers",
    "GroupShardedStage2": "_layer",
}
BATCH_STATISTICS = ("_mean", "_variance")
_STATISTICS = (*BATCH_STATISTICS, "weight_u", "weight_v")


def wrapped_attribute(layer: Any) -> str | None:
    """Returns the attribute under which a wrapper holds its layer, or None."""
    for kind in type(layer).__mro__:
        if _WRAPPERS.get(kind.__name__) in layer._sub_layers:
            return _WRAPPERS[kind.__name__]
    return None


def own_sublayers(layer: Any) -> Mapping[str, Any]:
    """Returns the layer's table of sublayers.

    Unlike `named_children`, it has one that is there twice under both its names.
    """
    return layer._sub_layers


def own_parameters(layer: Any) -> Mapping[str, Any]:
    """Returns the layer's table of parameters.

    Unlike `named_parameters`, it has those that are None, whatever a subclass says.
    """
    return layer._parameters


def own_buffers(layer: Any) -> dict[str, Any]:
    """Returns the layer's table of buffers. Assigning to an attribute would make a new tensor."""
    return layer._buffers


def state_dict_hooks(layer: Any) -> Iterable[object]:
    """Returns the hooks that run after the layer's `state_dict`."""
    return layer._state_dict_hooks.values()


def statistics(layer: Any) -> Iterator[tuple[str, Tensor]]:
    """Yields the statistics that Paddle keeps as parameters, although forward changes them."""
    for name in _STATISTICS:
        if (kept := layer._parameters.get(name)) is not None and kept.stop_gradient:
            yield name, kept


def momentum_of(batch_norm: Any) -> float:
    """Returns the share of its running statistics that a call keeps."""
    return float(getattr(batch_norm, "_momentum", 1.0))


def is_persistable(layer: Any, buffer_name: str) -> bool:
    """Returns whether `state_dict` includes that buffer."""
    return buffer_name not in layer._non_persistable_buffer_names_set


def is_parameter(tensor: Tensor) -> bool:
    """Returns whether the tensor is a parameter."""
    return isinstance(tensor, _paddle.base.framework.EagerParamBase)


def parameter_class() -> Any:
    """Returns the class of Paddle's parameters."""
    return _paddle.base.framework.EagerParamBase


# Embeddings, hooks and lazy parameters

# What `parallelize` must know to shard a layer.
PARALLELIZE = {
    **_fields("nn.Embedding", "_padding_idx", "_scale_grad_by_freq"),
    **_fields("base.framework.EagerParamBase", "_init_func"),
    **_attributes("Tensor", "_register_grad_hook", "_remove_grad_hook"),
    **_attributes("_C_ops", "dropout", "bernoulli", "gaussian", "uniform"),
    **_attributes("_C_ops", "gaussian_inplace_", "uniform_inplace_"),
}


def padding_index(embedding: Any) -> int | None:
    """Returns an embedding's `padding_idx`."""
    return embedding._padding_idx


def is_sparse(embedding: Any) -> bool:
    """Returns whether an embedding makes sparse gradients."""
    return bool(embedding._sparse)


def make_dense(embedding: Any) -> None:
    """Makes an embedding give dense gradients."""
    embedding._sparse = False


def has_max_norm(embedding: Any) -> bool:
    """Returns whether an embedding has a `max_norm`."""
    return bool(embedding._max_norm)


def renormalises(embedding: Any) -> bool:
    """Returns whether an embedding scales its rows or their gradients by what it looks up."""
    return bool(embedding._max_norm or embedding._scale_grad_by_freq)


@contextlib.contextmanager
def around_operator(name: str, run: Callable[..., Any]) -> Iterator[None]:
    """Makes `run(operator, *arguments)` stand in for that operator for a while."""
    operator = getattr(_paddle._C_ops, name)
    setattr(_paddle._C_ops, name, functools.partial(run, operator))
    try:
        yield
    finally:
        setattr(_paddle._C_ops, name, operator)


def hook_tables(layer: Any) -> list[Any]:
    """Returns the hooks before and after `forward`, each table by the ids of the handles."""
    return [layer._forward_pre_hooks, layer._forward_post_hooks]


def forward_hooks(layer: Any) -> dict[int, Callable[..., Any]]:
    """Returns the layer's table of hooks that run after `forward`."""
    return layer._forward_post_hooks


def count_gradient_hooks(parameter: Any) -> int:
    """Returns how many hooks have ever been registered, and one for each earlier call of this."""
    number = parameter._register_grad_hook(lambda gradient: gradient)
    parameter._remove_grad_hook(number)
    return number


def has_initializer(tensor: Tensor) -> bool:
    """Returns whether `LazyGuard` has put off giving the tensor values."""
    return bool(getattr(tensor, "_init_func", None))


def lazy_copy(parameter: Any) -> Any:
    """Returns a parameter with no memory, and with a lazy one's shape and initializer."""
    copy: Any = new_parameter(parameter.shape, parameter.dtype, name=parameter.name)
    copy._init_func = parameter._init_func
    return copy


# A tensor's native methods that use neither its elements nor its memory.
PRIVATE_METADATA = (
    *("_is_initialized", "_grad_ivar", "_inplace_version"),
    *("_register_grad_hook", "_register_backward_hook", "_remove_grad_hook"),
)


def is_native_function(value: object) -> bool:
    """Returns whether it is one of Paddle's functions in C++."""
    if type(value) is not types.BuiltinFunctionType:
        return False
    return str(value.__module__).startswith("paddle.")


def drop_initializer(tensor: Any) -> None:
    """Drops a lazy parameter's initializer, and its gradient, which may have its old shape."""
    if hasattr(tensor, "_init_func"):
        tensor._init_func = None
        tensor.clear_gradient(False)


# Optimizers

OPTIMIZERS = {
    **_fields("optimizer.Optimizer", "_param_groups", "_default_dict", "_grad_clip", "_name"),
    **_fields("optimizer.Optimizer", "_learning_rate", "_master_weights", "_opti_name_list"),
    **_fields("optimizer.Optimizer", "_accumulators", "_accumulators_holder"),
    **_fields("optimizer.Optimizer", "_already_create_accumulator"),
    **_attributes("optimizer.Optimizer", "_create_accumulators", "_add_param_group"),
    **_attributes("base", "layer_helper.LayerHelper", "framework.default_main_program"),
}
# What it takes to make one step other tensors than it was given.
SHARDING = {
    **_fields("optimizer.Optimizer", "_parameter_list", "_use_multi_tensor"),
    **_fields("optimizer.Optimizer", "_dtype", "_learning_rate_map"),
    **_fields("optimizer.AdamW", "_lr_ratio"),
    **_fields("optimizer.Lamb", "_exclude_from_weight_decay_fn"),
    **_attributes("base.framework", "EagerParamBase"),
}

# Where the wrappers of fleet, of group sharding and of automatic parallelism keep an optimizer.
_INNER = ("_inner_opt", "_optim")
_STATE = ("_accumulators", "_master_weights", "_already_create_accumulator", "_opti_name_list")
# Settings that are functions of a parameter.
_RULES = ("lr_ratio", "exclude_from_weight_decay_fn")


class LikeAnOptimizer:
    """The private attributes that others look for on an optimizer, for one that holds Paddle's."""

    optimizers: list[Any]

    def _refuse_scaler(self) -> NoReturn:
        raise NotImplementedError

    @property
    def _learning_rate(self) -> Any:
        """Scripts step their scheduler through it."""
        return learning_rate(self.optimizers[0])

    @property
    def _param_groups(self) -> NoReturn:
        """What a `GradScaler` looks at first, unless `replace_unscale` has been given it."""
        self._refuse_scaler()


def inner_attribute(wrapper: object) -> str | None:
    """Returns the attribute under which a wrapper holds its optimizer, or None."""
    own = getattr(wrapper, "__dict__", {})
    for name in _INNER:
        if own.get(name) is not None:
            return name
    return None


def inside_fleets(wrapper: object) -> Any:
    """Returns the optimizer in one of fleet's wrappers, or None."""
    return vars(wrapper).get("_inner_opt")


def groups_of(optimizer: Any) -> list[Group]:
    """Returns the parameter groups. A plain list counts as one, with no settings of its own."""
    groups = optimizer._param_groups
    return groups if _has_groups(optimizer) else [{"params": groups}]


def parameters_of(optimizer: Any) -> list[Tensor]:
    """Returns the parameters of all its groups."""
    return [parameter for group in groups_of(optimizer) for parameter in group["params"] or ()]


def add_group(optimizer: Any, group: Group) -> None:
    """Adds a parameter group."""
    optimizer._add_param_group(group)


def set_groups(optimizer: Any, groups: list[Group]) -> None:
    """Makes it step these groups, which are float32 or wider and need not all have gradients."""
    listed = groups if _has_groups(optimizer) else groups[0]["params"]
    optimizer._parameter_list = optimizer._param_groups = listed
    # Its lists would have to be of the same parameters at every step.
    optimizer._use_multi_tensor = False
    if optimizer._dtype in (paddle.float16, paddle.bfloat16):
        optimizer._dtype = paddle.float32
        optimizer._learning_rate_map = {}


def can_step(optimizer: Any) -> bool:
    """Returns False if it has no parameter, since Paddle takes the first for granted."""
    return bool(optimizer._param_groups)


def _has_groups(optimizer: Any) -> bool:
    return bool(optimizer._param_groups) and isinstance(optimizer._param_groups[0], dict)


def settings_of(optimizer: Any, group: Group) -> Group:
    """Returns a group's settings, with the optimizer's defaults filled in."""
    # Not its attributes, which are those of whichever group it has stepped last.
    return {**optimizer._default_dict, **group}


def option_tables(optimizer: Any) -> list[tuple[MutableMapping[str, Any], set[str]]]:
    """Returns its attributes and its groups, each with the keys that are settings."""
    names = {*optimizer._default_dict}
    if not _has_groups(optimizer):
        return [(vars(optimizer), {"regularization", "_grad_clip", *(f"_{key}" for key in names)})]
    # The step of each group overwrites the other attributes.
    of_groups = [
        (ChainMap(group, optimizer._default_dict), names | {"weight_decay", "grad_clip"})
        for group in optimizer._param_groups
    ]
    return [(vars(optimizer), {"regularization", "_grad_clip"}), *of_groups]


def learning_rate(optimizer: Any) -> Any:
    """Returns the optimizer's rate: a number, or a scheduler."""
    return optimizer._learning_rate


def default_clip(optimizer: Any) -> Any:
    """Returns the `grad_clip` of the groups that have none of their own."""
    return optimizer._grad_clip


def set_default_clip(optimizer: Any, clip: Any) -> None:
    """Sets what `default_clip` returns."""
    optimizer._grad_clip = clip


def redirect_rules(optimizer: Any, parameter_of: Mapping[Tensor, Tensor]) -> None:
    """Makes the settings that are functions of a parameter get `parameter_of` it instead."""
    for settings in (vars(optimizer), optimizer._default_dict, *groups_of(optimizer)):
        for key, rule in list(settings.items()):
            if key.removeprefix("_") in _RULES and rule:
                settings[key] = lambda given, rule=rule: rule(parameter_of[given])


def new_parameter(shape: list[int], dtype: Any, name: str) -> Any:
    """Makes a parameter with no memory. Unlike in `create_parameter`, it may share a name."""
    return _paddle.base.framework.EagerParamBase(shape, dtype, name=name)


def master_weights(optimizer: Any) -> dict[str, Tensor]:
    """Returns the optimizer's own table of master weights, by the name of the parameter."""
    return getattr(optimizer, "_master_weights", {})


def accumulators_of(optimizer: Any, name: str) -> dict[str, Tensor]:
    """Returns a parameter's state by kind, as `moment1`. `name` is its master's if it has one."""
    prefix = f"{optimizer._name}_"
    return {
        kind.removeprefix(prefix): by_name[name]
        for kind, by_name in optimizer._accumulators.items()
        if name in by_name
    }


def has_accumulators(optimizer: Any) -> bool:
    """Returns whether the optimizer has any state yet."""
    return bool(optimizer._accumulators)


def create_accumulators(wrapper: Any, optimizer: Any, groups: Iterable[Group]) -> None:
    """Makes the state for these groups. `wrapper` is the optimizer, or is around it."""
    # That of automatic parallelism shards what it creates.
    maker = wrapper if hasattr(type(wrapper), "_create_accumulators") else optimizer
    optimizer.helper = _paddle.base.layer_helper.LayerHelper(type(optimizer).__name__)
    block = _paddle.base.framework.default_main_program().global_block()
    # So that they get the names that a .pdopt expects, however often they are made.
    with paddle.no_grad(), _paddle.utils.unique_name.guard():
        for group in groups:
            maker._create_accumulators(block, group if _has_groups(optimizer) else group["params"])


def forget_parameter(optimizer: Any, parameter: Tensor) -> None:
    """Drops a parameter's state, so that the next step starts it afresh."""
    master = master_weights(optimizer).pop(parameter.name, None)
    for by_name in optimizer._accumulators.values():
        by_name.pop((parameter if master is None else master).name, None)
    optimizer._already_create_accumulator.discard(parameter.name)


def pending_state(optimizer: Any) -> dict[str, Any]:
    """Returns what `set_state_dict` has put aside for accumulators that are not made yet."""
    return optimizer._accumulators_holder


def drop_pending_state(optimizer: Any) -> None:
    """Empties what `pending_state` returns."""
    optimizer._accumulators_holder = {}


def unshare_state(copy: Any) -> None:
    """Gives a shallow copy of an optimizer tables of its own, which hold the same tensors."""
    tables = {kind: dict(by_name) for kind, by_name in copy._accumulators.items()}
    copy._accumulators = defaultdict(dict, tables)
    copy._master_weights = dict(master_weights(copy))
    copy._already_create_accumulator = set(copy._already_create_accumulator)
    copy._opti_name_list = list(copy._opti_name_list)


def settings_without_state(optimizer: Any) -> dict[str, Any]:
    """Returns the optimizer's attributes, as they would be before its first step."""
    blanks: dict[str, Any] = {
        "_accumulators": defaultdict(dict),
        "_master_weights": {},
        "_already_create_accumulator": set(),
        "_opti_name_list": [],
        "_accumulators_holder": {},
        "_learning_rate_map": {},
        "helper": None,
    }
    return vars(optimizer) | blanks


def take_state(optimizer: Any, copy: Any) -> None:
    """Gives the optimizer the state of a copy from `unshare_state`."""
    for name in _STATE:
        setattr(optimizer, name, getattr(copy, name))
    # With `use_multi_tensor` it has lists of the tensors, which it makes again if they are empty.
    for value in vars(optimizer).values():
        if isinstance(value, dict) and "FP32_DenseTensor" in value:
            value.update({key: [[] for _ in lists] for key, lists in value.items() if lists})


# The gradient scaler

SCALER = {
    **_attributes("amp.grad_scaler", "AmpScaler", "OptimizerState.INIT", "OptimizerState.UNSCALED"),
    **_attributes("amp.GradScaler", "_unscale", "_update"),
    **_fields("amp.GradScaler", "_scale", "_found_inf", "_optimizer_states"),
}


def is_scaler(value: object) -> bool:
    """Returns whether the value is one of Paddle's gradient scalers."""
    return isinstance(value, _paddle.amp.grad_scaler.AmpScaler)


def replace_unscale(scaler: Any, unscale: Callable[[Any], None]) -> None:
    """Makes the scaler call `unscale` with an optimizer. That must end with `set_overflow`."""
    # The methods that `fleet.distributed_scaler` replaces. The second does not call the first.
    vars(scaler).update(dict.fromkeys(("_unscale", "unscale_"), unscale))
    vars(scaler)["_update"] = functools.partial(_update_scale, scaler)


def _update_scale(scaler: Any) -> None:
    """Runs Paddle's update on a scalar scale.

    After an overflow Paddle calls `float` on a scale of shape [1], which NumPy 2.4 refuses.
    """
    if not scaler.is_enable():
        return
    shape = scaler._scale.shape
    scaler._scale = scaler._scale.reshape([])
    try:
        type(scaler)._update(scaler)
    finally:
        scaler._scale = scaler._scale.reshape(shape)


def unscale_as_paddle_does(scaler: Any, optimizer: Any) -> Tensor:
    """Divides the gradients. Returns whether any of this rank's has overflowed."""
    type(scaler)._unscale(scaler, optimizer)
    return scaler._found_inf


def after_unscaling(note: Callable[[Any, float], None]) -> None:
    """Calls `note` with the optimizer and the scale whenever Paddle has divided gradients."""
    original = _paddle.amp.grad_scaler.AmpScaler._unscale

    @functools.wraps(original)
    def unscale(scaler: Any, optimizer: Any) -> None:
        original(scaler, optimizer)
        if scaler.is_enable():
            note(optimizer, loss_scale(scaler))

    _paddle.amp.grad_scaler.AmpScaler._unscale = unscale


def mark_as_unscaled(scaler: Any, optimizer: object) -> bool:
    """Notes that an optimizer is unscaled. Returns False if it was, or has stepped, already."""
    states = _paddle.amp.grad_scaler.OptimizerState
    record = scaler._optimizer_states[id(optimizer)]
    if record["state"] is not states.INIT:
        return False
    record["state"] = states.UNSCALED
    return True


def loss_scale(scaler: Any) -> float:
    """Returns the scaler's present scale."""
    return float(scaler._scale.item())


def set_overflow(scaler: Any, found: Tensor) -> None:
    """Tells the scaler whether any gradient has overflowed."""
    scaler._found_inf = found


# Autograd

AUTOGRAD = {
    **_attributes("Tensor", "_register_backward_hook", "_grad_ivar", "_copy_gradient_from"),
    **_attributes("Tensor", "_get_tensor_from_selected_rows", "grad_", "get_selected_rows"),
    **_attributes("nn.Layer", "_apply"),
    **_attributes("amp.grad_scaler.AmpScaler", "_unscale"),
    **_attributes("base.core.eager", "run_backward"),
    **_attributes("base.framework.global_var", "_dygraph_tracer_"),
    **_fields("base.dygraph.tracer.Tracer", "_train_mode"),
}


def after_accumulation(parameter: Any, hook: Callable[[], None]) -> None:
    """Calls the hook whenever backward has added to the gradient. It cannot be removed."""
    parameter._register_backward_hook(hook)


def around_backward(wrapper: Callable[..., Any]) -> None:
    """Makes every `backward` call `wrapper`, with Paddle's function and its arguments."""
    eager = _paddle.base.core.eager
    eager.run_backward = functools.partial(wrapper, eager.run_backward)


def gradient_of(parameter: Any) -> Tensor | None:
    """Returns the parameter's gradient. Unlike `grad`, it is None once it has been cleared."""
    return parameter._grad_ivar()


def set_gradient(parameter: Any, gradient: Tensor) -> None:
    """Sets the parameter's gradient, with no copy."""
    parameter._copy_gradient_from(gradient)


def set_sparse_gradient(parameter: Any, rows: list[int], values: Any) -> None:
    """Sets a sparse gradient, with no copy. The earlier one must have been cleared."""
    core = _paddle.base.core
    kind = core.VarDesc.VarType.SELECTED_ROWS
    gradient = core.eager.Tensor(_var_type(values.dtype), [], f"{parameter.name}@GRAD", kind, False)
    selected = gradient.get_selected_rows()
    selected.set_height(parameter.shape[0])
    selected.set_rows(rows)
    selected.get_tensor()._share_data_with(values.get_tensor())
    _paddle.Tensor.grad_.__set__(parameter, gradient)


def rows_and_values(sparse_gradient: Any) -> tuple[list[int], Tensor]:
    """Returns a sparse gradient's rows, which may repeat, and their values."""
    return sparse_gradient.rows(), sparse_gradient._get_tensor_from_selected_rows()


def around_moving_layers(context: Callable[[], Any]) -> None:
    """Makes `Layer.to`, which converts any `grad` that it finds, run inside the context."""
    _paddle.nn.Layer._apply = context()(_paddle.nn.Layer._apply)


@contextlib.contextmanager
def keeping_train_mode() -> Iterator[None]:
    """Restores the process-wide mode, which any layer's `eval` and `train` also set."""
    tracer = _paddle.base.framework.global_var._dygraph_tracer_
    was_training = tracer._train_mode
    try:
        yield
    finally:
        tracer._train_mode = was_training


# Random numbers and batches

CPU_GENERATOR = _attributes("base.core", "default_cpu_generator", "GeneratorState.__setstate__")
GENERATORS = {
    **CPU_GENERATOR,
    **_attributes("base.core", "default_cuda_generator", "default_xpu_generator"),
    **_attributes("base.core", "default_custom_device_generator"),
}
BATCHES = {
    **_attributes("io.dataloader.collate", "default_collate_fn"),
    **_attributes("io.dataloader.worker", "WorkerInfo", "_worker_info"),
}


def cpu_generator() -> Any:
    """Returns the CPU's random generator."""
    return _paddle.base.core.default_cpu_generator()


def device_generator(kind: str, index: int) -> Any:
    """Returns a device's random generator."""
    core = _paddle.base.core
    if kind == "gpu":
        return core.default_cuda_generator(index)
    if kind == "xpu":
        return core.default_xpu_generator(index)
    return core.default_custom_device_generator(_paddle.CustomPlace(kind, index))


def generator_state(fields: Sequence[object]) -> Any:
    """Makes a generator's state from what the `__getstate__` of one has given."""
    kind = _paddle.base.core.GeneratorState
    state = kind.__new__(kind)
    state.__setstate__(tuple(fields))
    return state


def collate(samples: Any) -> Any:
    """Stacks samples as `DataLoader` does by default."""
    return _paddle.io.dataloader.collate.default_collate_fn(samples)


def set_worker_info(**fields: object) -> None:
    """Sets what `paddle.io.get_worker_info` returns in this process."""
    worker = _paddle.io.dataloader.worker
    worker._worker_info = worker.WorkerInfo(**fields)


# Stores and process groups

STORES = _attributes("base.core", "create_or_get_global_tcp_store", "TCPStore")
GROUPS = _attributes("base.core", "ReduceOp", "CommContextManager")
FLEET = _attributes("distributed.fleet.base.topology", "_HYBRID_PARALLEL_GROUP")
NEW_GROUPS = _attributes("distributed.collective", "_new_process_group_impl")


def open_global_store() -> Any:
    """Opens the store where the environment says. Rank 0 serves it."""
    return _paddle.base.core.create_or_get_global_tcp_store()


def around_opening_global_store(wrapper: Callable[[Callable[[], Any]], Any]) -> None:
    """Makes the next attempt to open the store call `wrapper`, with the function that does."""
    core = _paddle.base.core
    original = core.create_or_get_global_tcp_store

    @functools.wraps(original)
    def open_once() -> Any:
        core.create_or_get_global_tcp_store = original
        return wrapper(original)

    core.create_or_get_global_tcp_store = open_once


def store_client(host: str, port: int) -> Any:
    """Connects to a store, and waits for no other rank."""
    return _paddle.base.core.TCPStore(host, port, False, 0)


def choose_stores_of_new_groups(choose: Callable[[str, int | None, Any], Any]) -> None:
    """Makes each new group use the store that `choose(backend, group_id, store)` returns."""
    module = _paddle.distributed.collective
    original = module._new_process_group_impl

    @functools.wraps(original)
    def make(backend: str, store: Any, *arguments: Any, **options: Any) -> Any:
        chosen = choose(backend, options.get("group_id"), store)
        return original(backend, chosen, *arguments, **options)

    module._new_process_group_impl = make


def process_group_class(name: str) -> Any:
    """Returns a class such as `ProcessGroupNCCL`, or None if this build lacks it."""
    return getattr(_paddle.base.core, name, None)


def set_device_of_communicators(index: int) -> None:
    """Sets the device of new communicators. Only a build for devices can."""
    _paddle.base.core.CommContextManager.set_device_id(index)


def reduce_op(name: str) -> Any:
    """Returns an operation as a process group takes it, which is not `distributed.ReduceOp`."""
    return getattr(_paddle.base.core.ReduceOp, name.upper())


def model_parallel_ranks() -> tuple[int, ...] | None:
    """Returns the ranks of this rank's group in fleet, or None before `fleet.init`."""
    groups = _paddle.distributed.fleet.base.topology._HYBRID_PARALLEL_GROUP
    return None if groups is None else tuple(groups.get_model_parallel_group().ranks)


# What each feature needs

# We only look for these on what a script gives us, so no feature is refused for want of one.
WRAPPERS = {
    **_fields("distributed.fleet.meta_parallel.meta_parallel_base.MetaParallelBase", "_layers"),
    **_fields("distributed.sharding.group_sharded.GroupShardedStage2", "_layer"),
    **_fields("distributed.sharding.group_sharded.GroupShardedOptimizerStage2", "_optim"),
    **_fields("distributed.fleet.meta_optimizers.HybridParallelOptimizer", "_inner_opt"),
}

_JOB = (TENSORS, LAYERS, AUTOGRAD, GENERATORS, BATCHES, STORES)
FEATURES: dict[str, tuple[Probes, ...]] = {
    "elastic.init()": _JOB,
    "elastic.parallelize": (*_JOB, PARALLELIZE),
    "ShardedOptimizer": (*_JOB, OPTIMIZERS, SHARDING),
    "scaler=": (SCALER,),
    "a back end other than grpc": (GROUPS,),
    "a checkpoint of Paddle's objects": (TENSORS, LAYERS, OPTIMIZERS, FLEET),
    "a checkpoint over Paddle's ranks": (STORES,),
}
PROBES: Probes = {
    name: probe
    for tables in (*FEATURES.values(), (NEW_GROUPS, WRAPPERS))
    for table in tables
    for name, probe in table.items()
}


@functools.cache
def problem(feature: str) -> str | None:
    """Returns one line that says why one of `FEATURES` cannot run on this Paddle, or None."""
    probes = {name: probe for table in FEATURES[feature] for name, probe in table.items()}
    return versions.PADDLE.problem(_paddle.__version__, feature, probes)


def has(probes: Probes) -> bool:
    """Returns whether this Paddle has those names, however old it is."""
    return versions.PADDLE.problem(versions.PADDLE.oldest, "", probes) is None
