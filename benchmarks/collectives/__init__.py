"""The latency and bandwidth of collectives."""
