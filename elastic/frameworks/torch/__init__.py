"""Everything that imports torch. Importing it registers the `torch.distributed` back end `grpc`."""

from typing import Any

import torch.distributed


def _make_process_group(options: Any, _: object) -> Any:
    # Late, since most programs never ask for it.
    from elastic.frameworks.torch.distributed.process_group import GrpcProcessGroup

    return GrpcProcessGroup(options)


def _register() -> None:
    backend = torch.distributed.Backend
    backend.register_backend(
        "grpc", _make_process_group, extended_api=True, devices=["cpu", "cuda"]
    )
    # Naming any other device above may make `grpc` its default, and with torch 2.5 or older a part
    # of every `init_process_group()` that names no back end.
    backend.backend_capability["grpc"].append("xpu")


if torch.distributed.is_available():
    _register()
