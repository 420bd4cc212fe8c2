"""The model, the optimizer and the data that every job of the GPU benchmark trains."""

import argparse
from dataclasses import dataclass

import torch
from transformers import LlamaConfig, LlamaForCausalLM

STEPS = 1_000_000_000
SAMPLES = 512
GLOBAL_BATCH = 8
MAX_GRAD_NORM = 1.0
# Four samples at a time need about 45 GiB, and one needs about 24.
_BYTES_FOR_FOUR_SAMPLES = 60 * 2**30


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    vocabulary: int
    length: int


# 1.01 billion parameters, and 16,384 tokens a step.
FULL = Size(layers=20, width=2048, vocabulary=32000, length=2048)
TINY = Size(layers=1, width=64, vocabulary=64, length=8)


def parser() -> argparse.ArgumentParser:
    """Makes a parser of the flags that every worker takes."""
    flags = argparse.ArgumentParser()
    flags.add_argument("--device", required=True)
    flags.add_argument("--tiny", dest="size", action="store_const", const=TINY, default=FULL)
    return flags


def build_model(size: Size, device: torch.device) -> torch.nn.Module:
    """Builds the same LLaMA in every process, in float32 and straight on the device."""
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=size.vocabulary,
        hidden_size=size.width,
        intermediate_size=size.width * 11 // 4,
        num_hidden_layers=size.layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        use_cache=False,
    )
    with device:
        return LlamaForCausalLM(config)


def build_optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def micro_batch(size: Size, device: torch.device) -> int:
    """Returns how many samples go through the model at a time."""
    if size is TINY:
        return 4
    memory = torch.get_device_module(device).get_device_properties(device).total_memory
    return 4 if memory >= _BYTES_FOR_FOUR_SAMPLES else 1


def tokens(size: Size) -> torch.Tensor:
    """Draws the same samples in every process."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(size.vocabulary, (SAMPLES, size.length), generator=generator)
