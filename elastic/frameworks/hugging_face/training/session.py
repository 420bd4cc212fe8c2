"""Runs one call of `Trainer.train` as a loop of `job.steps`, which Trainer's own loop advances.

Trainer's loop is never told where the job has got to, since each release keeps that elsewhere. It
starts at the top of an epoch, and we steer it through what all releases have:

- The state is restored at `on_train_begin`, when the model and the optimizer are ready.
- Each `get_batch_samples` gives the job's next step, whatever the loop has counted.
- `should_epoch_stop` and `should_training_stop` end an epoch and the training where the job does.
- The loop finds a step's end by counting calls of `training_step`, which we call slots. So each
  step has the same number. Those that a short step does not need come first, and are idle.

A step of `job.steps` lasts from one fetch of batches to the next, so a snapshot is of a Trainer
that has logged, evaluated and saved all that it had to for that step.
"""

import contextlib
import copy
import functools
import itertools
import logging
import os
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from transformers import EarlyStoppingCallback, TrainerControl, TrainerState, TrainingArguments

from elastic.errors import TrainingError
from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.hugging_face.patching import patched
from elastic.frameworks.hugging_face.script_state.counters import Changes, Counters
from elastic.frameworks.hugging_face.training import one_process
from elastic.frameworks.hugging_face.training.batches import ElasticBatches
from elastic.frameworks.hugging_face.training.buffers import ModelBuffers
from elastic.frameworks.hugging_face.training.checkpoint_dirs import (
    STATE_FILE,
    ResumeFrom,
    TrainerCheckpointDirs,
    let_torch_load_onto_numbered_cpus,
)
from elastic.frameworks.hugging_face.training.distributed import (
    from_all_ranks,
    frozen_in_ddp,
    has_ddp,
    sum_thawed_gradients,
)
from elastic.frameworks.hugging_face.training.snapshot import TrainerSnapshot, state_of
from elastic.frameworks.hugging_face.validation import check_optimizer, refuse
from elastic.runtime.data.sampler import LoadedMicroBatch
from elastic.runtime.job import Job
from elastic.runtime.review.batch_norms import RunningStatistics

logger = logging.getLogger(__name__)


class TrainSession:
    """Steers Trainer's loop for the length of one `train`."""

    # Set by `plan`.
    _batches: ElasticBatches
    _epochs: int
    # Set when the training begins.
    _buffers: ModelBuffers
    _statistics: RunningStatistics
    _frozen: list[torch.nn.Parameter]

    def __init__(self, trainer: Any, job: Job, counters: Counters) -> None:
        self._trainer = trainer
        self._job = job
        self._counters = counters
        self._dirs = TrainerCheckpointDirs(trainer.args.output_dir, job)
        self._accelerator_divides_loss = _compat.accelerator_divides_loss()
        self.snapshot = TrainerSnapshot(trainer, job)
        # Trainer's own, which it loads first. Whatever `job.steps` has kept is loaded over it.
        self.checkpoint: str | None = None
        # Why the one asked for cannot be used. It matters only if the job has no state.
        self._unreadable: str | None = None
        # Whether the loop has its loader. Anyone who asks for one after that gets Trainer's own.
        self.is_planned = False
        self._steps: Any = None
        self._has_steps = False
        self._has_stepped = False
        # What is left of the current step, and what is running. None is an idle slot.
        self._slots = deque[LoadedMicroBatch | None]()
        self._slot: LoadedMicroBatch | None = None
        # How each of this rank's micro-batches in the step has changed counters.
        self._changes: list[Changes] = []
        self._is_epoch_complete = False
        self._is_between_epochs = False
        self._muted_warnings = contextlib.ExitStack()

    # Starting

    @contextlib.contextmanager
    def running(self, resume_from_checkpoint: ResumeFrom) -> Iterator[None]:
        """Takes over the callbacks' events, and afterwards gives the trainer back as it was."""
        # What Trainer does to the model from here on prepares this loop.
        self._job._loops.stop_watching()
        self._dirs.remove_stages()
        self._choose_checkpoint(resume_from_checkpoint)
        args = self._trainer.args
        handler = self._trainer.callback_handler
        changing = ("gradient_accumulation_steps", "eval_on_start", "ignore_data_skip")
        with (
            patched(args, **{name: getattr(args, name) for name in changing}),
            patched(handler, call_event=functools.partial(self._on_event, handler.call_event)),
            self._muted_warnings,
        ):
            try:
                yield
            finally:
                if self._steps is not None:
                    self._steps.close()

    def start_loop(self, resume_from_checkpoint: ResumeFrom) -> str | None:
        """Returns the checkpoint to give to Trainer's own `train`, which is about to run."""
        self.is_planned = False
        # Only a subclass's `train` can have changed it, and then perhaps on some ranks only.
        if any(from_all_ranks(self._job, resume_from_checkpoint != self.checkpoint)):
            self._choose_checkpoint(resume_from_checkpoint)
        return self.checkpoint

    def _choose_checkpoint(self, asked: ResumeFrom) -> None:
        """Sets `checkpoint` if every rank can read the one asked for, or else notes why not."""
        self.checkpoint = None
        checkpoint = self._dirs.agree_on(asked)
        if checkpoint is None:
            return
        holders = self._dirs.ranks_with(checkpoint)
        logger.debug("Trainer's checkpoint %s is on ranks %s", checkpoint, holders)
        if len(holders) == self._job.world_size:
            self.checkpoint = checkpoint
            let_torch_load_onto_numbered_cpus()
        elif holders:
            lacking = next(rank for rank in range(self._job.world_size) if rank not in holders)
            self._unreadable = (
                f"rank {holders[0]} has {checkpoint}, and rank {lacking} has not. Copy it to every "
                "node, or name an output_dir that all nodes share."
            )
        else:
            self._unreadable = f"{checkpoint} is no whole checkpoint of Trainer's. Name another."

    def plan(self, batches: ElasticBatches, epochs: int) -> int:
        """Returns the epoch up to which Trainer's loop is to count."""
        self._batches = batches
        self._epochs = epochs
        self.is_planned = True
        if not self.checkpoint:
            return epochs
        # The loop starts where its checkpoint is, and the job may be further back. So it is made
        # to start at the top of that epoch, with enough epochs ahead for the whole training.
        self._trainer.args.ignore_data_skip = True
        saved = TrainerState.load_from_json(os.path.join(self.checkpoint, STATE_FILE))
        return epochs + int(saved.global_step) // batches.steps_in_epoch

    def _restore(self) -> None:
        """Starts `job.steps`, which loads whatever state the job has."""
        trainer = self._trainer
        state = self._trainer.state
        trainer.args.ignore_data_skip = False
        state.num_train_epochs = self._epochs
        # A subclass's `train` may run the loop more than once.
        self.snapshot = TrainerSnapshot(trainer, self._job)
        self._has_stepped = False
        self._counters.find_variables()
        mesh = self._job.mesh
        self._buffers = ModelBuffers(trainer.model, mesh)
        self._statistics = mesh.backend.loop_norms(mesh, {"model": trainer.model}).statistics
        self._statistics.begin()
        self._frozen = frozen_in_ddp(trainer.model_wrapped)
        check_optimizer(trainer)
        kept = state_of(trainer, self.snapshot)
        # Trainer reduces its own gradients.
        mesh.plan_gradients(None, [])
        self._steps = self._job.steps(state.max_steps, kept, dataset=self._batches)
        self._has_steps = next(self._steps, None) is not None
        self.snapshot.start_clock()
        was_restored = self.snapshot.was_restored
        logger.debug("train() begins at step %d, restored: %s", state.global_step, was_restored)
        if self._unreadable and self._has_steps and not was_restored:
            raise TrainingError(f"cannot resume: {self._unreadable}")
        if was_restored:
            trainer.args.eval_on_start = False
        if self._has_steps:
            self.snapshot.last_weights.restore()

    # Events

    def _on_event(
        self,
        call_callbacks: Callable[..., TrainerControl],
        event: str,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **kwargs: Any,
    ) -> TrainerControl:
        """Stands in for `CallbackHandler.call_event`, to act before and after all callbacks."""
        match event:
            case "on_train_begin":
                self._restore()
            case "on_epoch_begin" | "on_epoch_end" if not self._has_steps:
                self._skip_epoch(event, control)
                return control
            case "on_epoch_begin":
                self._is_epoch_complete = False
                self._is_between_epochs = False
                if self._has_stepped:
                    self._batches.data_changes.check_functions()
                else:
                    self._repeat_replacements(
                        lambda: call_callbacks(event, args, state, copy.copy(control), **kwargs)
                    )
                    if self.snapshot.was_epoch_over:
                        # This event is new, so what it sets outranks what was saved.
                        self.snapshot.attributes.restore_epoch_start()
            case "on_substep_end" if self._slot is None:
                return control
            case "on_step_end":
                state.epoch = self._batches.epoch_after(state.global_step)
            case "on_epoch_end":
                self._end_epoch(control)

        with contextlib.ExitStack() as stack:
            if not self._has_stepped and self.snapshot.has_effects_of(event):
                stack.enter_context(self.snapshot.undoing_changes(event))
                if event == "on_epoch_begin":
                    stack.enter_context(self._at_top_of(self._epoch))
            control = call_callbacks(event, args, state, control, **kwargs)

        if event == "on_train_begin":
            # A callback may have opened its log with "w".
            self._job._loops.end_set_up()
        if event == "on_epoch_begin" and self._batches.data_changes.accept_functions():
            self.snapshot.replacing_epochs.add(self._epoch)
        if event == "on_step_end":
            self._is_epoch_complete = state.global_step % self._batches.steps_in_epoch == 0
            if self._is_epoch_complete:
                control.should_epoch_stop = True
            if state.global_step >= state.max_steps:
                control.should_training_stop = True
        return control

    @property
    def _epoch(self) -> int:
        """The epoch of the next step."""
        return int(self._trainer.state.global_step) // self._batches.steps_in_epoch

    def _at_top_of(self, epoch: int) -> contextlib.AbstractContextManager[object]:
        """Shows callbacks that epoch's start, so that they do what they did the first time."""
        first_step = epoch * self._batches.steps_in_epoch
        return patched(self._trainer.state, epoch=float(epoch), global_step=first_step)

    def _repeat_replacements(self, begin_epoch: Callable[[], object]) -> None:
        """Begins again each earlier epoch whose callbacks replaced a transform."""
        for epoch in sorted(self.snapshot.replacing_epochs):
            if epoch < self._epoch:
                with self.snapshot.undoing_changes("on_epoch_begin"), self._at_top_of(epoch):
                    begin_epoch()
        self._batches.data_changes.accept_functions()

    def _end_epoch(self, control: TrainerControl) -> None:
        if not (self._is_epoch_complete or control.should_training_stop):
            raise refuse(
                "a callback that sets should_epoch_stop, since a step's number says its samples",
                "Use should_training_stop, or a smaller dataset",
            )
        self._is_between_epochs = True

    def _skip_epoch(self, event: str, control: TrainerControl) -> None:
        """Hides from callbacks the epoch that the loop enters even with no step left."""
        control.should_training_stop = True
        if event == "on_epoch_begin":
            # It would warn that the dataset has no samples.
            trainers_logger = logging.getLogger("transformers.trainer")
            self._muted_warnings.enter_context(patched(trainers_logger, disabled=True))
        else:
            self._muted_warnings.close()
            self._is_between_epochs = True

    # A step

    def next_step(self) -> list[LoadedMicroBatch]:
        """Ends the step before, and gives this rank's part of the next, or nothing at the end.

        For a planned change it raises `SystemExit`.
        """
        if not self._has_stepped:
            self._restore_attributes()
        if not self._has_steps:
            return []
        if self._has_stepped:
            self._batches.check_data()
            self._batches.data_changes.check_functions()
            self._record_step()
            next(self._steps)
        self._has_stepped = True
        return self._batches.load_step()

    def _restore_attributes(self) -> None:
        """Restores them at the first step, since earlier events may reset callbacks' counts.

        An epoch's order and its loader workers see none of the changes made in that epoch.
        """
        attributes = self.snapshot.attributes
        attributes.restore_epoch_start()
        if self.snapshot.was_restored:
            self._batches.data_changes.accept()
        if self._has_steps:
            if self.snapshot.was_epoch_over:
                self.snapshot.record_attributes()
                attributes.begin_epoch()
            self._batches.start_epoch()
        attributes.restore_rest()

    def _record_step(self, *, is_epoch_over: bool = False) -> None:
        self.snapshot.record_step(is_epoch_over=is_epoch_over)
        self._buffers.check()
        if self._trainer.state.global_step % self._batches.steps_in_epoch == 0:
            self.snapshot.attributes.begin_epoch()

    def fill_slots(self, batches: list[Any]) -> list[Any]:
        """Queues the step's batches, and returns what the loop is to see in each slot."""
        loaded = self._batches.current
        self._slots = deque([None] * (self._batches.rounds - len(loaded)))
        self._slots.extend(
            LoadedMicroBatch(batch, spec) for batch, (_, spec) in zip(batches, loaded, strict=True)
        )
        # The loop counts the tokens in what it sees, on all ranks at once.
        empty = _without_samples(batches[0])
        return [slot.batch if slot and not slot.spec.is_padding else empty for slot in self._slots]

    @property
    def slot_has_samples(self) -> bool:
        """Whether the latest slot has samples of the step: it is neither idle nor padding."""
        return self._slot is not None and not self._slot.spec.is_padding

    @contextlib.contextmanager
    def as_one_process(self) -> Iterator[None]:
        """Gives the trainer the settings of a plain one that accumulates the whole step."""
        accelerator = self._trainer.accelerator
        accumulation = self._batches.accumulation
        divisor = accelerator.gradient_accumulation_steps
        if self._accelerator_divides_loss:
            accelerator.gradient_accumulation_steps = accumulation
        try:
            with patched(
                self._trainer.args,
                gradient_accumulation_steps=accumulation,
                average_tokens_across_devices=False,
            ):
                yield
        finally:
            accelerator.gradient_accumulation_steps = divisor

    def run_slot(
        self, model: torch.nn.Module, inputs: Any, training_step: Callable[[Any], torch.Tensor]
    ) -> torch.Tensor:
        """Runs the next slot. Its loss is scaled so that Trainer's mean over ranks is a sum."""
        ranks = self._job.world_size
        if not self._slots:
            raise refuse("a loop that does not call get_batch_samples", "Use Trainer's own loop")
        if ranks > 1 and not has_ddp(model):
            raise refuse(
                "a model that Trainer has not wrapped in DDP, since each rank would train alone",
                "Give Trainer the bare model",
            )
        slot = self._slots.popleft()
        self._slot = slot
        if slot is None:
            return torch.zeros((), device=self._trainer.args.device)
        micro_batches = self._batches.micro_batches_in_step
        with (
            one_process.seeded(slot.spec.seed, self._job.device),
            self._intercepting_backward(is_padding=slot.spec.is_padding),
            self.as_one_process(),
            patched(self._trainer, current_gradient_accumulation_steps=micro_batches),
            one_process.running_micro_batch(self._trainer),
            self._buffers.unchanged(),
            self._statistics.recording(len(self._changes), is_padding=slot.spec.is_padding),
            self._counters.recording() as changes,
        ):
            # The loop has been shown no samples for padding, so that it counts none.
            loss = training_step(slot.batch if slot.spec.is_padding else inputs)
        if ranks > 1:
            self._changes.append(Changes() if slot.spec.is_padding else changes)
        if not self._slots and ranks > 1:
            self._merge_changes()
            # DDP has taken the mean. A weight on the loss would round bfloat16 by the job's size.
            for parameter in set(model.parameters()).difference(self._frozen):
                if parameter.grad is not None:
                    parameter.grad.mul_(ranks)
            sum_thawed_gradients(self._job, self._frozen)
        return loss * (0 if slot.spec.is_padding else ranks)

    def _merge_changes(self) -> None:
        self._statistics.merge(rounds=len(self._changes))
        by_rank = from_all_ranks(self._job, self._changes)
        self._changes = []
        # Micro-batches are dealt in turn, so one process has them round by round.
        in_order = list(itertools.chain.from_iterable(zip(*by_rank, strict=True)))
        self._counters.merge(in_order)

    @contextlib.contextmanager
    def _intercepting_backward(self, *, is_padding: bool) -> Iterator[None]:
        """Gives padding no gradient, and refuses a step that bypasses `accelerator.backward`."""
        accelerator = self._trainer.accelerator
        backward = accelerator.backward
        was_called = False

        def backward_unless_padding(loss: torch.Tensor, **kwargs: Any) -> None:
            nonlocal was_called
            was_called = True
            with one_process.allowing_torch_collectives():
                backward(loss * 0 if is_padding else loss, **kwargs)

        with patched(accelerator, backward=backward_unless_padding):
            yield
        if not was_called:
            raise refuse(
                "a training_step that runs backward by itself",
                "Call self.accelerator.backward(loss), through which the loss is weighted",
            )

    def log_save_evaluate(self, running_loss: torch.Tensor, proceed: Callable[[], None]) -> None:
        """Has Trainer log, save and evaluate after a step or an epoch, and ends after the last."""
        self.snapshot.follow_loss(running_loss)
        if self._trainer.control.should_save or self._trainer.control.should_evaluate:
            self._buffers.check()
        if self._has_steps:
            proceed()
        if self._is_between_epochs and self._trainer.control.should_training_stop:
            self._finish()

    def check_finite(self) -> None:
        """Raises if the state holds NaN or inf."""
        if self._has_stepped and self._batches.loop:
            self._batches.loop.check_finite(self._trainer.state.global_step)

    # Ending

    def _finish(self) -> None:
        """Ends the loop on the weights that `train` leaves, so that a restart finds those."""
        trainer = self._trainer
        state = self._trainer.state
        best = state.best_model_checkpoint
        if best:
            holders = self._dirs.ranks_with(best)
            if trainer.args.load_best_model_at_end and not self.snapshot.last_weights.is_taken:
                self._load_best(best, holders)
        loop = self._batches.loop
        if self._has_stepped and loop:
            self._record_step(is_epoch_over=self._is_epoch_complete)
            if state.global_step < state.max_steps:
                # Any other callback may be stopping for now, as at a time limit.
                is_final = any(map(_has_run_out_of_patience, trainer.callback_handler.callbacks))
                logger.debug("a callback stops at step %d, final: %s", state.global_step, is_final)
                loop.stop(is_final)
            next(self._steps, None)
        self._steps.close()
        if best and self._job.rank not in holders:
            state.best_model_checkpoint = None

    def _load_best(self, best: str, holders: list[int]) -> None:
        """Loads the best weights. With no shared disk, a rank that has them sends them."""
        trainer = self._trainer
        job = self._job
        if not holders:
            raise TrainingError(
                f"load_best_model_at_end needs {best}, and no node has it any more. Copy it to a "
                "node and resume, or leave the option out to keep the last weights. An output_dir "
                "that all nodes share prevents this."
            )
        if self._has_stepped:
            self.snapshot.last_weights.take()
        if len(holders) == job.world_size:
            _compat.load_best_model(trainer)
            return
        if job.rank == holders[0]:
            _compat.load_best_model(trainer)
        for tensor in trainer.model.state_dict().values():
            if isinstance(tensor, torch.Tensor):
                dist.broadcast(tensor, holders[0])


def _has_run_out_of_patience(callback: object) -> bool:
    if not isinstance(callback, EarlyStoppingCallback):
        return False
    return bool(callback.early_stopping_patience_counter >= callback.early_stopping_patience)


def _without_samples(batch: object) -> dict[str, torch.Tensor]:
    fields = batch.items() if isinstance(batch, Mapping) else ()
    return {name: value[:0] for name, value in fields if torch.is_tensor(value) and value.ndim}
