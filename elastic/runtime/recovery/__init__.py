"""Keeping a loop's state, and bringing it back. The agent imports `line`, `parts` and `policy`."""
