"""Trainer as its documentation has it, with nothing of ours."""
# ruff: noqa: E402

import sys

WARM = set(sys.modules)

import torch
from datasets import Dataset
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint
from watching import STEPS, after_step


class Watching(TrainerCallback):
    def on_save(self, args, state, control, **_):
        torch.distributed.is_initialized() and torch.distributed.barrier()
        after_step(state.global_step, WARM)


set_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
config = AutoConfig.for_model("llama", vocab_size=64, num_hidden_layers=1, **sizes)
rows = torch.randint(64, (200, 8)).tolist()
args = TrainingArguments(
    "out", max_steps=STEPS, save_steps=1, report_to="none", use_cpu=True, disable_tqdm=True
)
trainer = Trainer(
    AutoModelForCausalLM.from_config(config),
    args,
    train_dataset=Dataset.from_dict({"input_ids": rows, "labels": rows}),
    callbacks=[Watching()],
)
trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
