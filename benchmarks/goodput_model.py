"""The model and the data that every contestant of `goodput.py` trains."""

from typing import Any

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 1_000_000_000
VOCABULARY = 2000
SAMPLES = 4096
MICRO_BATCH = 2
GLOBAL_BATCH = 4
LEARNING_RATE = 1e-4
MAX_GRAD_NORM = 1.0


def build(layers: int, width: int) -> Any:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=width * 43 // 16,
        num_hidden_layers=layers,
        num_attention_heads=4,
    )
    return LlamaForCausalLM(config)


def tokens(length: int) -> torch.Tensor:
    return torch.randint(VOCABULARY, (SAMPLES, length), generator=torch.Generator().manual_seed(0))


def loss_of(model: Any, data: torch.Tensor, step: int, rank: int) -> Any:
    """Of the micro-batch that `job.steps` would deal to this rank."""
    first = (step * GLOBAL_BATCH + rank * MICRO_BATCH) % SAMPLES
    batch = data[first : first + MICRO_BATCH]
    return model(input_ids=batch, labels=batch, use_cache=False).loss
