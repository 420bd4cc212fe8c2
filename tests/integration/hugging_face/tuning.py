"""A tiny LLaMA under `Trainer`, for scripts that tests run with and without `elastic.attach`."""

import dataclasses
import io
import json
import os
import random
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import elastic

MICRO_BATCH = 2
ACCUMULATION = 5
RANK = int(os.environ.get("RANK", 0))
GENERATION = int(os.environ.get("ELASTIC_GENERATION", 1))
# They differ between releases of transformers.
OPTIONS = {field.name for field in dataclasses.fields(TrainingArguments)}


def passages(count, seed=0):
    """Of different lengths. The first token of each is its number."""
    draw = random.Random(seed)
    rows = ([n, *(draw.randrange(64) for _ in range(draw.randrange(3, 12)))] for n in range(count))
    return [{"input_ids": row} for row in rows]


def collate(samples):
    def padded(filling):
        rows = [torch.tensor(sample["input_ids"]) for sample in samples]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=filling)

    return {"input_ids": padded(0), "attention_mask": padded(-1).ge(0), "labels": padded(-100)}


def llama(**settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(
        vocab_size=64, num_hidden_layers=1, initializer_range=0.2, **sizes, **settings
    )
    return LlamaForCausalLM(config)


def lora(dropout=0.0, **settings):
    settings = {"r": 4, "target_modules": ["q_proj", "v_proj", "up_proj"], **settings}
    return get_peft_model(
        llama(), LoraConfig(task_type="CAUSAL_LM", lora_dropout=dropout, **settings)
    )


def trainer_of(model, output, attach, kind=Trainer, samples=43, given=None, **settings):
    """An epoch has four whole steps, and one of a micro-batch and a half."""
    settings = {
        "per_device_train_batch_size": MICRO_BATCH,
        # It must not matter to an attached one.
        "gradient_accumulation_steps": 3 if attach else ACCUMULATION,
        "num_train_epochs": 2,
        "learning_rate": 0.01,
        "warmup_steps": 2,
        "lr_scheduler_type": "cosine",
        "max_grad_norm": 0.5,
        "logging_steps": 3,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "disable_tqdm": True,
        **settings,
    }
    data = {"train_dataset": passages(samples), "eval_dataset": passages(14, seed=1)}
    arguments_type = settings.pop("arguments_type", TrainingArguments)
    arguments = arguments_type(str(output), per_device_eval_batch_size=2, **settings)
    trainer = kind(model, args=arguments, **{"data_collator": collate, **data, **(given or {})})
    return elastic.attach(trainer, global_batch=MICRO_BATCH * ACCUMULATION) if attach else trainer


def write_outcome(trainer, path):
    weights = {name: weight.tolist() for name, weight in trainer.model.named_parameters()}
    outcome = {"weights": weights, "logs": trainer.state.log_history}
    Path(f"{path}-{RANK}.json").write_text(json.dumps(outcome))


class StepPrinter(TrainerCallback):
    """Prints what each step has trained on. A generation in `held` waits after its third."""

    def __init__(self, held=()):
        self._held = held
        self._seen = set()
        # Of this process. A restart would bring a plain number back.
        self._steps = io.StringIO()

    def on_train_begin(self, args, state, control, model, **_):
        def see(module, _, keywords):
            if module.training:
                self._seen.update(keywords["input_ids"][:, 0].tolist())

        model.register_forward_pre_hook(see, with_kwargs=True)

    def on_step_end(self, args, state, control, **_):
        print(f"generation {GENERATION} step {state.global_step} saw {sorted(self._seen)}")
        self._seen = set()
        self._steps.write(".")
        if self._steps.tell() == 3 and GENERATION in self._held:
            print(f"generation {GENERATION} is held")
            while not os.path.exists(f"go-{GENERATION}"):
                time.sleep(0.02)
