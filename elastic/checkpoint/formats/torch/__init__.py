"""torch's checkpoint formats."""
