"""A training step in Paddle: its data, its gradients and its optimizer."""
