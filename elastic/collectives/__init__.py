"""Collectives that fail at once, and name the rank that is to blame."""
