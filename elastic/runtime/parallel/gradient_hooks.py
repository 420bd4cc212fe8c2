"""Showing a script's gradient hook the whole gradient, when a rank has only a part of it."""

import itertools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from elastic.collectives.group import Tensor
from elastic.runtime.job_mesh import JobMesh
from elastic.runtime.parallel.parts import Part

# For a rank that registers its hook between the forward and the backward pass, a little later.
_PATIENCE_SECONDS = 2.0
_POLL_SECONDS = 0.01
_model_numbers = itertools.count()


class HookRegistry:
    """Finds out whether the other ranks that have parts of a parameter have its hook too.

    It goes through the store, since a collective would hang if only rank 0 had a hook.
    """

    def __init__(self, mesh: JobMesh) -> None:
        self._mesh = mesh
        self._prefix = f"gradient hooks/{next(_model_numbers)}"
        self._counts: Counter[tuple[int, str]] = Counter()
        # Names of the hooks that some rank was found to lack. No other such hook is waited for.
        self._unshared: set[str] = set()

    def __deepcopy__(self, _: object) -> Self:
        return self

    def announce(self, part: Part, hook: Callable[..., object]) -> "Registration":
        name = getattr(hook, "__qualname__", type(hook).__qualname__)
        line = getattr(getattr(hook, "__code__", None), "co_firstlineno", 0)
        name = f"{name}:{line}"
        self._counts[part.number, name] += 1
        key = f"{self._prefix}/{part.number}/{name}/{self._counts[part.number, name]}"
        self._mesh.trainer.store.set(f"{key}/{self._mesh.rank}", "")
        return Registration(self, part, name, key)

    def is_shared(self, registration: "Registration") -> bool:
        mesh = self._mesh
        peers = [mesh.rank]
        for axis in registration.part.gradient_axes:
            peers = [peer for rank in peers for peer in mesh.sizes.group(axis, rank)]
        keys = [f"{registration.key}/{peer}" for peer in peers]
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not mesh.trainer.store.check(keys):
            if registration.name in self._unshared or time.monotonic() > deadline:
                self._unshared.add(registration.name)
                return False
            time.sleep(_POLL_SECONDS)
        return True


@dataclass(eq=False)
class Registration:
    """Of one hook on one parameter."""

    registry: HookRegistry
    part: Part
    name: str
    key: str
    _is_shared: bool | None = None

    def is_shared(self) -> bool:
        """If not, the script treats ranks differently, and its hook gets this rank's part."""
        if self._is_shared is None:
            self._is_shared = self.registry.is_shared(self)
        return self._is_shared


def needs_gathering(part: Part) -> bool:
    """Whether backward gives this rank less than the gradient of a micro-batch."""
    return bool(part.gradient_axes)


def call_on_whole(part: Part, hook: Callable[[Tensor], Tensor | None], own: Tensor) -> Tensor:
    """Returns this rank's part of what the hook makes of the whole gradient."""
    if part.sp:
        # Reduction takes the mean over sp, so each rank may return the same.
        own = part.sp.sum(own) / part.sp.size
    terms = part.tp if part.is_headwise and not part.tp_cut else None
    whole = part.whole(terms.sum(own) if terms else own)
    changed = hook(whole)
    # A hook that returns nothing may have worked in place.
    own = part.own_part(whole if changed is None else changed)
    return own / terms.size if terms else own
