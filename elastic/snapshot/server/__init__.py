"""The agent's side of snapshots: holding, replicating and persisting them. It imports no NumPy."""
