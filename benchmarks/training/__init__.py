"""The cost of a training step: with a sharded optimizer, and in a LoRA fine-tune."""
