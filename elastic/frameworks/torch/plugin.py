"""torch's implementation of `elastic.frameworks.plugin.Plugin`, which documents each function.

The fork server imports this module, so each part is imported only when it is asked for.
"""

from __future__ import annotations

import signal
import socket
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed

from elastic import versions

if TYPE_CHECKING:
    from elastic.checkpoint.state import tensors
    from elastic.collectives.world import GroupFactory
    from elastic.runtime.backend import Backend
    from elastic.runtime.meeting import Meet
    from elastic.runtime.recovery.state import contents, rng
    from elastic.runtime.recovery.state.metrics import Metrics


def _serve_store(listener: socket.socket, address: str) -> None:
    from elastic.frameworks.torch.distributed import store

    _server = store.serve_on(listener, address)
    while True:
        signal.pause()


serve_store = _serve_store if torch.distributed.is_available() else None
warm_start_problem = versions.TORCH_FOR_WARM_STARTS.problem(torch.__version__, "a warm start")


def reseed() -> None:
    # Not torch.seed(), which would also queue a seed for every device.
    torch.default_generator.seed()


def generator_state() -> bytes:
    return bytes(torch.default_generator.get_state().tolist())


def prepare_worker() -> None:
    # The fork server imports that module only for a script that may compile.
    if "elastic.frameworks.torch.compile.preloaded" in sys.modules:
        from elastic.frameworks.torch.compile import cache

        cache.remove_unfinished_builds()


def check_devices(indices: list[int], is_required: bool) -> None:
    from elastic.frameworks.torch import devices

    devices.check_devices(indices, is_required)


def group_factory() -> GroupFactory:
    from elastic.frameworks.torch.distributed import groups

    return groups


def state_access(state: object, cast: bool) -> tensors.Framework:
    from elastic.frameworks.torch.state.access import State

    return State(state, cast)


def state_contents() -> contents.Framework:
    from elastic.frameworks.torch.state import contents

    return contents


def metrics() -> Metrics:
    from elastic.frameworks.torch.state import metrics

    return metrics


def global_generators(device: Any) -> dict[str, rng.Generator]:
    from elastic.frameworks.torch.state.rng import generators

    return generators(device)


def start_backend(library: str, device: Any, timeout: float, meet: Meet) -> Backend:
    from elastic.frameworks.torch.backend import start

    return start(library, device, timeout, meet)


def is_model(value: object) -> bool:
    return isinstance(value, torch.nn.Module)


def parallelizer() -> Callable[..., object]:
    from elastic.frameworks.torch.parallel.parallelize import parallelize

    return parallelize


def sharded_optimizer_class() -> type:
    from elastic.frameworks.torch.optim.sharded import ShardedOptimizer

    return ShardedOptimizer


def guard_libraries() -> None:
    # Accelerate counts the workers itself, which must not change what a step does.
    if "accelerate.scheduler" in sys.modules:
        from elastic.frameworks.hugging_face import accelerate_loop

        accelerate_loop.guard()


def peft_models(state: object) -> list[dict[str, Any]]:
    if "peft" not in sys.modules:
        return []
    from elastic.frameworks.hugging_face import peft_configs

    return peft_configs.described(state)
