"""Runs in every `import torch` of an environment that has us, so it must be tiny and never fail."""

import os


def register() -> None:
    """Registers the `torch.distributed` back end `grpc`, in a worker of our launcher."""
    if "ELASTIC_LAUNCHER" not in os.environ:
        return
    try:
        import elastic.frameworks.torch  # noqa: F401
    except Exception:
        # Whatever is wrong, a script that does not ask for that back end must still run.
        import logging

        logging.getLogger(__name__).debug("cannot register the back end grpc", exc_info=True)
