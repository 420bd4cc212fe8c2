"""The worker of the fine-tuning benchmark: a Trainer that reports its pause after each step."""

import argparse
import json
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

import elastic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model")
parser.add_argument("steps", type=int)
parser.add_argument("targets", help="LoRA's target_modules, or full")
args = parser.parse_args()

torch.manual_seed(0)
model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
if args.targets != "full":
    targets = args.targets if args.targets == "all-linear" else args.targets.split(",")
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=targets))
settings = TrainingArguments(
    "out",
    max_steps=args.steps,
    per_device_train_batch_size=1,
    save_strategy="no",
    report_to="none",
    disable_tqdm=True,
    use_cpu=True,
)
rows = torch.randint(model.config.vocab_size, (args.steps, 8))
dataset = [{"input_ids": row, "labels": row} for row in rows]
trainer = Trainer(model, settings, train_dataset=dataset)
elastic.attach(trainer, global_batch=1)
fetch = trainer.get_batch_samples


def timed_fetch(*arguments: Any) -> Any:
    """Times the call in which an attached Trainer does all its work between two steps."""
    wall = time.perf_counter()
    cpu = time.thread_time()
    batches = fetch(*arguments)
    times = {"wall": time.perf_counter() - wall, "cpu": time.thread_time() - cpu}
    print("paused", json.dumps({"done": trainer.state.global_step, **times}))
    return batches


trainer.get_batch_samples = timed_fetch  # type: ignore[method-assign, assignment]
trainer.train()
