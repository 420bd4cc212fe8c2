"""Adapts to what a node runs on: its devices, its scheduler and its cloud."""
