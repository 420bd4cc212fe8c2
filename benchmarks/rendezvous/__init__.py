"""The time to form a generation of many nodes, and what it costs the coordinator."""
