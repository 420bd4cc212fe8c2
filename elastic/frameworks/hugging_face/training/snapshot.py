"""Holds what a `Trainer` has that must outlive its process, as a state for `job.steps`."""

import contextlib
import copy
import json
import time
from collections.abc import Iterator
from typing import Any

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer_callback import ExportableState

from elastic.frameworks.hugging_face import _compat
from elastic.frameworks.hugging_face.patching import patched
from elastic.frameworks.hugging_face.peft_configs import as_json
from elastic.frameworks.hugging_face.script_state.attributes import SavedAttributes, named_callbacks
from elastic.frameworks.hugging_face.training.distributed import from_rank_0, host_group
from elastic.runtime.job import Job
from elastic.runtime.job_mesh import reduce_numbers

_STATE_FIELDS = (
    *("epoch", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_FINAL_RATES = ("train_samples_per_second", "train_steps_per_second")


def state_of(trainer: Any, snapshot: "TrainerSnapshot") -> dict[str, Any]:
    """Returns the state that `job.steps` is to save and restore."""
    # The one inside Accelerate's, so that it is stored by the names of its parameters.
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    state = {
        "model": trainer.model,
        "optimizer": optimizer,
        "scheduler": trainer.lr_scheduler,
        "trainer": snapshot,
    }
    if trainer.accelerator.scaler is not None:
        state["scaler"] = trainer.accelerator.scaler
    return state


class WeightsCopy:
    """A copy of the model's trainable weights and buffers.

    It is taken between steps, and stays on the device, in the room that the gradients have left.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self.tensors: dict[str, torch.Tensor] = {}

    @property
    def is_taken(self) -> bool:
        return bool(self.tensors)

    def take(self) -> None:
        """Copies them from the model."""
        self.tensors = {name: live.clone() for name, live in self._live().items()}

    def restore(self) -> None:
        """Copies them back into the model, and drops them."""
        for name, live in self._live().items():
            if name in self.tensors:
                live.copy_(self.tensors[name])
        self.tensors = {}

    def _live(self) -> dict[str, torch.Tensor]:
        """Returns what trains, and the buffers that a checkpoint has."""
        named = self._model.state_dict(keep_vars=True).items()
        return {
            name: tensor.detach()
            for name, tensor in named
            if isinstance(tensor, torch.Tensor)
            and (tensor.requires_grad or not isinstance(tensor, torch.nn.Parameter))
        }


class TrainerSnapshot:
    """Trainer's counters and logs. As JSON text, which costs a snapshot little however long."""

    def __init__(self, trainer: Any, job: Job) -> None:
        self._trainer = trainer
        self._job = job
        self._recorded: dict[str, Any] = {"global_step": 0, "progress": "", "log_history": ""}
        self._recorded_entries = 0
        self.attributes = SavedAttributes(trainer, job.rank)
        # Taken when the model gets its best weights. A longer run goes on from these.
        self.last_weights = WeightsCopy(trainer.model)
        self.was_restored = False
        # Whether the restored training had ended with an epoch, so that the next is yet to begin.
        self.was_epoch_over = False
        # Those whose `on_epoch_begin` has replaced a transform, which cannot be saved.
        self.replacing_epochs: set[int] = set()
        self._began = time.monotonic()
        # Of training in earlier processes.
        self._earlier_seconds = 0.0
        self._earlier_tokens = 0
        self._earlier_loss = 0.0
        # Trainer's sum of the losses since it last logged.
        self._running_loss: torch.Tensor | None = None

    def state_dict(self) -> dict[str, Any]:
        state = self._recorded | self.attributes.state_dict()
        if self.last_weights.is_taken:
            state["last_weights"] = dict(self.last_weights.tensors)
        return state

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state = self._trainer.state
        progress = json.loads(saved["progress"])
        state.global_step = saved["global_step"]
        state.log_history = [*map(json.loads, saved["log_history"].splitlines())]
        vars(state).update(progress["state"])
        for name, callback in self._stateful_callbacks().items():
            for attribute, value in progress["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)
        _compat.restore_loss_counters(self._trainer, progress["sums"])
        self._earlier_seconds = progress["seconds"]
        self._earlier_tokens = state.num_input_tokens_seen
        self._earlier_loss = progress["loss"]
        self.was_epoch_over = progress.get("is_epoch_over", False)
        self.replacing_epochs = set(progress.get("replacing_epochs", ()))
        self.attributes.load_state_dict(saved)
        self.last_weights.tensors = saved.get("last_weights", {})
        # A finished loop's state may be kept again with no step in between.
        self._recorded = {key: saved[key] for key in self._recorded}
        self.was_restored = True

    def has_effects_of(self, event: str) -> bool:
        """Returns whether the restored state has already been through that opening event."""
        if event == "on_epoch_begin":
            return self.was_restored and not self.was_epoch_over
        return self.was_restored and event == "on_train_begin"

    @contextlib.contextmanager
    def undoing_changes(self, event: str) -> Iterator[None]:
        """Undoes what callbacks do to the model, optimizer and scheduler in a repeated event."""
        trainer = self._trainer
        handlers = (getattr(callback, event) for callback in trainer.callback_handler.callbacks)
        modules = (getattr(handler, "__module__", "") for handler in handlers)
        if all(module.startswith("transformers.") for module in modules):
            yield
            return
        weights = WeightsCopy(trainer.model)
        weights.take()
        trainable = {parameter: parameter.requires_grad for parameter in trainer.model.parameters()}
        settings = [dict(group) for group in trainer.optimizer.param_groups]
        schedule = copy.deepcopy(trainer.lr_scheduler.state_dict())
        with patched(trainer.optimizer, add_param_group=lambda _: None):
            yield
        for parameter, requires_grad in trainable.items():
            parameter.requires_grad_(requires_grad)
        weights.restore()
        trainer.lr_scheduler.load_state_dict(schedule)
        for group, own in zip(trainer.optimizer.param_groups, settings, strict=False):
            group.update(own)

    def record_attributes(self) -> None:
        """Brings them alone up to date. Call it on every rank."""
        self.attributes.apply_edits(from_rank_0(self._job, self.attributes.find_edits()))

    def start_clock(self) -> None:
        """Starts to count this process's training time."""
        self._began = time.monotonic()

    def follow_loss(self, running_loss: torch.Tensor) -> None:
        """Takes Trainer's sum before each chance to log, and adds what a restart had lost."""
        running_loss += self._earlier_loss
        self._earlier_loss = 0.0
        self._running_loss = running_loss

    def correct_speeds(self, logs: dict[str, float], start_time: float | None) -> None:
        """Corrects Trainer's rates, which divide the whole job's work by this process's time."""
        args = self._trainer.args
        state = self._trainer.state
        if start_time is not None and args.include_num_input_tokens_seen != "no":
            tokens = state.num_input_tokens_seen - self._earlier_tokens
            seconds = time.time() - start_time
            logs["train_runtime"] = round(seconds, 4)
            logs["train_tokens_per_second"] = round(tokens / seconds, 3)
        elif "train_loss" in logs and "train_runtime" in logs:
            own_seconds = logs["train_runtime"]
            seconds = own_seconds + self._earlier_seconds
            logs["train_runtime"] = round(seconds, 4)
            for name in logs.keys() & _FINAL_RATES:
                logs[name] = round(logs[name] * own_seconds / seconds, 3)

    def record_step(self, *, is_epoch_over: bool = False) -> None:
        """Brings the state up to date after a step. Call it on every rank."""
        trainer = self._trainer
        state = self._trainer.state
        loss = self._sum_over_ranks()
        callbacks = self._stateful_callbacks().items()
        progress = {
            "state": {name: getattr(state, name) for name in _STATE_FIELDS},
            "sums": _compat.loss_counters(trainer),
            "loss": loss,
            "is_epoch_over": is_epoch_over,
            "replacing_epochs": sorted(self.replacing_epochs),
            "seconds": self._earlier_seconds + time.monotonic() - self._began,
            "callbacks": {
                name: callback.state().get("attributes", {}) for name, callback in callbacks
            },
        }
        edits = self.attributes.find_edits()
        # Times differ between ranks, and a checkpoint refuses values that do.
        is_whole, lines = self._new_log_lines(state.log_history)
        own_record = (as_json(progress), is_whole, lines, edits)
        text, is_whole, lines, edits = from_rank_0(self._job, own_record)
        self.attributes.apply_edits(edits)
        history = lines if is_whole else self._recorded["log_history"] + lines
        self._recorded = {
            "global_step": state.global_step,
            "progress": text,
            "log_history": history,
        }

    def _sum_over_ranks(self) -> float:
        """Adds up the loss and the operations since the last log, and returns the mean loss."""
        trainer = self._trainer
        assert self._running_loss is not None
        # Trainer adds these up only when it logs, by when a rank may be gone.
        own = [self._running_loss.item(), trainer.current_flos]
        loss, flos = reduce_numbers(host_group(self._job), own) if self._job.world_size > 1 else own
        loss /= self._job.world_size
        self._running_loss.fill_(loss)
        trainer.state.total_flos += flos
        trainer.current_flos = 0
        return float(loss)

    def _new_log_lines(self, history: list[dict[str, Any]]) -> tuple[bool, str]:
        """Returns whether they are the whole log, and the lines that are not yet recorded."""
        first = self._recorded_entries if self._recorded_entries <= len(history) else 0
        self._recorded_entries = len(history)
        return first == 0, "".join(f"{as_json(entry)}\n" for entry in history[first:])

    def _stateful_callbacks(self) -> dict[str, Any]:
        callbacks = named_callbacks(self._trainer).items()
        return {
            name: callback for name, callback in callbacks if isinstance(callback, ExportableState)
        }
