"""Paddle's optimizers on a mesh: sharding them, and saving their state."""
