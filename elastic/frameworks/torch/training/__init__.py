"""The runtime's part in torch: joining a job, passes over micro-batches, and the optimizer."""
