"""Imports what `elastic.attach` needs on first use, in the fork server and ahead of workers."""

import importlib.util

import elastic.frameworks.hugging_face.attach
from elastic.frameworks.hugging_face import _compat

# Otherwise the rest may not import, and the worker's `attach` says why.
if importlib.util.find_spec("accelerate") and not _compat.problem_with_attaching(with_peft=False):
    import elastic.frameworks.hugging_face.accelerate_loop
    import elastic.frameworks.hugging_face.training.trainer  # noqa: F401
