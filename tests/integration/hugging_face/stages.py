"""`stages.py NAME` trains in three stages, and writes files between them into the folder NAME."""

import json
import os
import signal
import sys
from pathlib import Path

import torch
from transformers import EarlyStoppingCallback, TrainerCallback
from tuning import GENERATION, RANK, collate, llama, passages, trainer_of

import elastic

name = sys.argv[1]
is_attached = name != "oracle"


def kill_in(generation):
    if (name, GENERATION, RANK) == ("killed", generation, 0):
        os.kill(os.getpid(), signal.SIGKILL)


def write(stage, trainer):
    trainer.evaluate()
    trainer.save_model(f"{name}/{stage}")
    weights = {key: value.tolist() for key, value in model.named_parameters()}
    outcome = {"weights": weights, "logs": trainer.state.log_history}
    Path(f"{name}-{stage}-{RANK}.json").write_text(json.dumps(outcome))


class Killer(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.global_step == 7:
            kill_in(1)


# The loss falls, so step 2 counts as best and step 6 is the last. The next stage overwrites both.
model = llama()
saving = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
first = trainer_of(
    model,
    f"{name}/checkpoints",
    is_attached,
    given={"callbacks": [EarlyStoppingCallback(2)], "eval_dataset": passages(7)},
    eval_strategy="steps",
    eval_steps=2,
    load_best_model_at_end=True,
    greater_is_better=True,
    **saving,
)
first.train()
write("first", first)

given = {"callbacks": [Killer()]}
second = trainer_of(model, f"{name}/checkpoints", is_attached, given=given, **saving)
second.train()
write("second", second)

optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batch = collate(passages(4))
state = {"model": model, "optimizer": optimizer}
for index in (step.index for step in elastic.init().steps(4, state)) if is_attached else range(4):
    if index == 3:
        kill_in(2)
    model(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
write("third", second)
