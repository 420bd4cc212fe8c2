"""Fine-tune SmolLM2 with LoRA under Hugging Face's Trainer, through any change of membership.

python examples/lora.py
elastic-run --nnodes 2:4 examples/lora.py
elastic-run --nnodes 2:4 --checkpoint-dir saved examples/lora.py
elastic-ckpt convert saved/step-000040-gen-1 adapter --to peft
"""

import argparse
from pydoc_data.topics import topics

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

import elastic

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--length", type=int, default=64, help="tokens in a sample")
parser.add_argument("--output", default="lora", help="where rank 0 puts the adapter")
args = parser.parse_args()

# Real text that needs no download: Python's own help topics.
tokenizer = AutoTokenizer.from_pretrained(args.model)
tokens = [token for row in tokenizer([*topics.values()])["input_ids"] for token in row]
rows = torch.tensor(tokens).unfold(0, args.length, args.length)

torch.manual_seed(0)
base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
config = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05)
trainer = Trainer(
    model=get_peft_model(base, config),
    args=TrainingArguments(
        args.output,
        max_steps=args.steps,
        per_device_train_batch_size=2,
        learning_rate=5e-4,
        warmup_steps=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    ),
    train_dataset=[{"input_ids": row, "labels": row} for row in rows],
)
elastic.attach(trainer, global_batch=8)
trainer.train()
trainer.save_model()
