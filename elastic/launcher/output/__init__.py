"""What a launcher writes: its messages, the workers' logs and events."""
