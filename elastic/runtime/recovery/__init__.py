"""Restoring a loop's state, and deciding when to snapshot, save and stop."""
