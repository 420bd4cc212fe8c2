"""Writes all that a launcher puts out: its messages, the workers' logs, and `--events`."""
