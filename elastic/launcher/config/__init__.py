"""Turns the command line and the environment into a node's checked configuration.

`flags.py` has the table of all flags. `node.read_config` is the way through this package.
"""
