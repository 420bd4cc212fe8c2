"""The channels that carry bytes between two ranks: `shm` inside a node, `stream` between nodes."""
