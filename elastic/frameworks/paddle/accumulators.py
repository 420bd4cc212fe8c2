"""What a Paddle optimizer keeps for each parameter, apart from the names that it gives to that."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.layer_helper import LayerHelper
from paddle.utils import unique_name

from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.formats.paddle_state import OUR_KEYS
from elastic.checkpoint.parts import MASTER_WEIGHT

# Where the wrappers of fleet, of group sharding and of automatic parallelism keep an optimizer.
_INNER = ("_inner_opt", "_optim")


def innermost(value: object) -> Any:
    """The optimizer that holds the state, or None if this is no optimizer."""
    for name in _INNER:
        if (inner := getattr(value, "__dict__", {}).get(name)) is not None:
            return innermost(inner)
    return value if isinstance(value, paddle.optimizer.Optimizer) else None


def groups_of(optimizer: Any) -> list[dict[str, Any]]:
    """A plain list of parameters counts as one group with no settings of its own."""
    groups = optimizer._param_groups
    return groups if has_groups(optimizer) else [{"params": groups}]


def has_groups(optimizer: Any) -> bool:
    return bool(optimizer._param_groups) and isinstance(optimizer._param_groups[0], dict)


def is_counter(key: str) -> bool:
    """These look like moments when a parameter has one element."""
    return key.endswith("pow_acc")


def state_of(optimizer: Any, parameter: Tensor) -> dict[str, Tensor]:
    """Under the keys that a checkpoint has for them."""
    master = getattr(optimizer, "_master_weights", {}).get(parameter.name)
    state = {} if master is None else {MASTER_WEIGHT: master}
    name, prefix = (parameter if master is None else master).name, f"{optimizer._name}_"
    for kind, by_name in optimizer._accumulators.items():
        if name in by_name:
            kind = f"{kind.removeprefix(prefix)}_0"
            state[OUR_KEYS.get(kind, kind)] = by_name[name]
    return state


def create(wrapper: Any, parameters: Iterable[Tensor]) -> None:
    """As their first step would, for those that have none yet."""
    optimizer, wanted = innermost(wrapper), set(parameters)
    # That of automatic parallelism shards what it creates.
    maker = wrapper if hasattr(type(wrapper), "_create_accumulators") else optimizer
    optimizer.helper = LayerHelper(type(optimizer).__name__)
    block = paddle.base.framework.default_main_program().global_block()  # type: ignore[no-untyped-call]
    # So that they get the names that a .pdopt expects, however often they are made.
    with paddle.no_grad(), unique_name.guard():
        for group in groups_of(optimizer):
            new = [it for it in group["params"] if it in wanted and not state_of(optimizer, it)]
            if new:
                maker._create_accumulators(
                    block, group | {"params": new} if has_groups(optimizer) else new
                )


def settle(wrapper: Any) -> None:
    """Paddle's `set_state_dict` only puts the values aside, until a step needs them."""
    optimizer = innermost(wrapper)
    if aside := optimizer._accumulators_holder:
        stems = {key[:at] for key in aside for at, letter in enumerate(key) if letter == "_"}
        parameters = [it for group in groups_of(optimizer) for it in group["params"]]
        _check_names_fit(aside, parameters, stems)
        masters = getattr(optimizer, "_master_weights", {})
        # A master alone is no sign that its moments have been made.
        loaded = {name: masters.pop(name) for name in list(masters) if not optimizer._accumulators}
        create(wrapper, (it for it in parameters if it.name in stems))
        for name, master in loaded.items():
            masters.setdefault(name, master).set_value(master)
        optimizer._accumulators_holder = {}


def _check_names_fit(aside: dict[str, Any], parameters: list[Tensor], stems: set[str]) -> None:
    """Paddle would fail at its next step. Once settled, it would start the moments afresh."""
    known = tuple(f"{it.name}_" for it in parameters)
    lacking = [it.name for it in parameters if not (it.stop_gradient or it.name in stems)]
    if lacking and (strange := [key for key in aside if not key.startswith(known)]):
        raise CheckpointError(
            f"the optimizer's set_state_dict was given {strange[0]}, and nothing for {lacking[0]}: "
            "this process has numbered its layers otherwise. Convert those files with "
            "elastic-ckpt, and use elastic.checkpoint.load, which goes by structured names."
        )


def draft_of(wrapper: Any) -> Any:
    """A copy with the same tensors, to which more can be added while the optimizer stays as is."""
    draft = object.__new__(type(wrapper))
    own = vars(draft)
    own.update(vars(wrapper))
    for name in _INNER:
        if own.get(name) is not None:
            own[name] = draft_of(own[name])
            return draft
    draft._accumulators = defaultdict(dict, {k: dict(v) for k, v in draft._accumulators.items()})
    draft._master_weights = dict(getattr(draft, "_master_weights", {}))
    draft._already_create_accumulator = set(draft._already_create_accumulator)
    draft._opti_name_list = list(draft._opti_name_list)
    return draft


def adopt(optimizer: Any, draft: Any) -> None:
    for name in (
        "_accumulators",
        "_master_weights",
        "_already_create_accumulator",
        "_opti_name_list",
    ):
        setattr(optimizer, name, getattr(draft, name))
    # With `use_multi_tensor` it has lists of the tensors, which it makes again if they are empty.
    for value in vars(optimizer).values():
        if isinstance(value, dict) and "FP32_DenseTensor" in value:
            value.update({key: [[] for _ in lists] for key, lists in value.items() if lists})


def forget(optimizer: Any, parameter: Tensor) -> None:
    master = getattr(optimizer, "_master_weights", {}).pop(parameter.name, None)
    for by_name in optimizer._accumulators.values():
        by_name.pop((parameter if master is None else master).name, None)
    optimizer._already_create_accumulator.discard(parameter.name)
