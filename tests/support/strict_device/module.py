"""`torch.strict`, the counterpart of `torch.cuda`. Importing it installs the device."""

import contextlib
import ctypes
import functools
import re
import sys
import types
from pathlib import Path

import torch

from tests.support.strict_device.build import LIBRARY, built_folder

_TORCH = Path(torch.__file__).parent
# The files that are never a call's site.
HIDDEN = (f"{_TORCH}/", f"{Path(__file__).parent}/", contextlib.__file__)
# The lists in torch's header, in the order of `Policy` in device.cc.
_AUTOCAST_LISTS = ("LOWER_PRECISION_FP", "FP32", "FP32_SET_OPT_DTYPE", "PROMOTE")
_Listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_int64)
_library = ctypes.CDLL(str(built_folder() / LIBRARY))

Stream = torch.Stream
Event = torch.Event
current_device = torch.accelerator.current_device_index
current_stream = torch.accelerator.current_stream
set_stream = torch.accelerator.set_stream
synchronize = torch.accelerator.synchronize
empty_cache = torch.accelerator.empty_cache
memory_stats = torch.accelerator.memory_stats
memory_allocated = torch.accelerator.memory_allocated
max_memory_allocated = torch.accelerator.max_memory_allocated
reset_peak_memory_stats = torch.accelerator.reset_peak_memory_stats


def device_count():
    return _library.strict_device_count()


def is_available():
    return device_count() > 0


def is_initialized():
    return bool(_library.strict_is_initialized())


def _is_in_bad_fork():
    return bool(_library.strict_is_bad_fork())


def _index(device):
    if isinstance(device, str):
        device = torch.device(device)
    index = device.index if isinstance(device, torch.device) else device
    return current_device() if index is None else index


def set_device(device):
    torch.accelerator.set_device_index(_index(device))


def device(device):
    return torch.accelerator.device_index(_index(device))


def get_device_name(device=None):
    return "strict test device"


def default_stream(device=None):
    kind = current_stream().device_type
    return torch.Stream(stream_id=0, device_index=_index(device), device_type=kind)


@contextlib.contextmanager
def stream(stream):
    if stream is None:
        yield
        return
    with device(stream.device):
        before = current_stream()
        set_stream(stream)
        try:
            yield
        finally:
            set_stream(before)


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def is_bf16_supported():
    return True


def get_rng_state(device=None):
    return default_generators[_index(device)].get_state()


def set_rng_state(state, device=None):
    default_generators[_index(device)].set_state(state)


def get_rng_state_all():
    return [get_rng_state(index) for index in range(device_count())]


def set_rng_state_all(states):
    for index, state in enumerate(states):
        set_rng_state(state, index)


def manual_seed(seed):
    default_generators[current_device()].manual_seed(seed)


def manual_seed_all(seed):
    for generator in default_generators:
        generator.manual_seed(seed)


def initial_seed():
    return default_generators[current_device()].initial_seed()


def cudart():
    """The two calls of `torch.cuda.cudart()` that pin existing memory."""

    def register(pointer, size, flags):
        return _library.strict_host_register(ctypes.c_void_p(pointer), ctypes.c_size_t(size))

    def unregister(pointer):
        return _library.strict_host_unregister(ctypes.c_void_p(pointer))

    return types.SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=unregister)


# Kept for good, since another thread may be about to call it.
_listener_for = functools.cache(_Listener)


def listen(function):
    _library.strict_listen(function and _listener_for(function))


def _native_dropout(tensor, probability, train):
    """The CPU's kernel would draw from the CPU's generator."""
    if train is False:
        return tensor.clone(), torch.ones_like(tensor, dtype=torch.bool)
    mask = torch.empty_like(tensor, dtype=torch.bool).bernoulli_(1 - probability)
    scale = 0 if probability == 1 else 1 / (1 - probability)
    return tensor * mask * scale, mask


def _histc(tensor, bins=100, min=0, max=0):
    """CUDA's kernel also takes integers, which transformers' experts rely on."""
    counts = tensor.new_empty(bins, dtype=torch.float64)
    return torch.histc(tensor.double(), bins, min, max, out=counts).to(tensor.dtype)


def _register_autocast():
    header = (_TORCH / "include/ATen/autocast_mode.h").read_text().replace("\\\n", "")
    for policy, name in enumerate(_AUTOCAST_LISTS):
        ops = re.search(rf"#define AT_FORALL_{name}\(_\)(.*)", header)[1]
        for op in re.findall(r"\b_\((.*?)\)", ops):
            _library.strict_autocast(re.sub(r",\s*", ".", op).encode(), policy)


torch.utils.rename_privateuse1_backend("strict")
_library.strict_install()
torch._register_device_module("strict", sys.modules[__name__])
torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
_register_autocast()
_kernels = torch.library.Library("aten", "IMPL")
_kernels.impl("native_dropout", _native_dropout, "PrivateUse1")
_kernels.impl("histc", _histc, "PrivateUse1")
default_generators = tuple(torch.ops.strict.default_generator(index) for index in range(16))


def _make_sccl_group(options, _):
    # Late, since it imports elastic.
    from tests.support.strict_device import sccl

    return sccl.ProcessGroupSCCL(options)


torch.distributed.Backend.register_backend(
    "sccl", _make_sccl_group, extended_api=True, devices=["strict"]
)
