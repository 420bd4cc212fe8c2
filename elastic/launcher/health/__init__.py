"""Detecting hung ranks, and checking a quarantined node."""
