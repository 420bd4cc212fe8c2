"""What ranks settle after their backward passes, beside the gradients of the model's parameters."""
