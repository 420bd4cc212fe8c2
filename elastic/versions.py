"""Which releases of other libraries each feature works with.

One that is too old is refused. A newer one than we know is tried, unless it lacks a private name
that we use: each framework's `_compat` module lists those, with a probe for each.
"""

import functools
import importlib.util
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from elastic import installed as distributions

# By the private name that it reaches for. A probe raises if that name has gone.
Probes = Mapping[str, Callable[[], object]]


class Requirement(NamedTuple):
    """The releases of a package that a feature works with."""

    package: str
    oldest: str
    newest_tested: str

    def problem(self, installed: str, feature: str, probes: Probes | None = None) -> str | None:
        """Says in one line why `feature` cannot run on this version, or returns None if it can."""
        if not is_at_least(installed, self.oldest):
            return (
                f"{feature} needs {self.package} {self.oldest} or later, and {installed} is "
                f"installed. Upgrade with: pip install '{self.package}>={self.oldest}'"
            )
        for name, probe in (probes or {}).items():
            try:
                probe()
            except (AttributeError, ImportError, LookupError, TypeError):
                return (
                    f"{feature} needs {name}, which {self.package} {installed} does not have. "
                    f"Upgrade elastic-run, or install {self.package} {self.oldest} to "
                    f"{self.newest_tested}."
                )
        return None


# Warm starts, for scripts that use nothing else of ours.
TORCH_FOR_WARM_STARTS = Requirement("torch", oldest="2.4", newest_tested="2.14")
# `job.steps`, the sharded optimizer, every axis, checkpoints and the `grpc` back end.
TORCH = Requirement("torch", oldest="2.7", newest_tested="2.14")
PADDLE = Requirement("paddlepaddle", oldest="3.3", newest_tested="3.3")
# `elastic.attach`, and the built-in plans.
TRANSFORMERS = Requirement("transformers", oldest="4.57", newest_tested="5.27")
ACCELERATE = Requirement("accelerate", oldest="1.10", newest_tested="1.16")
PEFT = Requirement("peft", oldest="0.17", newest_tested="0.22")
# A loop that has metrics. The oldest is the first with `metric_state`.
TORCHMETRICS = Requirement("torchmetrics", oldest="1.1", newest_tested="1.9")


# Our own dependencies that other packages often pin, and so downgrade, by the module of each.
CORE_DEPENDENCIES = {
    "google.protobuf": Requirement("protobuf", oldest="5.28.1", newest_tested="7.37"),
    "grpc": Requirement("grpcio", oldest="1.68", newest_tested="1.86"),
    "numpy": Requirement("numpy", oldest="1.26", newest_tested="2.6"),
}


@functools.cache
def dependency_problem() -> str | None:
    """Says in one line which core dependency is missing or too old, or returns None."""
    names = "|".join(requirement.package for requirement in CORE_DEPENDENCIES.values())
    found = distributions.find_versions(names)
    for module, requirement in CORE_DEPENDENCIES.items():
        package = requirement.package
        oldest = requirement.oldest
        if package in found:
            problem = requirement.problem(found[package], "Elastic")
            if problem:
                return problem
        # A package that no installer has recorded gets the benefit of the doubt.
        elif not _is_importable(module):
            return (
                f"Elastic needs {package} {oldest} or later, and none is installed. "
                f"Install it with: pip install '{package}>={oldest}'"
            )
    return None


def version_text() -> str:
    """Returns what `--version` prints: a line each for us, Python and the installed frameworks."""
    ours = distributions.find_versions("elastic-run").get("elastic-run", "(not installed)")
    stack = {"elastic-run": ours} | distributions.describe_stack(distributions.FRAMEWORKS)
    return "\n".join(f"{name} {version}" for name, version in stack.items())


def is_at_least(installed: str, release: str) -> bool:
    """Compares release numbers only, so a vendor's `2.7.0a0+nv25.02` counts as 2.7.

    A build from source may have no number at all (`0.0.0`), and counts as new.
    """
    numbers = _release(installed)
    return not any(numbers) or numbers >= _release(release)


def _is_importable(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ImportError:
        return False


def _release(version: str) -> tuple[int, ...]:
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()
