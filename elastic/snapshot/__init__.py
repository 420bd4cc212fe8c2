"""Copies of the training state in the agents' memory, and the checkpoints written from them."""
