"""A training job as a script sees it: its mesh, its steps, and its gradients."""
