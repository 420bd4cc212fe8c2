"""torch's objects, as checkpoints and snapshots see them."""
