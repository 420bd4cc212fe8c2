"""Every private name of transformers, Accelerate, PEFT and torchmetrics that we use, and probes.

Importing this imports none of them, so it is safe whatever is installed.
"""

import functools
import importlib
import importlib.util
import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from elastic import versions
from elastic.frameworks.hugging_face.patching import patched
from elastic.frameworks.probes import attributes, find_mention, mentions

if TYPE_CHECKING:
    import torch

    # To a type checker it has whatever the user's class has.
    _Trainer = Any
else:
    _Trainer = object

# A subclass with one of these has a loop of its own, which need not call our hooks.
LOOP_METHODS = ("_inner_training_loop", "_run_epoch")


class PrivateHooks(_Trainer):  # type: ignore[misc]
    """The points in Trainer's loop that have no public hook. `ElasticTrainerMixin` fills them."""

    def _maybe_log_save_evaluate(self, tr_loss: "torch.Tensor", *args: Any, **kwargs: Any) -> None:
        """Follows each step and each epoch. Before 5.3, nothing else is given the running loss."""
        proceed = functools.partial(super()._maybe_log_save_evaluate, tr_loss, *args, **kwargs)
        self._elastic_log_save_evaluate(tr_loss, proceed)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Lets the mixin choose the folder, and push it once it is in place."""
        save = super()._save_checkpoint

        def write_into(folder: str) -> None:
            with patched(
                self,
                _get_output_dir=lambda *_, **__: folder,
                _push_from_checkpoint=lambda *_, **__: None,
            ):
                save(*args, **kwargs)

        self._elastic_save_checkpoint(write_into)

    def _load_best_model(self) -> None:
        """Does nothing in an attached `train`, which has loaded it before its last snapshot."""
        if not self._elastic_session:
            super()._load_best_model()

    def _load_rng_state(self, *_: Any, **__: Any) -> None:
        """Does nothing: it would undo a snapshot's generators, and each micro-batch has a seed."""


def push_checkpoint(trainer: Any, folder: str) -> None:
    """Pushes a checkpoint to the Hub, as Trainer does after saving one."""
    trainer._push_from_checkpoint(folder)


def load_best_model(trainer: Any) -> None:
    """Loads the best checkpoint with Trainer's own method."""
    super(PrivateHooks, trainer)._load_best_model()


def loss_counters(trainer: Any) -> dict[str, float]:
    """Returns what the logged losses are computed from. Checkpoints hold these keys."""
    return {
        "_total_loss_scalar": trainer._total_loss_scalar,
        "_globalstep_last_logged": trainer._globalstep_last_logged,
        # A release without it averages from step 0.
        "_initial_global_step": getattr(trainer, "_initial_global_step", 0),
    }


# The attribute in which a pandas index keeps what it can compute again.
PANDAS_CACHE = "_cache"


def is_running_loss(trainer: Any, value: object) -> bool:
    """Returns whether it is the tensor in which some releases' loop adds up the losses."""
    return value is not None and value is vars(trainer).get("_tr_loss")


def restore_loss_counters(trainer: Any, saved: dict[str, float]) -> None:
    """Undoes `loss_counters`."""
    for name in loss_counters(trainer):
        setattr(trainer, name, saved[name])


@functools.cache
def trainers_own_attributes() -> frozenset[str]:
    """Returns the attributes that `Trainer` itself assigns, as opposed to a subclass."""
    source = inspect.getsource(importlib.import_module("transformers.trainer"))
    return frozenset(re.findall(r"\bself\.(\w+)(?:: [^=\n]+)? [-+]?= ", source))


def is_prepared(model: "torch.nn.Module") -> bool:
    """Returns whether Accelerate has marked the model, and so will not wrap it again."""
    return bool(getattr(model, "_is_accelerate_prepared", False))


def mark_unprepared(model: Any) -> None:
    """Lets Accelerate wrap the model again."""
    model._is_accelerate_prepared = False


def optimizers_of(accelerator: Any) -> list[Any]:
    """Returns the optimizers that it has prepared."""
    return list(accelerator._optimizers)


def has_adapters(module: "torch.nn.Module") -> bool:
    """Returns whether it is a PEFT model or tuner. Every snapshot asks it of each module."""
    own = vars(module)
    return "peft_config" in own or "_peft_config" in own


def peft_configs_of(module: "torch.nn.Module") -> dict[str, Any] | None:
    """Returns the adapters' configs that this module holds itself, not through a child."""
    found = vars(module).get("peft_config") or vars(module).get("_peft_config")
    # A module of the user's may keep anything under that name.
    is_pefts = isinstance(found, dict) and all(
        hasattr(config, "peft_type") for config in found.values()
    )
    return found if is_pefts else None


def accelerator_divides_loss() -> bool:
    """Returns whether Trainer gives Accelerate its accumulation steps, to divide the loss by.

    That makes the gradients of these releases smaller than those of any other. It cannot be read
    off a trainer, whose script may well have left the accumulation at 1.
    """
    return _is_at_least("5.2") and not _is_at_least("5.5.4")


# torchmetrics


def stop_syncing(metric: Any) -> None:
    """Has `compute` work from this process's state as it is now."""
    metric.sync_on_compute = False
    metric._to_sync = False
    forget_result(metric)


def forget_result(metric: Any) -> None:
    """Drops what `compute` has cached."""
    metric._computed = None


def states_of_metric(metric: Any) -> dict[str, tuple[Any, Any]]:
    """Returns each state's default and its reduction over the ranks, by name."""
    return {name: (default, metric._reductions[name]) for name, default in metric._defaults.items()}


def is_persistent(metric: Any) -> bool:
    """Returns whether all of its states are in its state dict."""
    return bool(metric._persistent) and all(metric._persistent.values())


def counters_of_metric(metric: Any) -> dict[str, Any]:
    """Returns what it counts outside its states, such as its updates or a wrapper's extremes."""
    counters = {}
    for name, value in vars(metric).items():
        is_private = name.startswith("_")
        is_counter = type(value) is int if is_private else getattr(value, "ndim", None) == 0
        if is_counter and name not in metric._defaults:
            counters[name] = value
    return counters


def updates_in(counters: dict[str, Any]) -> int:
    """Returns the `update_count` among a metric's counters."""
    return int(counters["_update_count"])


def set_updates_in(counters: dict[str, Any], count: int) -> None:
    """Sets the `update_count` among a metric's counters."""
    counters["_update_count"] = count


def stop_grouping(module: "torch.nn.Module") -> None:
    """Keeps a `MetricCollection` from comparing its metrics' states, to share the equal ones."""
    if "_enable_compute_groups" in vars(module):
        vars(module)["_enable_compute_groups"] = False


# Models


def initialize_weights(model: Any, module: "torch.nn.Module") -> None:
    """Initializes one of the model's modules, as when the model is built."""
    model._init_weights(module)


def has_custom_loss(model: "torch.nn.Module") -> bool:
    """Returns whether the script has set `loss_function`."""
    return "_loss_function" in vars(model)


def attention_implementation(config: Any) -> str | None:
    """Returns the name of the attention function, such as `sdpa`."""
    name: str | None = config._attn_implementation
    return name


def set_attention_implementation(config: Any, name: str) -> None:
    """Sets it in this config alone. `set_attn_implementation` would change the masks too."""
    config._attn_implementation_internal = name


# Probes

Probe = Callable[[], object]


def _takes_first(path: str, parameter: str) -> Probe:
    """Probes a method whose first argument we read, and whose others we pass on."""

    def probe() -> None:
        names = list(inspect.signature(pkgutil.resolve_name(path)).parameters)
        if names[1] != parameter:
            raise TypeError(f"{path} takes {names[1]} first")

    return probe


def _calls(path: str, method: str) -> Probe:
    """Probes a method that the class must both have and call."""

    def probe() -> None:
        pkgutil.resolve_name(f"{path}.{method}")
        find_mention(path, method)

    return probe


def _since(release: str, probe: Probe) -> Probe:
    """Probes a name that earlier releases of transformers do without."""

    def probe_if_due() -> None:
        if _is_at_least(release):
            probe()

    return probe_if_due


def _if_installed(package: str, probes: versions.Probes) -> dict[str, Probe]:
    """Probes the names of a package that most scripts do without."""

    def run(probe: Probe) -> None:
        if importlib.util.find_spec(package):
            probe()

    return {name: functools.partial(run, probe) for name, probe in probes.items()}


_TRAINER = "transformers:Trainer"
# The public ones too, since the result would be wrong if the loop stopped using one.
_TRAINER_METHODS = (
    "_get_output_dir",
    "_inner_training_loop",
    "_load_best_model",
    "_load_rng_state",
    "_maybe_log_save_evaluate",
    "_push_from_checkpoint",
    "_save_checkpoint",
    "evaluation_loop",
    "get_batch_samples",
    "get_tp_size",
    "get_train_dataloader",
    "prediction_step",
    "set_initial_training_values",
    "training_step",
)
_TRAINER_ATTRIBUTES = (
    "_globalstep_last_logged",
    "_total_loss_scalar",
    "current_flos",
    "current_gradient_accumulation_steps",
)

TRANSFORMERS_PROBES = {
    **{f"transformers.Trainer.{name}": _calls(_TRAINER, name) for name in _TRAINER_METHODS},
    **mentions(_TRAINER, *_TRAINER_ATTRIBUTES),
    "transformers.Trainer._maybe_log_save_evaluate(tr_loss)": _takes_first(
        f"{_TRAINER}._maybe_log_save_evaluate", "tr_loss"
    ),
    "transformers.Trainer._run_epoch": _since("5.3", _calls(_TRAINER, "_run_epoch")),
    "transformers.Trainer._initial_global_step": _since(
        "5.20", functools.partial(find_mention, _TRAINER, "_initial_global_step")
    ),
    "transformers.Trainer._tr_loss": _since(
        "5.27", functools.partial(find_mention, _TRAINER, "_tr_loss")
    ),
    "CallbackHandler.call_event": _calls(
        "transformers.trainer_callback:CallbackHandler", "call_event"
    ),
    **attributes("transformers.trainer_callback", "ExportableState"),
}
ACCELERATE_PROBES = {
    **mentions("accelerate:Accelerator", "_is_accelerate_prepared", "_optimizers"),
    **attributes("accelerate.optimizer", "AcceleratedOptimizer"),
    **attributes("accelerate.data_loader", "DataLoaderStateMixin", "SeedableRandomSampler"),
    **attributes("accelerate.data_loader", "DataLoaderAdapter"),
}
PEFT_PROBES = {**mentions("peft:PeftModel", "_peft_config")}
MODEL_PROBES = {
    **attributes("transformers:PreTrainedModel", "_init_weights"),
    **mentions("transformers:PreTrainedModel", "_loss_function", "_attn_implementation_internal"),
    **attributes("transformers:PretrainedConfig", "_attn_implementation"),
    **attributes("transformers.modeling_utils", "ALL_ATTENTION_FUNCTIONS"),
}
METRIC_PROBES = _if_installed(
    "torchmetrics",
    {
        **mentions("torchmetrics:Metric", "_computed", "_to_sync", "_update_count"),
        **mentions("torchmetrics:Metric", "_defaults", "_persistent", "_reductions"),
        **mentions("torchmetrics:MetricCollection", "_enable_compute_groups"),
    },
)
PANDAS_PROBES = _if_installed("pandas", mentions("pandas:Index", PANDAS_CACHE))
PROBES = (
    TRANSFORMERS_PROBES
    | ACCELERATE_PROBES
    | PEFT_PROBES
    | MODEL_PROBES
    | METRIC_PROBES
    | PANDAS_PROBES
)


def problem_with_sharding_models() -> str | None:
    """Returns why the installed transformers' models cannot be sharded, or None."""
    feature = "elastic.parallelize with tp, sp, pp or ep"
    return versions.TRANSFORMERS.problem(_installed("transformers"), feature, MODEL_PROBES)


@functools.cache
def problem_with_metrics() -> str | None:
    """Returns why the installed torchmetrics' metrics cannot be saved, or None."""
    return versions.TORCHMETRICS.problem(_installed("torchmetrics"), "job.steps", METRIC_PROBES)


def problem_with_attaching(*, with_peft: bool) -> str | None:
    """Returns why `elastic.attach` cannot run on what is installed, or None."""
    needs: list[tuple[versions.Requirement, versions.Probes]] = [
        (versions.TORCH, {}),
        (versions.TRANSFORMERS, TRANSFORMERS_PROBES),
        (versions.ACCELERATE, ACCELERATE_PROBES),
    ]
    if with_peft:
        needs.append((versions.PEFT, PEFT_PROBES))
    for requirement, probes in needs:
        installed = _installed(requirement.package)
        found = requirement.problem(installed, "elastic.attach", probes)
        if found:
            return found
    return None


def _is_at_least(release: str) -> bool:
    return versions.is_at_least(_installed("transformers"), release)


def _installed(package: str) -> str:
    return str(importlib.import_module(package).__version__)
