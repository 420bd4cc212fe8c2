"""The channels that carry bytes between two ranks."""
