"""`elastic-run`: the command line, the agent and its workers."""
