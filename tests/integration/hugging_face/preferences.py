"""`preferences.py NAME full|lora` runs TRL's SFT and then its DPO. NAME "killed" dies thrice."""

import os
import signal
import sys

from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit
from transformers import LlamaForCausalLM, PreTrainedTokenizerFast, TrainerCallback
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer
from tuning import GENERATION, RANK, llama, passages, trainer_of, write_outcome

name, method = sys.argv[1:]


def kill_in(generation):
    if (name, GENERATION, RANK) == ("killed", generation, 0):
        os.kill(os.getpid(), signal.SIGKILL)


class Killer(TrainerCallback):
    def __init__(self, generation):
        self._generation = generation

    def on_step_end(self, args, state, control, **_):
        if state.global_step == 4:
            kill_in(self._generation)


def train(stage, model, rows, *, kind, config, **given):
    words = Tokenizer(WordLevel({str(number): number for number in range(64)}, unk_token="0"))
    words.pre_tokenizer = WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="0")
    data = {"train_dataset": Dataset.from_list(rows), "eval_dataset": None, "data_collator": None}
    if method == "lora":
        given["peft_config"] = LoraConfig(r=4, task_type="CAUSAL_LM")
    trainer = trainer_of(
        model,
        f"{name}/{stage}",
        attach=name != "oracle",
        kind=kind,
        given={**data, **given, "processing_class": tokenizer},
        arguments_type=config,
        bf16=False,
        logging_steps=2,
    )
    trainer.train()
    trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    write_outcome(trainer, f"{name}-{stage}")
    return trainer.model


texts = [" ".join(map(str, row["input_ids"])) + " " for row in passages(23)]
rows = [{"text": text} for text in texts]
model = train("sft", llama(), rows, kind=SFTTrainer, config=SFTConfig, callbacks=[Killer(1)])

kill_in(2)
if method == "lora":
    model = model.merge_and_unload()
else:
    # TRL reads the reference model from this folder too.
    model = LlamaForCausalLM.from_pretrained(f"{name}/sft")

pairs = zip(texts, reversed(texts), strict=True)
rows = [{"prompt": "2 3 ", "chosen": good, "rejected": bad + "4 "} for good, bad in pairs]
train("dpo", model, rows, kind=DPOTrainer, config=DPOConfig, callbacks=[Killer(3)])
