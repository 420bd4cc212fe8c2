"""The agent's side of recovery: it keeps snapshots, and has checkpoints written from them."""
