"""Other programs' checkpoints. Each module has `matches`, `read` and `write`."""
