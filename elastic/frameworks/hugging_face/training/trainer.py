"""Mixes our methods into a `Trainer`, whose own loop goes on doing the training.

These are the methods that the loop calls on every release. `TrainSession` says how they steer it.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from transformers import Trainer

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat, validation
from elastic.frameworks.hugging_face.patching import patched
from elastic.frameworks.hugging_face.script_state.counters import Counters
from elastic.frameworks.hugging_face.training import one_process
from elastic.frameworks.hugging_face.training.batches import ElasticBatches, LoaderView
from elastic.frameworks.hugging_face.training.checkpoint_dirs import (
    STATE_FILE,
    TrainerCheckpointDirs,
)
from elastic.frameworks.hugging_face.training.distributed import has_ddp, host_group
from elastic.frameworks.hugging_face.training.evaluation import (
    CustomEvaluation,
    SharedEvaluation,
    remember_whole_loaders,
)
from elastic.frameworks.hugging_face.training.session import TrainSession
from elastic.frameworks.hugging_face.training.trackers import TrackerRuns
from elastic.frameworks.torch import devices
from elastic.runtime.job import Job, init


def mix_into(trainer: Any, global_batch: int | None) -> None:
    """Checks the trainer, joins the job, and changes the trainer's class in place."""
    if isinstance(trainer, ElasticTrainerMixin):
        raise TrainingError("this Trainer is attached already. Call elastic.attach once.")
    validation.check_class(type(trainer))
    validation.check_settings(trainer)
    global_batch = validation.check_global_batch(trainer, global_batch)
    job = init(framework="torch", device=_chosen_device(trainer.args))
    validation.check_job(trainer, job)
    if job.world_size > 1:
        # Ranks wait there for rank 0's callbacks.
        host_group(job).timeout = trainer.args.ddp_timeout
    trainer.__class__ = _subclass(trainer.__class__)
    trainer._elastic_job = job
    trainer._elastic_global_batch = global_batch
    trainer._elastic_counters = Counters(trainer, job.world_size)
    trainer._elastic_log_context = contextlib.ExitStack()
    trainer._elastic_custom_evaluation = CustomEvaluation(trainer, job)
    remember_whole_loaders(trainer.accelerator)
    if job.rank == 0:
        trainer.callback_handler.call_event = TrackerRuns(trainer.callback_handler, job)


def _chosen_device(args: Any) -> Any:
    """Returns Trainer's device, or None if it has taken the CPU only because it found no other."""
    has_fallen_back = args.device.type == "cpu" and not args.use_cpu and devices.why_no_device()
    return None if has_fallen_back else args.device


@functools.cache
def _subclass(kind: type) -> type:
    """Puts our mixin before the script's class, and `_InnermostMethods` just before Trainer."""
    inner = (_InnermostMethods,) if kind is Trainer else (kind, _InnermostMethods)
    return type(kind.__name__, (ElasticTrainerMixin, *inner), {"__module__": kind.__module__})


class _InnermostMethods(Trainer):
    """What runs after a subclass's overrides, when they call `super()`."""

    _elastic_job: Job
    _elastic_counters: Counters
    _elastic_log_context: contextlib.ExitStack
    _elastic_session: TrainSession | None

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """Starts the loop. A subclass may have chosen another checkpoint, or be looping again."""
        if self._elastic_session:
            resume_from_checkpoint = self._elastic_session.start_loop(resume_from_checkpoint)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        if prediction_loss_only is None:
            prediction_loss_only = self.args.prediction_loss_only
        shared: Any = SharedEvaluation(
            trainer=self, job=self._elastic_job, counters=self._elastic_counters, loader=dataloader
        )
        # A loop of the subclass's own may have come first.
        with (
            one_process.allowing_torch_collectives(),
            shared.running(prediction_loss_only, ignore_keys),
        ):
            return super().evaluation_loop(
                shared,
                description=description,
                prediction_loss_only=prediction_loss_only,
                ignore_keys=ignore_keys,
                metric_key_prefix=metric_key_prefix,
            )

    def log(self, *args: Any, **kwargs: Any) -> None:
        """Stops showing one process, so that callbacks see the job as it is."""
        self._elastic_log_context.close()
        super().log(*args, **kwargs)


class ElasticTrainerMixin(_compat.PrivateHooks):
    """What runs before a subclass's overrides. Its names must not clash with the script's."""

    _elastic_job: Job
    _elastic_global_batch: int
    _elastic_counters: Counters
    _elastic_log_context: contextlib.ExitStack
    _elastic_custom_evaluation: CustomEvaluation
    # While `train` runs. Outside it, the loop's methods are Trainer's own.
    _elastic_session: TrainSession | None = None

    # Starting

    def train(
        self, resume_from_checkpoint: Any = None, trial: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """Runs Trainer's loop under a `TrainSession`."""
        if trial is not None:
            raise validation.refuse("hyperparameter_search", "Run each trial as a job of its own")
        validation.check_settings(self)
        session = TrainSession(self, self._elastic_job, self._elastic_counters)
        with session.running(resume_from_checkpoint), patched(self, _elastic_session=session):
            return super().train(session.checkpoint, None, *args, **kwargs)

    def get_train_dataloader(self) -> Any:
        """Gives the loop a loader with the job's length, and any later caller Trainer's own."""
        if not self._elastic_session or self._elastic_session.is_planned:
            return super().get_train_dataloader()
        accumulation = self._elastic_global_batch // self.args.train_batch_size
        # The loader of a plain Trainer in one process, before Accelerate shards it.
        with (
            patched(self.args, gradient_accumulation_steps=accumulation),
            patched(self.accelerator, prepare=lambda loader: loader),
        ):
            whole = super().get_train_dataloader()
        batches = ElasticBatches(
            self._elastic_job.mesh,
            trainer=self,
            loader=whole,
            global_batch=self._elastic_global_batch,
        )
        self.args.gradient_accumulation_steps = batches.rounds
        return LoaderView(super().get_train_dataloader(), batches)

    def get_total_train_batch_size(self, args: Any) -> int:
        return self._elastic_global_batch

    def set_initial_training_values(self, args: Any, dataloader: Any, *more: Any) -> Any:
        """Plans the epochs, just before Trainer wraps the model and loads its own checkpoint."""
        values = super().set_initial_training_values(args, dataloader, *more)
        session = self._elastic_session
        if not session:
            return values
        self._elastic_undo_evaluation()
        epochs, *rest = values
        return session.plan(dataloader.elastic_batches, epochs), *rest

    def _elastic_undo_evaluation(self: Any) -> None:
        """Unprepares an evaluated model, which Accelerate would not wrap in DDP."""
        if _compat.is_prepared(self.model) and not has_ddp(self.model_wrapped):
            self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
            _compat.mark_unprepared(self.model)
            self.model_wrapped = self.model

    # The loop

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        """Returns the job's next step, and the number of items in its global batch."""
        session = self._elastic_session
        if not session:
            return super().get_batch_samples(epoch_iterator, num_batches, device)  # type: ignore[no-any-return]
        loaded = session.next_step()
        if not loaded:
            return [], None
        real = [batch for batch, spec in loaded if not spec.is_padding]
        # A rank with only padding must still learn whether there is something to count.
        counted = real or [loaded[0].batch]
        with session.as_one_process():
            batches, items = super().get_batch_samples(iter(counted), len(counted), device)
        if len(batches) != len(counted):
            raise validation.refuse(
                "a get_batch_samples that adds or drops batches", "Do that in the dataset"
            )
        if items is not None and self._elastic_job.world_size > 1:
            # A copy, since the sum is made in place.
            items = torch.as_tensor(items, device=device).clone()
            if not real:
                items.zero_()
            dist.all_reduce(items)
        padding = [batch for batch, _ in loaded[len(counted) :]]
        return session.fill_slots([*batches, *padding]), items

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """Runs a micro-batch as one process would, so any `compute_loss` works on any size."""
        step = super().training_step
        session = self._elastic_session
        if not session:
            return step(model, inputs, num_items_in_batch)
        return session.run_slot(model, inputs, lambda batch: step(model, batch, num_items_in_batch))

    def floating_point_ops(self, inputs: Any) -> Any:
        """Counts none for padding or an idle slot."""
        session = self._elastic_session
        return 0 if session and not session.slot_has_samples else super().floating_point_ops(inputs)

    def _elastic_log_save_evaluate(self, loss: torch.Tensor, proceed: Callable[[], None]) -> None:
        if self._elastic_session:
            self._elastic_session.log_save_evaluate(loss, proceed)
        else:
            proceed()

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs with the whole job's speeds, and with no gathering of what is merged already."""
        session = self._elastic_session
        if session and session.snapshot.was_restored:
            # Given it, Trainer would work the speeds out again.
            start_time = kwargs.pop("start_time", None)
            if args:
                start_time = args[0]
                args = (None, *args[1:])
            session.snapshot.correct_speeds(logs, start_time)
        with self._elastic_log_context as context:
            # A subclass's `log` would add up over the ranks what each of them has whole.
            if self._elastic_counters.has_merged:
                context.enter_context(one_process.gathering_nothing(self))
                context.enter_context(one_process.refusing_torch_collectives("a subclass's log"))
            super().log(logs, *args, **kwargs)

    def evaluate(self, *args: Any, **kwargs: Any) -> Any:
        with self._elastic_job.phase("evaluation"), self._elastic_custom_evaluation.evaluating():
            return super().evaluate(*args, **kwargs)

    def predict(self, *args: Any, **kwargs: Any) -> Any:
        with self._elastic_custom_evaluation.evaluating():
            return super().predict(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        with self._elastic_custom_evaluation.evaluating():
            return super().evaluation_loop(*args, **kwargs)

    # Trainer's own checkpoints

    def _elastic_save_checkpoint(self, write_into: Callable[[str], None]) -> None:
        """Has Trainer write `checkpoint-N` aside, and then moves it into place."""
        args = self.args
        state = self.state
        dirs = TrainerCheckpointDirs(args.output_dir, self._elastic_job)
        name = f"checkpoint-{state.global_step}"
        target = os.path.join(args.output_dir, name)
        is_best = state.best_global_step == state.global_step
        best = target if is_best else state.best_model_checkpoint
        with self._elastic_job.phase("saving"):
            # Or it would push the good ones out, and be resumed from.
            if self._elastic_session:
                self._elastic_session.check_finite()
            if args.should_save:
                stage = dirs.make_stage()
                write_into(str(stage))
            else:
                # Its generators alone would make half a checkpoint on a disk of its own.
                with tempfile.TemporaryDirectory() as discarded:
                    write_into(discarded)
            state.best_model_checkpoint = best
            if args.should_save:
                if is_best:
                    state.save_to_json(str(stage / name / STATE_FILE))
                dirs.publish(stage / name, best, args.save_total_limit)
            # Or another rank's `on_save` would not find it.
            self.accelerator.wait_for_everyone()
            if args.push_to_hub:
                _compat.push_checkpoint(self, target)
