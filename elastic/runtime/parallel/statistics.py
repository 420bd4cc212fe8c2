"""Keeps the running statistics of a module with no role equal on all pipeline stages.

A stage that ends before the module never runs it, and one that begins after it gives it NaN. The
first stage that runs it has the real input, and shares its statistics after each step.
"""

from functools import partial
from typing import Self

from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.framework import Framework
from elastic.runtime.parallel.plan import Module
from elastic.runtime.parallel.stages import stage_of


class SharedStatistics:
    """Notes which of those modules this stage has run, and broadcasts their statistics."""

    def __init__(
        self, framework: Framework, model: Module, mesh: JobMesh, *, stages: dict[str, int]
    ) -> None:
        self._framework = framework
        self._mesh = mesh
        self._modules = [
            module
            for name, module in model.named_modules()
            if stage_of(name, stages) is None and framework.statistics_of(module)
        ]
        self._have_run: set[int] = set()
        for number, module in enumerate(self._modules):
            module.register_forward_hook(partial(SharedStatistics._note, self, number))

    def __deepcopy__(self, _: object) -> Self:
        return self

    def share(self) -> None:
        """Broadcasts from the first stage that has run each module. Every stage calls it."""
        if not self._modules:
            return
        group = self._mesh.group("pp")
        numbers = range(len(self._modules))
        own = [float(group.rank if number in self._have_run else group.size) for number in numbers]
        self._have_run.clear()
        first_stages = self._mesh.reduce_on_host(own, "pp", op="min")
        for module, stage in zip(self._modules, first_stages, strict=True):
            if stage == group.size:
                continue  # No stage has run it.
            for statistic in self._framework.statistics_of(module):
                group.broadcast(statistic.detach(), int(stage))

    def _note(self, number: int, *_: object) -> None:
        self._have_run.add(number)
