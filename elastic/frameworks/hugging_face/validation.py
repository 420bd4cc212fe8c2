"""Refuses what an attached `Trainer` cannot do, and says what to do instead."""

import re
from collections.abc import Iterator
from typing import Any

import torch
import transformers

from elastic.errors import TrainingError, check_count
from elastic.formatting import count
from elastic.frameworks.hugging_face import _compat
from elastic.runtime.job import Job

# Those that would bypass us if a subclass replaced them.
_NOT_TO_OVERRIDE = ("get_train_dataloader", *_compat.LOOP_METHODS)
_QUANTISED_OPTIMIZER = re.compile(r"[48]_?bit|paged|bnb|lion")
_STEPS_IN_BACKWARD = re.compile(r"lomo|layerwise")
_UNATTACHED = "or leave elastic.attach out, and resume from Trainer's own checkpoints"


def refuse(what: str, fix: str) -> TrainingError:
    """Returns the error for something unsupported."""
    return TrainingError(f"elastic.attach does not support {what}. {fix}.")


def check_class(kind: type) -> None:
    """Refuses a subclass whose methods would bypass ours."""
    for name in _NOT_TO_OVERRIDE:
        if getattr(kind, name, None) is not getattr(transformers.Trainer, name, None):
            raise refuse(
                f"{kind.__name__}, which has its own {name}",
                f"Put the change in the dataset, the collator or _get_train_sampler, {_UNATTACHED}",
            )


def check_settings(trainer: Any) -> None:
    """Refuses an unsupported argument, model or dataset."""
    for what, fix in _unsupported(trainer):
        raise refuse(what, fix)


def check_global_batch(trainer: Any, global_batch: int | None) -> int:
    """Returns `global_batch`, or refuses one that is missing or no multiple of a batch."""
    args = trainer.args
    micro_batch = args.train_batch_size
    rounds = args.gradient_accumulation_steps
    if global_batch is None:
        raise TrainingError(
            "elastic.attach needs global_batch=, the samples in a step on any number of workers. "
            f"Trainer would take {micro_batch * rounds} for each worker, so for the batch of "
            f"{count(args.world_size, 'worker')} write "
            f"elastic.attach(trainer, global_batch={micro_batch * rounds * args.world_size})."
        )
    check_count("global_batch", global_batch)
    if global_batch % micro_batch:
        raise TrainingError(
            f"global_batch={global_batch} is no multiple of per_device_train_batch_size="
            f"{micro_batch}. Change one of them."
        )
    return global_batch


def check_job(trainer: Any, job: Job) -> None:
    """Refuses a mesh beyond `dp`, and a Trainer that has not found the other workers."""
    if job.mesh.dp != job.world_size or job.mesh.ep > 1:
        raise refuse(f"the mesh {job.mesh}", "Leave --mesh out, or use job.steps for that mesh")
    if trainer.args.world_size != job.world_size:
        raise TrainingError(
            f"the job has {count(job.world_size, 'worker')}, but Trainer has found "
            f"{trainer.args.world_size}, so each would train alone. On CPUs, give "
            "TrainingArguments use_cpu=True."
        )


def check_optimizer(trainer: Any) -> None:
    """Refuses an optimizer with parameters outside the model."""
    own = set(trainer.model.parameters())
    for group in trainer.optimizer.param_groups:
        for parameter in group["params"]:
            if parameter not in own:
                raise refuse(
                    f"an optimizer with a parameter of shape {list(parameter.shape)} that is not "
                    "the model's, since each worker would train its own",
                    "Make it or its module an attribute of the model, and use it in forward",
                )


def _unsupported(trainer: Any) -> Iterator[tuple[str, str]]:
    """Yields each problem with its fix. Options of only some releases are read with `getattr`."""
    args = trainer.args
    model = trainer.model
    sharding = "For sharded state use job.steps with elastic.ShardedOptimizer"
    if trainer.is_deepspeed_enabled or args.deepspeed:
        yield "DeepSpeed", f"{sharding}, {_UNATTACHED}"
    if trainer.is_fsdp_enabled or args.fsdp:
        yield "FSDP in Trainer", f"{sharding}, {_UNATTACHED}"
    if (
        args.parallelism_config
        or trainer.get_tp_size() > 1
        or getattr(trainer, "is_distributed_loading_by_transformers", False)
        or trainer.is_model_parallel
    ):
        yield (
            "a model that is spread over devices by parallelism_config, tp_plan or device_map",
            "Load it whole, or use job.steps with elastic.parallelize",
        )
    if _is_quantised(model):
        yield (
            "quantised models, as in QLoRA",
            f"Load the model with no quantization_config, such as in bfloat16, {_UNATTACHED}",
        )
    optim = getattr(args.optim, "value", args.optim)
    if _QUANTISED_OPTIMIZER.search(optim):
        yield f"optim={optim!r}, whose state is quantised or paged", 'Use optim="adamw_torch"'
    if _STEPS_IN_BACKWARD.search(optim):
        yield f"optim={optim!r}, which steps during backward", 'Use optim="adamw_torch"'
    dataset = trainer.train_dataset
    if dataset is not None and (
        isinstance(dataset, torch.utils.data.IterableDataset) or not hasattr(dataset, "__len__")
    ):
        yield (
            f"an iterable train_dataset, such as this {type(dataset).__name__}",
            "Give one that has a length and is indexed, or train on the stream with job.steps",
        )
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        yield (
            'train_sampling_strategy="batch_rebalance", whose batches depend on the job\'s size',
            'Use "group_by_length"',
        )
    if args.accelerator_config.split_batches or args.accelerator_config.dispatch_batches:
        yield "split_batches or dispatch_batches", "Take it out of accelerator_config"
    if args.auto_find_batch_size:
        yield "auto_find_batch_size", "Set per_device_train_batch_size"
    if args.ignore_data_skip:
        yield "ignore_data_skip", "Leave it out: resuming reads no data that it skips"
    if getattr(args, "enable_jit_checkpoint", False):
        yield "enable_jit_checkpoint", "Leave it out: with --checkpoint-dir, SIGTERM writes one"
    if getattr(args, "use_legacy_prediction_loop", False):
        yield "use_legacy_prediction_loop, whose results depend on the job's size", "Leave it out"
    if getattr(args, "past_index", -1) >= 0:
        yield "past_index, by which each micro-batch depends on the one before", "Leave it out"
    if getattr(args, "half_precision_backend", None) == "apex":
        yield 'half_precision_backend="apex"', 'Use "auto"'
    if getattr(args, "include_tokens_per_second", False):
        yield "include_tokens_per_second", "Use include_num_input_tokens_seen, which logs the rate"


def _is_quantised(model: torch.nn.Module) -> bool:
    marks = ("hf_quantizer", "quantization_method", "is_loaded_in_8bit", "is_loaded_in_4bit")
    libraries = ("bitsandbytes.", "torchao.", "torch.ao.nn.")
    return any(
        any(vars(module).get(mark) for mark in marks)
        or any(
            type(part).__module__.startswith(libraries)
            for part in (module, *module.parameters(recurse=False))
        )
        for module in model.modules()
    )
