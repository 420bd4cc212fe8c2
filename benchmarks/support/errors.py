"""The error that a benchmark records as a result."""


class RunFailedError(Exception):
    """A run gave no figure: its deadline passed, or one of its processes exited."""
