"""From the command line and the environment to a node's checked configuration."""
