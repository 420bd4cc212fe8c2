"""What `elastic.attach` mixes into a `Trainer`, whose own loop goes on doing the training.

A step of `job.steps` lasts from one fetch of batches to the next, so a snapshot is of a Trainer
that has logged, evaluated and saved all that it had to for that step.
"""

import contextlib
import functools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel as DDP
from transformers import TrainerCallback

from elastic.frameworks.hugging_face import refusals
from elastic.frameworks.hugging_face.epochs import Epochs, changed
from elastic.frameworks.hugging_face.folders import STATE_FILE, Folders
from elastic.frameworks.hugging_face.record import Record, state_of
from elastic.frameworks.hugging_face.run import Run
from elastic.runtime.errors import TrainingError
from elastic.runtime.job import Job, init

# To a type checker it has whatever the user's class has.
if TYPE_CHECKING:
    _Trainer = Any
else:
    _Trainer = object

# Models whose train() a restart has skipped, and which no later one has restored.
_UNTRAINED = weakref.WeakSet[torch.nn.Module]()


def mix_into(trainer: Any, global_batch: int | None) -> None:
    if isinstance(trainer, Attached):
        raise TrainingError("this Trainer is attached already. Call elastic.attach once.")
    refusals.check_library()
    refusals.check_class(type(trainer))
    refusals.check_settings(trainer)
    global_batch = refusals.check_global_batch(trainer, global_batch)
    job = init(framework="torch", device=trainer.args.device)
    refusals.check_job(trainer, job)
    trainer.__class__ = _subclass(trainer.__class__)
    trainer._elastic_job, trainer._elastic_global_batch = job, global_batch
    # First, so that the others see what it puts right.
    trainer.callback_handler.callbacks.insert(0, ElasticCallback(trainer))


@functools.cache
def _subclass(kind: type) -> type:
    return type(kind.__name__, (Attached, kind), {"__module__": kind.__module__})


class ElasticCallback(TrainerCallback):
    def __init__(self, trainer: "Attached") -> None:
        self._trainer = trainer

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._trainer._elastic_run.record.begin()

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        state.epoch = self._trainer._elastic_run.epochs.epoch_after(state.global_step)


class Attached(_Trainer):  # type: ignore[misc]
    _elastic_job: Job
    _elastic_global_batch: int
    _elastic_run: Run
    _elastic_stage: str | None = None

    # Starting

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *more: Any, **keywords: Any
    ) -> Any:
        if trial is not None:
            raise refusals.refuse("hyperparameter_search", "Run each trial as a job of its own")
        refusals.check_settings(self)
        folders = Folders(self.args.output_dir, self._elastic_job)
        self._elastic_run = run = Run(self._elastic_job, folders)
        checkpoint = run.choose_checkpoint(resume_from_checkpoint)
        args = self.args
        # The run sets both, for this number of workers and this place in the training.
        given = {
            "gradient_accumulation_steps": args.gradient_accumulation_steps,
            "eval_on_start": args.eval_on_start,
        }
        with changed(args, **given), contextlib.closing(run):
            return super().train(checkpoint, None, *more, **keywords)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        run = self._elastic_run
        run.loader = dataloader
        run.epochs = Epochs(self._elastic_job.mesh, self, dataloader, self._elastic_global_batch)
        args.gradient_accumulation_steps = run.epochs.rounds
        return super().set_initial_training_values(args, run.epochs)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._elastic_global_batch

    def _init_training_state(
        self, max_steps: int, per_epoch: int, epochs: int, checkpoint: str | None, trial: None
    ) -> tuple[int, int]:
        """Returns where to go on, so it restores the state, and so it must prepare that first."""
        super()._init_training_state(max_steps, per_epoch, epochs, checkpoint, trial)
        run = self._elastic_run
        self._undo_evaluation()
        run.prepared = super()._prepare_for_training(max_steps, run.loader, checkpoint)
        record = Record(self, self._elastic_job)
        has_steps = run.begin(max_steps, state_of(self, record), record)
        if record.was_restored:
            self.args.eval_on_start = False
        if has_steps or record.was_restored or self.state.global_step >= max_steps:
            _UNTRAINED.difference_update(self.model.modules())
        else:
            _UNTRAINED.add(self.model)
        epoch, step = divmod(self.state.global_step, per_epoch)
        return (epoch, step * run.epochs.rounds) if has_steps else (epochs, 0)

    def _undo_evaluation(self: Any) -> None:
        """Accelerate gives no DDP to a model that has been evaluated, so each rank trains alone."""
        is_wrapped = any(isinstance(it, DDP) for it in self.model_wrapped.modules())
        if getattr(self.model, "_is_accelerate_prepared", False) and not is_wrapped:
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
            self.model._is_accelerate_prepared, self.model_wrapped = False, self.model

    def _prepare_for_training(self, *_: Any) -> Any:
        return self._elastic_run.prepared

    # The loop

    def _run_epoch(self, **keywords: Any) -> None:
        # It starts in the middle only if it is given a checkpoint, from which it reads nothing.
        keywords |= {"train_dataloader": (), "resume_from_checkpoint": ""}
        # It would cut the last step short, which after a skip may be a whole one.
        epochs = self._elastic_run.epochs
        super()._run_epoch(**keywords | {"steps_in_epoch": epochs.steps_in_epoch * epochs.rounds})
        if self.control.should_epoch_stop and not self.control.should_training_stop:
            raise refusals.refuse(
                "a callback that sets should_epoch_stop, since a step's number says its samples",
                "Use should_training_stop, or a smaller dataset",
            )

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Each micro-batch has a seed of its own."""

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        loaded = self._elastic_run.next_batches()
        # A rank with only fillers must still learn whether there is something to count.
        counted = [batch for batch, of in loaded if not of.is_filler] or [loaded[0].batch]
        with self._as_one_process():
            batches, items = super().get_batch_samples(iter(counted), len(counted), device)
        if items is not None and self._elastic_job.world_size > 1:
            items = torch.as_tensor(items, device=device) * (not loaded[0].of.is_filler)
            dist.all_reduce(items)
        return [*batches, *(batch for batch, _ in loaded[len(counted) :])], items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """The loss is what one process would have, so any `compute_loss` works on any size."""
        run = self._elastic_run
        with (
            run.micro_batch(self.accelerator, model) as weight,
            self._as_one_process(),
            changed(self, current_gradient_accumulation_steps=run.micro_batches),
        ):
            return super().training_step(model, inputs, num_items_in_batch) * weight

    def floating_point_ops(self, inputs: Any) -> Any:
        is_filler = self.is_in_train and self._elastic_run.is_filler
        return 0 if is_filler else super().floating_point_ops(inputs)

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self._elastic_run.is_filler:
            inputs = {
                name: it[:0] for name, it in inputs.items() if torch.is_tensor(it) and it.ndim
            }
        super()._track_num_input_tokens(inputs)

    def _as_one_process(self) -> contextlib.AbstractContextManager[None]:
        steps = self._elastic_run.epochs.accumulation
        return changed(
            self.args, gradient_accumulation_steps=steps, average_tokens_across_devices=False
        )

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        # Or a batch's loss would depend on those that the other ranks have at the time.
        apart = changed(self.args, average_tokens_across_devices=False)
        with self._elastic_job.phase("evaluation"), apart:
            return super().evaluate(*arguments, **keywords)

    def _finalize_training(self, trial: None, num_train_samples: int, start_time: float) -> Any:
        run = self._elastic_run
        run.end(is_finished=self.state.global_step >= self.state.max_steps)
        if best := self.state.best_model_checkpoint:
            self._reach_best(best)
        began = start_time - run.record.earlier_seconds
        return super()._finalize_training(trial, num_train_samples, began)

    # After a train() that was skipped, each would overwrite what it wrote the first time.

    def save_model(self, *arguments: Any, **keywords: Any) -> None:
        if self._may_write("save_model"):
            super().save_model(*arguments, **keywords)

    def save_state(self, *arguments: Any, **keywords: Any) -> None:
        if self._may_write("save_state"):
            super().save_state(*arguments, **keywords)

    def save_metrics(self, *arguments: Any, **keywords: Any) -> None:
        if self._may_write("save_metrics"):
            super().save_metrics(*arguments, **keywords)

    def _may_write(self, method: str) -> bool:
        if (is_untrained := self.model in _UNTRAINED) and self._elastic_job.rank == 0:
            print(
                f"[elastic] {method}() writes nothing: the job had finished this train() before "
                "it restarted, so the model here is not the trained one",
                file=sys.stderr,
            )
        return not is_untrained

    # Trainer's own checkpoints

    def _save_checkpoint(self, model: Any, trial: None) -> None:
        args, state, folders = self.args, self.state, self._elastic_run.folders
        name = f"checkpoint-{state.global_step}"
        place, best = os.path.join(args.output_dir, name), state.best_model_checkpoint
        with self._elastic_job.phase("saving"):
            # Or it would push the good ones out, and be resumed from.
            if course := self._elastic_run.epochs.course:
                course.check_finite(state.global_step)
            with changed(self, _elastic_stage=str(folders.stage)):
                super()._save_checkpoint(model, trial)
            is_best = state.best_global_step == state.global_step
            state.best_model_checkpoint = best = place if is_best else best
            if args.should_save:
                if is_best:
                    state.save_to_json(str(folders.stage / name / STATE_FILE))
                folders.publish(name, best, args.save_total_limit)
            # Or another rank's `on_save` would not find it.
            self.accelerator.wait_for_everyone()
            if args.push_to_hub:
                self._push_from_checkpoint(place)

    def _get_output_dir(self, trial: Any) -> str:
        return self._elastic_stage or str(super()._get_output_dir(trial))

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if not self._elastic_stage:
            super()._push_from_checkpoint(checkpoint_folder)

    def _save_rng_state(self, output_dir: str) -> None:
        # On a disk of its own, another rank would leave a checkpoint with nothing else in it.
        if self.args.should_save:
            super()._save_rng_state(output_dir)

    def _reach_best(self, best: str) -> None:
        """With no shared disk it is on the node that was rank 0 at the time, if that is left."""
        job, folders = self._elastic_job, self._elastic_run.folders
        holders = folders.holders(best)
        if self.args.load_best_model_at_end and not holders:
            self._elastic_run.say(
                f"no node has {best} any more, so the model stays as it was after the last step"
            )
        elif self.args.load_best_model_at_end and len(holders) < job.world_size:
            if job.rank == holders[0]:
                self._load_best_model()
            folders.share_weights(self.model, holders[0])
        if job.rank not in holders:
            self.state.best_model_checkpoint = None
