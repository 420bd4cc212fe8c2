"""torch's part in a step: loading batches, the loss, and the passes."""
