"""torch's tensors in host memory, for the `grpc` back end."""

import contextlib
from functools import partial

import torch

from elastic.collectives.grpc.host import Staged
from elastic.dtypes import DType
from elastic.frameworks.torch import _compat, devices
from elastic.frameworks.torch.arrays import FROM_TORCH, is_packed_on_host, to_numpy


class TorchStager:
    """Views a packed host tensor in place, and copies any other."""

    def dtype_of(self, tensor: object) -> DType:
        return dtype_of(tensor)

    def stage(self, tensor: torch.Tensor, is_read: bool, is_written: bool) -> Staged:
        dtype = FROM_TORCH[tensor.dtype]
        tensor = _compat.awaited(tensor)
        if is_packed_on_host(tensor):
            return to_numpy(tensor, dtype).reshape(-1), None, None
        tensor = tensor.detach()
        # torch keeps pinned blocks for reuse.
        copy = torch.empty(
            tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=not tensor.is_cpu
        )
        stream = None if tensor.is_cpu else torch.accelerator.current_stream(tensor.device)

        def move(source: torch.Tensor, target: torch.Tensor) -> None:
            if stream:
                devices.use_on_this_thread(stream.device)
            # Behind what the caller had queued, and done before anyone is told so.
            with stream or contextlib.nullcontext(), torch.inference_mode(target.is_inference()):
                target.copy_(source)

        fetch = partial(move, tensor, copy) if is_read else None
        write_back = partial(move, copy, tensor) if is_written else None
        return to_numpy(copy, dtype).reshape(-1), fetch, write_back


def dtype_of(tensor: object) -> DType:
    """Returns a dense tensor's dtype. Raises `TypeError` for anything else."""
    if not isinstance(tensor, torch.Tensor):
        what = str(type(tensor))
    elif tensor.layout is torch.strided and tensor.dtype in FROM_TORCH:
        return FROM_TORCH[tensor.dtype]
    else:
        what = f"{tensor.layout} tensor of {tensor.dtype}"
    raise TypeError(f"a group cannot carry a {what}. Use a dense tensor.")
