"""Paddle's objects, as checkpoints and snapshots see them."""
