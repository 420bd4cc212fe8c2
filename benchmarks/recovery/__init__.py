"""The time from a fault to the next finished step, under each launcher."""
