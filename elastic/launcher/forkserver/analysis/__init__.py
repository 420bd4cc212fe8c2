"""Reads a script, without running it, to tell which of its imports can be done ahead of it.

The rule: go through the statements in order, into the user's own modules and functions. A change to
`os.environ`, `sys.path` or the warning filters is noted, to be replayed. Any other call, or store
into a module, stops the plan unless it is on the allowlist. So a doubt costs only time.
"""
