"""Writing a snapshot to `--checkpoint-dir` or to a rescue folder."""
