"""`adapted.py NAME...` trains each model in a loop, and leaves PEFT's own export beside it."""

import os
import sys

import torch
from peft import (
    IA3Config,
    LoHaConfig,
    LoKrConfig,
    LoraConfig,
    PromptTuningConfig,
    get_peft_model,
    inject_adapter_in_model,
)
from transformers import LlamaForCausalLM

import elastic

TOKENS = torch.arange(24).reshape(2, 12)
LAYERS = ["q_proj", "down_proj"]
CONFIGS = {
    "lora": lambda: LoraConfig(lora_alpha=3, target_modules="all-linear", task_type="CAUSAL_LM"),
    "dora": lambda: LoraConfig(use_dora=True, use_rslora=True, rank_pattern={"q_proj": 2}),
    "all_biases": lambda: LoraConfig(bias="all", modules_to_save=["lm_head", "norm"]),
    "own_biases": lambda: LoraConfig(bias="lora_only", lora_bias=True),
    "embedding": lambda: LoraConfig(target_modules=["embed_tokens", "q_proj"]),
    "tokens": lambda: LoraConfig(trainable_token_indices=[1, 5]),
    "ia3": lambda: IA3Config(target_modules=LAYERS, feedforward_modules=["down_proj"]),
    "loha": lambda: LoHaConfig(target_modules=LAYERS),
    "lokr": lambda: LoKrConfig(target_modules=LAYERS),
    "prompt": lambda: PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
}


def base_of(name, folder="."):
    base = LlamaForCausalLM.from_pretrained(os.path.abspath(f"{folder}/base"))
    if name == "resized":
        base.resize_token_embeddings(70, mean_resizing=False)
    return base


def build(name):
    """The model, and the module that holds it in the state."""
    base = base_of(name)
    config = CONFIGS.get(name, CONFIGS["lora"])()
    if name == "injected":
        return inject_adapter_in_model(config, base), base
    model = get_peft_model(base, config)
    if name == "two":
        model.add_adapter("other", LoraConfig(r=2, init_lora_weights=False))
    if name == "unfrozen":
        base.model.norm.requires_grad_()
    if name == "wrapped":
        return model, torch.nn.ModuleDict({"lm": torch.nn.DataParallel(model)})
    return model, model


def train(job, name):
    model, holder = build(name)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trainable, lr=0.05)
    for _ in job.steps(2, {"tuned": holder, "optimizer": optimizer}):
        model(input_ids=TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    with torch.no_grad():
        torch.save(model.eval()(input_ids=TOKENS).logits, f"{name}.pt")
    if name != "injected":
        model.save_pretrained(f"{name}-theirs")
    elastic.checkpoint.save({"model": holder}, f"{name}-by-hand")


if __name__ == "__main__":
    # A process has one checkpoint folder, and each would spend seconds on its imports.
    for name in sys.argv[1:]:
        if (child := os.fork()) == 0:
            os.environ["ELASTIC_CHECKPOINT_DIR"] = f"{name}-saved"
            train(elastic.init(), name)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
