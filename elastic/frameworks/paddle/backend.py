"""Paddle's implementation of `Backend`, which documents each method."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import paddle

from elastic.collectives.world import choose_backend
from elastic.errors import TrainingError
from elastic.frameworks.paddle import _compat, devices
from elastic.frameworks.paddle.distributed import store
from elastic.frameworks.paddle.distributed.groups import check_backend
from elastic.frameworks.paddle.optim import plain, step_hooks
from elastic.frameworks.paddle.parallel.framework import PaddleFramework
from elastic.frameworks.paddle.review.live_objects import LEAVES
from elastic.frameworks.paddle.state.export import PaddleStateDicts
from elastic.frameworks.paddle.training import batches, loaders, passes, step_batches
from elastic.runtime.loop.updates import note_training
from elastic.runtime.meeting import Meet, Setup
from elastic.runtime.review.bare_models import BareModels
from elastic.runtime.review.loop_norms import LoopNorms
from elastic.sharding.grid import Grid


def start(library: str, device: Any, timeout: float, meet: Meet) -> "PaddleBackend":
    """Chooses the device and the library of collectives, and joins the job."""
    if problem := _compat.problem("elastic.init()"):
        raise TrainingError(problem)
    if not paddle.in_dynamic_mode():
        raise TrainingError("elastic.init() is for dygraph. Leave out paddle.enable_static().")
    try:
        device = devices.take(device, library)
        library = choose_backend(library, device, "paddle")
        check_backend(library, device)
    except ValueError as error:
        raise TrainingError(str(error)) from None
    meet(store.connect(timeout), _describe(library, device))
    step_batches.watch_hooks()
    loaders.watch_loaders()
    return PaddleBackend(library, device, timeout)


def _describe(library: str, device: str) -> Setup:
    return Setup(
        framework="Paddle",
        version=paddle.version.full_version,
        device=devices.parse(device)[0],
        device_model=devices.model_of(device),
        library=library,
        library_version=paddle.version.nccl() if library == "nccl" else "",
        # We make no use of Paddle's own.
        default_group="",
        why_no_device=devices.why_no_device,
    )


class PaddleBackend:
    """Trains with Paddle, whose own store it shares with `paddle.distributed`."""

    framework = "paddle"
    load = staticmethod(batches.load)
    describe_loader = staticmethod(loaders.describe_loader)
    own_pass = staticmethod(step_batches.own_pass)
    framework_type = PaddleFramework
    loop_norms = staticmethod(partial(LoopNorms, leaves=LEAVES))
    bare_models = staticmethod(partial(BareModels, leaves=LEAVES))
    prepare_loader = staticmethod(batches.prepare_loader)
    forward_backward = staticmethod(passes.forward_backward)
    evaluator = passes.PaddleEvaluator
    state_dicts = PaddleStateDicts()

    def __init__(self, library: str, device: str, timeout: float) -> None:
        self.library = library
        self.device = device
        self.store = store.connect(timeout)
        self.timeout = timeout

    def reduces_gradients(self, value: object) -> bool:
        """We take a `DataParallel`'s reduction over."""
        return False

    def watch_optimizers(self) -> None:
        step_hooks.before_step(note_training)
        plain.watch_steps()

    def share_communicator(self, ranks: Sequence[int], name: str) -> None:
        """Nothing of ours runs on Paddle's own groups."""

    def process_group(self, ranks: Sequence[int], name: str) -> Any:
        raise TrainingError(
            "job.mesh.process_group is for torch. Use job.mesh.group(...), which carries Paddle's "
            "tensors, or fleet's own groups."
        )

    def device_mesh(self, grid: Grid, axes: Sequence[str]) -> Any:
        shape = [grid.size_of(axis) for axis in axes]
        ranks = np.reshape(grid.through(store.rank_and_size()[0], axes).ranks, shape)
        return paddle.distributed.ProcessMesh(ranks, list(axes))

    def call_recorder(self) -> None:
        """Paddle keeps no record of its collectives."""

    def abort(self) -> None:
        """Paddle cannot abort a communicator. They end with the process."""

    def close(self) -> None:
        """The store is Paddle's, and ends with the process."""
