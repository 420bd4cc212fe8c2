"""Runs in every `import torch` of an environment that has us, so it must be tiny and never fail."""

import contextlib
import importlib
import os


def register() -> None:
    if "ELASTIC_LAUNCHER" in os.environ:
        with contextlib.suppress(Exception):
            importlib.import_module("elastic.frameworks.torch")
