"""`elastic.init`, and the job that it returns."""

import atexit
import functools
import logging
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from elastic import logs, membership
from elastic.collectives.errors import PeerLostError
from elastic.collectives.grpc.group import DEFAULT_TIMEOUT
from elastic.collectives.world import World
from elastic.errors import TrainingError, check_count
from elastic.formatting import count
from elastic.membership import Membership
from elastic.mesh import Mesh, MeshError, MeshSpec
from elastic.runtime import meeting, script_exit
from elastic.runtime.backend import (
    Collate,
    LossFunction,
    WeightFunction,
    choose_framework,
    start_backend,
)
from elastic.runtime.data.steps import DataOptions, data_of
from elastic.runtime.evaluate import evaluate
from elastic.runtime.excepthook import show_without_traceback
from elastic.runtime.export import fallback_save
from elastic.runtime.export.full_state import full_state_dict
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.loop.control import EpochLoop, StepLoop
from elastic.runtime.loop.iterator import LoopIterator
from elastic.runtime.loop.step import Step
from elastic.runtime.monitor.heartbeat import progress_reporter
from elastic.runtime.recovery.resume import ResumableLoops

log = logging.getLogger(__name__)


class Job:
    """This rank's view of the training job: its mesh, its loops, and evaluation."""

    def __init__(self, mesh: JobMesh, timeout: float = DEFAULT_TIMEOUT) -> None:
        self.mesh = mesh
        self.rank = mesh.rank
        self.world_size = mesh.sizes.world_size
        self.device = mesh.backend.device
        self.backend = mesh.backend.library
        self.generation = membership.current().generation
        self._loops = ResumableLoops(mesh, self.generation, timeout)
        self._epochs: weakref.ref[EpochLoop] | None = None

    @property
    def run_id(self) -> str:
        """One name for the training, through restarts and requeues."""
        return self._loops.run_id

    def epochs(self, total: int, state: Any = None) -> Iterator[int]:
        """Yields the epochs up to `total` that are left. It restores `state`, and keeps it."""
        check_count("the number of epochs", total, least=0)
        if self._current_epochs():
            raise TrainingError("job.epochs cannot run inside another loop of job.epochs.")
        self._adopt(state)
        loop = EpochLoop(self.mesh, self._loops, state)
        self._epochs = weakref.ref(loop)
        return LoopIterator(loop.epochs(total), loop.leave)

    def steps(
        self,
        total: Any = None,
        state: Any = None,
        *,
        dataset: Any = None,
        global_batch: int | None = None,
        micro_batch: int | None = None,
        seed: int = 0,
        shuffle: bool | int = True,
        collate: Collate | None = None,
        loaders: int = 0,
        shards: int | None = None,
        pack: int | None = None,
    ) -> Iterator[Step]:
        """Yields the steps that are left. It restores `state`, and keeps it.

        `total` is a number of steps, or a loader. Without it there is one pass over `dataset`.
        """
        epochs = self._current_epochs()
        # A tensor or an array is iterable too, and is taken for a number.
        is_number = isinstance(total, str) or hasattr(total, "shape")
        is_loader = isinstance(total, Iterable) and not is_number
        options = DataOptions(
            dataset=dataset,
            global_batch=global_batch,
            micro_batch=micro_batch,
            seed=seed,
            shuffle=shuffle,
            collate=collate,
            loaders=loaders,
            shards=shards,
            pack=pack,
        )
        data = data_of(
            self.mesh,
            options,
            loader=total if is_loader else None,
            epoch=epochs.epoch if epochs else None,
            is_one_pass=total is None,
        )
        if is_loader or total is None:
            total = data.length
        if total is None:
            raise TrainingError(
                "job.steps needs a number of steps, a DataLoader, or a dataset= with a length."
            )
        check_count("the number of steps", total, least=0)
        if epochs is None:
            self._adopt(state)
            loop = StepLoop(self.mesh, self._loops, state)
            return progress_reporter().loop(loop.steps(data, total), loop.leave)
        if state is not None and state is not epochs.state:
            raise TrainingError(
                "job.steps has a state of its own inside job.epochs. Give all of it to job.epochs."
            )
        self._loops.stop_watching()
        return progress_reporter().loop(epochs.steps(data, total), epochs.leave_steps)

    def _current_epochs(self) -> EpochLoop | None:
        loop = self._epochs() if self._epochs else None
        return loop if loop and loop.epoch is not None else None

    def _adopt(self, state: Any) -> None:
        """Takes over the state for a new loop."""
        if state is not None:
            self._loops.stop_watching()
        values = state.values() if isinstance(state, dict) else [state]
        for value in values:
            self.mesh.backend.state_dicts.guard_if_sharded(value, self.mesh)
            if self.mesh.backend.reduces_gradients(value):
                self.mesh.plan_gradients(None, [])

    def evaluate(
        self,
        model: Any,
        dataset: Any,
        loss_fn: LossFunction | None = None,
        weight: WeightFunction | None = None,
        *,
        micro_batch: int,
        collate: Collate | None = None,
        loaders: int = 0,
    ) -> Any:
        """Returns the dataset's mean loss, or a dict if `loss_fn` gives one. All ranks call it."""
        return evaluate(
            self.mesh,
            model,
            dataset,
            loss_fn=loss_fn,
            weight=weight,
            micro_batch=micro_batch,
            collate=collate,
            loaders=loaders,
        )

    def full_state_dict(self, model: Any) -> dict[str, Any]:
        """Returns the state dict of the uncut model, on the host. Every rank calls it."""
        return full_state_dict(self.mesh, model)

    def phase(self, name: str, timeout: float | None = None) -> AbstractContextManager[None]:
        """Gives long work, such as sampling, `timeout` seconds in place of a step's limit."""
        return progress_reporter().phase(name, timeout)


_job: Job | None = None


def init(
    *,
    mesh: str | None = None,
    backend: str = "auto",
    device: Any = None,
    framework: str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
) -> Job:
    """Joins the job. Every rank calls it, and a second call returns the same job."""
    global _job
    show_without_traceback()
    try:
        logs.configure()
    except logs.LogLevelError as error:
        raise TrainingError(str(error)) from None
    if _job is None:
        framework = choose_framework(framework)
        _job = _join(framework, mesh=mesh, library=backend, device=device, timeout=timeout)
    else:
        _check_same_choices(_job, mesh=mesh, library=backend, framework=framework)
    return _job


def _join(framework: str, *, mesh: str | None, library: str, device: Any, timeout: float) -> Job:
    member = Membership.from_environment(os.environ, framework)
    sizes = _resolve_mesh(mesh or member.mesh, member.world_size)
    log.debug("joining with %s on the mesh %s, as %s", framework, sizes.describe(), member)
    meet = functools.partial(meeting.meet, member=member, mesh=sizes.describe(), timeout=timeout)
    with progress_reporter().phase("elastic.init", None):
        backend = start_backend(
            framework, library=library, device=device, timeout=timeout, meet=meet
        )
    log.debug("joined, on the device %s with the back end %s", backend.device, backend.library)
    membership.join(member)
    progress_reporter().watch_framework(backend.call_recorder)
    world = World(
        backend.store,
        member.rank,
        sizes,
        backend=backend.library,
        device=str(backend.device),
        framework=framework,
        timeout=timeout,
    )
    job = Job(JobMesh(world, backend), timeout)
    atexit.register(_close, os.getpid(), job.mesh, script_exit.watch())
    with progress_reporter().phase("elastic.init", None):
        job.mesh.connect()
    return job


def _check_same_choices(job: Job, *, mesh: str | None, library: str, framework: str | None) -> None:
    """Refuses a second `elastic.init` that asks for something else than the first."""
    is_other_mesh = mesh and _resolve_mesh(mesh, job.world_size) != job.mesh.sizes
    if is_other_mesh or library not in ("auto", job.backend):
        raise TrainingError(
            f"elastic.init() has already chosen the mesh {job.mesh} and the back end "
            f"{job.backend}. Call it once, or with no arguments."
        )
    chosen = job.mesh.backend.framework
    if framework not in (None, chosen):
        raise TrainingError(
            f"elastic.init() has already chosen {chosen}. Name the framework in the first call."
        )


def _resolve_mesh(text: str, world_size: int) -> Mesh:
    try:
        spec = MeshSpec.parse(text)
    except MeshError as error:
        raise TrainingError(str(error).removeprefix("--")) from None
    sizes = spec.resolve(world_size)
    if sizes is None:
        raise TrainingError(
            f"the mesh {spec} needs {spec.requirement()}, and this job has "
            f"{count(world_size, 'worker')}. Start it with `elastic-run --mesh {spec}`, which "
            "waits for a size that fits."
        )
    return sizes


def _close(pid: int, mesh: JobMesh, ending: script_exit.ScriptExit) -> None:
    # A forked child inherits the exit handlers.
    if os.getpid() == pid:
        if ending.is_failure:
            if membership.current().has_launcher:
                script_exit.record_error()
            # Closing would wait for calls that the others have yet to join, or never will.
            mesh.abort("its script has failed", PeerLostError)
        mesh.world.close()
        mesh.backend.close()
        # Last, so that a rank which waits for this one in a collective hears that it has left.
        fallback_save.stop_service()
