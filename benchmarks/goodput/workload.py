"""The model and the data that every job of the goodput benchmark trains."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 1_000_000_000
VOCABULARY = 2000
SAMPLES = 4096
MICRO_BATCH = 2
GLOBAL_BATCH = 4
LEARNING_RATE = 1e-4
MAX_GRAD_NORM = 1.0


def parser() -> argparse.ArgumentParser:
    """Makes a parser of the flags that every worker takes."""
    sizes = argparse.ArgumentParser()
    sizes.add_argument("--layers", type=int, required=True)
    sizes.add_argument("--width", type=int, required=True)
    sizes.add_argument("--length", type=int, required=True)
    return sizes


def build_model(layers: int, width: int) -> torch.nn.Module:
    """Builds the same LLaMA in every process."""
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
    """Draws the same samples in every process."""
    return torch.randint(VOCABULARY, (SAMPLES, length), generator=torch.Generator().manual_seed(0))


def loss_of(model: torch.nn.Module, data: torch.Tensor, *, step: int, rank: int) -> torch.Tensor:
    """Computes the loss of the micro-batch that `job.steps` would give this rank."""
    first = (step * GLOBAL_BATCH + rank * MICRO_BATCH) % SAMPLES
    batch = data[first : first + MICRO_BATCH]
    loss: torch.Tensor = model(input_ids=batch, labels=batch, use_cache=False).loss
    return loss
