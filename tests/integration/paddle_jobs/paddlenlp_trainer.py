"""An ordinary script for PaddleNLP's `Trainer`, which knows nothing of Elastic."""

import os
from pathlib import Path

import numpy as np
import paddle
from paddlenlp.trainer import PdArgumentParser, Trainer, TrainerCallback, TrainingArguments
from paddlenlp.transformers import LlamaConfig, LlamaForCausalLM

# Every step has them all, so that its batch is the same on any number of ranks.
TOKENS = np.random.default_rng(0).integers(64, size=(4, 9))


class Samples(paddle.io.Dataset):
    def __len__(self):
        return len(TOKENS)

    def __getitem__(self, index):
        return {"input_ids": TOKENS[index, :-1], "labels": TOKENS[index, 1:]}


class Progress(TrainerCallback):
    def on_log(self, args, state, control, logs=None, **_):
        if "loss" in logs and args.process_index == 0:
            print(f"step {state.global_step}  loss {logs['loss']}  world {args.world_size}")

    def on_save(self, args, state, control, **_):
        if args.process_index == 0:
            latest = Path(args.output_dir, "latest.tmp")
            latest.write_text(f"{args.output_dir}/checkpoint-{state.global_step}")
            os.replace(latest, latest.with_suffix(""))


(args,) = PdArgumentParser(TrainingArguments).parse_args_into_dataclasses()
args.per_device_train_batch_size = len(TOKENS) // args.world_size
paddle.seed(0)
sizes = {"vocab_size": 64, "hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1, dtype="float32"))
latest = Path(args.output_dir, "latest")
trainer = Trainer(model, args=args, train_dataset=Samples(), callbacks=[Progress()])
trainer.train(resume_from_checkpoint=latest.read_text() if latest.exists() else None)
