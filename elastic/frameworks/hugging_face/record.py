"""What a `Trainer` has that must outlive its process, as a state for `job.steps`."""

import json
import time
from typing import Any

import torch
import torch.distributed as dist
from transformers.trainer_callback import ExportableState

from elastic.frameworks.hugging_face.peft_configs import as_json
from elastic.runtime.job import Job

_OF_STATE = (
    *("epoch", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
# The sums behind the logged loss and `train_loss`.
_OF_TRAINER = ("_total_loss_scalar", "_globalstep_last_logged", "_initial_global_step")


def state_of(trainer: Any, record: "Record") -> dict[str, Any]:
    state = {
        "model": trainer.model,
        # Inside Accelerate's, so that it is stored by the names of its parameters.
        "optimizer": trainer.optimizer.optimizer,
        "scheduler": trainer.lr_scheduler,
        "trainer": record,
    }
    if trainer.accelerator.scaler is not None:
        state["scaler"] = trainer.accelerator.scaler
    return state


class Record:
    """Trainer's counters and logs. As JSON text, which costs a snapshot little however long."""

    def __init__(self, trainer: Any, job: Job) -> None:
        self._trainer, self._job = trainer, job
        self._noted: dict[str, Any] = {"global_step": 0, "progress": "", "log_history": ""}
        self._entries = 0
        self._restored: dict[str, Any] | None = None
        self._began = time.monotonic()
        # Of training in earlier processes.
        self.earlier_seconds = 0.0

    @property
    def was_restored(self) -> bool:
        return self._restored is not None

    def state_dict(self) -> dict[str, Any]:
        return dict(self._noted)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        state, progress = self._trainer.state, json.loads(saved["progress"])
        state.global_step = saved["global_step"]
        state.log_history = [*map(json.loads, saved["log_history"].splitlines())]
        vars(state).update(progress["state"])
        for name, callback in self._stateful_callbacks().items():
            for attribute, value in progress["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)
        self.earlier_seconds, self._restored = progress["seconds"], progress

    def begin(self) -> None:
        """Once Trainer has set its sums to zero."""
        self._began = time.monotonic()
        if self._restored:
            vars(self._trainer).update(self._restored["sums"])
            self._trainer._tr_loss.fill_(self._restored["loss"])

    def note(self) -> None:
        """After each step, on every rank."""
        trainer, state = self._trainer, self._trainer.state
        # Trainer adds these up only when it logs, by when a rank may be gone.
        own = [trainer._tr_loss.item(), trainer.current_flos]
        sums = torch.tensor(own, dtype=torch.float64)
        if self._job.world_size > 1:
            dist.all_reduce(sums := sums.to(trainer.args.device))
        loss, flos = sums.tolist()
        trainer._tr_loss.fill_(loss := loss / self._job.world_size)
        state.total_flos, trainer.current_flos = state.total_flos + flos, 0

        callbacks = self._stateful_callbacks().items()
        progress = {
            "state": {name: getattr(state, name) for name in _OF_STATE},
            "sums": {name: getattr(trainer, name) for name in _OF_TRAINER},
            "loss": loss,
            "seconds": self.earlier_seconds + time.monotonic() - self._began,
            "callbacks": {name: it.state().get("attributes", {}) for name, it in callbacks},
        }
        # Times differ between ranks, and a checkpoint refuses values that do.
        shared = [(as_json(progress), *self._news(state.log_history))]
        if self._job.world_size > 1:
            dist.broadcast_object_list(shared, 0)
        text, is_whole, lines = shared[0]
        history = lines if is_whole else self._noted["log_history"] + lines
        self._noted = {"global_step": state.global_step, "progress": text, "log_history": history}

    def _news(self, history: list[dict[str, Any]]) -> tuple[bool, str]:
        """Whether they are the whole log, and the lines that are not yet noted."""
        first = self._entries if self._entries <= len(history) else 0
        self._entries = len(history)
        return first == 0, "".join(f"{as_json(entry)}\n" for entry in history[first:])

    def _stateful_callbacks(self) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for callback in self._trainer.callback_handler.callbacks:
            if isinstance(callback, ExportableState):
                name = type(callback).__name__
                while name in found:
                    name += "+"
                found[name] = callback
        return found
