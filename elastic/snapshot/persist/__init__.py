"""Storage: `--checkpoint-dir`, rescue folders, and the process that writes snapshots to them."""
