"""Background threads, waiting with a backoff, clocks, and the output of child processes."""
