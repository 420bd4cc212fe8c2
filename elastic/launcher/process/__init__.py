"""Starting child processes, and making sure that none outlives the launcher."""
