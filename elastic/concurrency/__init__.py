"""Background threads, and waiting with a backoff."""
