"""The share of training that survives node kills, and what snapshots cost."""
