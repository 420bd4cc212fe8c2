"""Libraries that note their rank at import, which a warm worker can put right afterwards."""

import os
import sys

# By module, the variable that its `rank_zero_only.rank` comes from.
_SOURCES = {
    "lightning.fabric.utilities.rank_zero": "RANK",
    "lightning_fabric.utilities.rank_zero": "RANK",
    "torchmetrics.utilities.prints": "LOCAL_RANK",
}
# Lightning falls back on LOCAL_RANK where, as in the fork server, RANK is unset.
READS = frozenset((module, name) for module in _SOURCES for name in ("RANK", "LOCAL_RANK"))


def restate() -> None:
    for module, variable in _SOURCES.items():
        decorator = getattr(sys.modules.get(module), "rank_zero_only", None)
        if decorator is not None and variable in os.environ:
            decorator.rank = int(os.environ[variable])
