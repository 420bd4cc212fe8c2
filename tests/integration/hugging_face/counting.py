"""`counting.py NAME` trains with a subclass and callbacks that keep counts in plain attributes."""

import copy
import itertools
import os
import signal
import sys
from collections import defaultdict, deque
from types import SimpleNamespace

import torch
from transformers import Trainer, TrainerCallback
from tuning import GENERATION, RANK, llama, trainer_of, write_outcome

name = sys.argv[1]
weight = 1.0
heights = []
ticks = itertools.count(0.5, 2)


class Counting(Trainer):
    tokens = 0

    def __init__(self, *arguments, **keywords):
        super().__init__(*arguments, **keywords)
        self.metrics = {"train": defaultdict(list)}
        self.by_word = torch.zeros(4)
        self.generation = GENERATION

    def compute_loss(self, model, inputs, *arguments, **keywords):
        self.tokens += inputs["attention_mask"].sum().item()
        self.metrics["train"]["width"].append(inputs["input_ids"].shape[1])
        self.by_word += (inputs["input_ids"] % 4).flatten().bincount(minlength=4)
        heights.append(len(inputs["input_ids"]))
        loss = super().compute_loss(model, inputs, *arguments, **keywords)
        return loss * weight / self.model.temperature

    def log(self, logs, start_time=None):
        widths = self.metrics["train"].pop("width", [])
        logs |= {"tokens": self.tokens, "widths": sum(widths), "word": self.by_word[1].item()}
        logs["heights"] = sum(heights)
        super().log(logs, start_time)


class Statistics(TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.epochs = 0
        self.steps = []
        self.logs = itertools.count()
        self.latest = SimpleNamespace(ticks=0)
        self.window = deque(maxlen=3)
        self.file = None
        self.is_open = False

    def on_epoch_begin(self, *_, **__):
        self.epochs += 1
        self.steps_in_epoch = 0

    def on_step_end(self, args, state, control, **_):
        self.steps_in_epoch += 1
        self.latest.ticks += next(ticks)
        self.steps += [state.global_step] * 20
        self.window.append(state.global_step)
        if not self.is_open:
            self.file = sys.stdout
            self.is_open = True
        self.file.flush()

    def on_log(self, args, state, control, **_):
        counts = {"epochs": self.epochs, "in_epoch": self.steps_in_epoch}
        counts |= {"logs": next(self.logs), "ticks": self.latest.ticks}
        state.log_history[-1].update(counts, steps=sum(self.steps), window=sum(self.window))


class Averages(TrainerCallback):
    """Of the weights: in a copy of the model, and in tensors that only rank 0 has."""

    def __init__(self):
        self.sums = None

    def on_train_begin(self, args, state, control, model, **_):
        self.average = copy.deepcopy(model)

    @torch.no_grad()
    def on_step_end(self, args, state, control, model, **_):
        for mean, weight in zip(self.average.parameters(), model.parameters(), strict=True):
            mean.lerp_(weight, 0.25)
        if RANK == 0:
            self.sums = self.sums or dict.fromkeys(model.state_dict(), 0)
            self.sums = {key: self.sums[key] + value for key, value in model.state_dict().items()}

    def on_train_end(self, args, state, control, model, **_):
        model.load_state_dict(self.average.state_dict())
        if RANK == 0:
            state.log_history[-1]["sums"] = sum(
                total.abs().sum().item() for total in self.sums.values()
            )


class Annealing(TrainerCallback):
    def on_epoch_begin(self, args, state, control, model, **_):
        model.temperature = 1 + state.epoch

    def on_step_end(self, args, state, control, model, **_):
        global weight
        weight *= 0.9


class Killer(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if name == "killed" and (GENERATION, state.global_step) in ((1, 4), (2, 9)):
            os.kill(os.getpid(), signal.SIGKILL)


given = {"callbacks": [Statistics(), Averages(), Annealing(), Killer()]}
trainer = trainer_of(llama(), name, name != "oracle", kind=Counting, given=given, logging_steps=5)
trainer.model.temperature = 1.0
trainer.train()
assert trainer.generation == GENERATION
write_outcome(trainer, name)
