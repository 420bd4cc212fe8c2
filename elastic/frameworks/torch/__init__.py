"""Everything that imports torch. Importing it registers the `torch.distributed` back end `grpc`."""

from typing import Any

import torch.distributed


def _make_process_group(options: Any, _: object) -> Any:
    # Late, since most programs never ask for it.
    from elastic.frameworks.torch.process_group import GrpcProcessGroup

    return GrpcProcessGroup(options)


if torch.distributed.is_available():
    torch.distributed.Backend.register_backend(
        "grpc", _make_process_group, extended_api=True, devices=["cpu", "cuda", "xpu"]
    )
