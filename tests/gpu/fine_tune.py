"""Fine-tunes in bfloat16: `plain`, or `attached` and held in its first generation."""

import os
import sys

import torch
from tuning import StepPrinter, llama, trainer_of, write_outcome

name = sys.argv[1]
is_attached = name == "attached"
if is_attached:
    # Accelerate would choose NCCL, which refuses ranks that share a device.
    torch.distributed.init_process_group(os.environ["TEST_BACKEND"])
trainer = trainer_of(
    llama(),
    name,
    attach=is_attached,
    given={"callbacks": [StepPrinter(held=[1] * is_attached)]},
    use_cpu=os.environ["TEST_DEVICE"] == "cpu",
    bf16=True,
    logging_steps=1,
    eval_strategy="epoch",
    # A larger one than Adam's own, which would magnify the rounding of a small gradient.
    adam_epsilon=1e-3,
)


def print_precision(module, inputs, logits):
    print(f"computed {logits.dtype} on {logits.device.type}")


trainer.model.lm_head.register_forward_hook(print_precision)
if not is_attached:
    write_outcome(trainer, "initial")
print(f"worker {os.getpid()}")
trainer.train()
write_outcome(trainer, name)
