"""What each of this rank's micro-batches counts for in the global batch."""

from typing import Any

from elastic.runtime.errors import TrainingError
from elastic.runtime.reduction import Reduction
from elastic.runtime.trainer import Loaded, WeightFunction


def shares_of(model: Reduction, loaded: list[Loaded], weight: WeightFunction | None) -> list[float]:
    mesh = model.mesh
    weights = [
        0.0 if of.is_filler else _checked(weight(batch)) if weight else float(len(of.samples))
        for batch, of in loaded
    ]
    total = model.autograd.doubles([sum(weights)], mesh.trainer.device)
    if mesh.data_size > 1:
        mesh.group("dp", "sharding").all_reduce(total)
    return [own and own / total.item() for own in weights]


def _checked(weight: Any) -> float:
    try:
        if 0 <= float(weight) < float("inf"):
            return float(weight)
    except (TypeError, ValueError, RuntimeError):
        pass
    raise TrainingError(
        f"weight(batch) gave {weight!r}. It must be one number: how many things the loss is "
        "the mean of."
    )
