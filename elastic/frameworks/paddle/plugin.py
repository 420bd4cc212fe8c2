"""Paddle's implementation of `elastic.frameworks.plugin.Plugin`, which documents each function.

The fork server imports this module, so each part is imported only when it is asked for.
"""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import paddle

from elastic.frameworks.paddle import _compat, warm_worker

if TYPE_CHECKING:
    from elastic.checkpoint.state import tensors
    from elastic.collectives.world import GroupFactory
    from elastic.runtime.backend import Backend
    from elastic.runtime.meeting import Meet
    from elastic.runtime.recovery.state import contents, rng
    from elastic.runtime.recovery.state.metrics import Metrics

# Paddle's rank 0 always serves the store itself.
serve_store = None
warm_start_problem = None
prepare_worker = warm_worker.prepare


def reseed() -> None:
    seed = int.from_bytes(os.urandom(7))
    if _compat.has(_compat.CPU_GENERATOR):
        _compat.cpu_generator().manual_seed(seed)
    else:
        # Only as a last resort, since it also wakes every device.
        paddle.seed(seed)


def generator_state() -> bytes:
    return pickle.dumps(paddle.get_rng_state("cpu"))


def check_devices(indices: list[int], is_required: bool) -> None:
    from elastic.frameworks.paddle import devices

    devices.check_devices(indices, is_required)


def group_factory() -> GroupFactory:
    from elastic.frameworks.paddle.distributed import groups

    return groups


def state_access(state: object, cast: bool) -> tensors.Framework:
    from elastic.frameworks.paddle.state.access import State

    return State(state, cast)


def state_contents() -> contents.Framework:
    from elastic.frameworks.paddle.state import contents

    return contents


def metrics() -> Metrics:
    from elastic.frameworks.paddle.state import metrics

    return metrics


def global_generators(device: Any) -> dict[str, rng.Generator]:
    from elastic.frameworks.paddle.state.rng import generators

    return generators(device)


def start_backend(library: str, device: Any, timeout: float, meet: Meet) -> Backend:
    from elastic.frameworks.paddle.backend import start

    return start(library, device, timeout, meet)


def is_model(value: object) -> bool:
    return isinstance(value, paddle.nn.Layer)


def parallelizer() -> Callable[..., object]:
    from elastic.frameworks.paddle.parallel.parallelize import parallelize

    return parallelize


def sharded_optimizer_class() -> type:
    from elastic.frameworks.paddle.optim.sharded import ShardedOptimizer

    return ShardedOptimizer


def guard_libraries() -> None:
    """No library on top of Paddle needs a guard."""


def peft_models(state: object) -> list[dict[str, Any]]:
    return []
