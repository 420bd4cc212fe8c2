"""Warm starts: workers are forked from a process that has imported the script's libraries."""
