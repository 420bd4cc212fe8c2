"""What the first `torch.compile` imports, even when its cache has everything."""

import contextlib
import importlib

import elastic.frameworks.torch.compiling.cache  # noqa: F401

for _name in (
    *("_inductor.compile_fx", "_inductor.async_compile", "_inductor.select_algorithm"),
    *("_dynamo.backends.distributed", "_dynamo.backends.debugging", "_dynamo.repro.after_dynamo"),
    *("_dynamo.testing", "distributed.tensor.experimental", "utils.cpp_extension"),
):
    # They differ between releases.
    with contextlib.suppress(ImportError):
        importlib.import_module(f"torch.{_name}")

# It hashes all of torch's source, once in a process.
importlib.import_module("torch._inductor.codecache").torch_key()
