"""The oldest release of each library that a feature works with. A newer one is always tried."""

import re
from typing import NamedTuple


class Requirement(NamedTuple):
    package: str
    oldest: str

    def is_met_by(self, installed: str) -> bool:
        """Compares release numbers only, so a vendor's `2.7.0a0+nv25.02` counts as 2.7.

        A build from source may have no number at all (`0.0.0`), and is tried.
        """
        release = _release(installed)
        return not any(release) or release >= _release(self.oldest)

    def explain(self, installed: str, feature: str) -> str:
        """One line for a user whose version is too old."""
        return (
            f"{feature} needs {self.package} {self.oldest} or later, and {installed} is installed. "
            f"Upgrade with: pip install '{self.package}>={self.oldest}'"
        )


# Warm starts, for scripts that use nothing else of ours.
TORCH_FOR_WARM_STARTS = Requirement("torch", "2.4")
# `job.steps`, the sharded optimizer, every axis, checkpoints and the `grpc` back end.
TORCH = Requirement("torch", "2.7")
PADDLE = Requirement("paddlepaddle", "3.3")
# `elastic.attach`, and the built-in plans.
TRANSFORMERS = Requirement("transformers", "4.57")
ACCELERATE = Requirement("accelerate", "1.10")
PEFT = Requirement("peft", "0.17")


def _release(version: str) -> tuple[int, ...]:
    numbers = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, numbers[0].split("."))) if numbers else ()
