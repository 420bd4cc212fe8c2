"""What each of this rank's micro-batches counts for in the global batch."""

from typing import Any

from elastic.runtime.errors import TrainingError
from elastic.runtime.reduction import Reduction
from elastic.runtime.trainer import Loaded, WeightFunction


def shares_of(model: Reduction, loaded: list[Loaded], weight: WeightFunction | None) -> list[float]:
    mesh = model.mesh
    weights = [weight_of(one, weight) for one in loaded]
    total = model.autograd.doubles([sum(weights)], mesh.trainer.device)
    if mesh.data_size > 1:
        mesh.group("dp", "sharding").all_reduce(total)
    return [own and own / total.item() for own in weights]


def weight_of(loaded: Loaded, weight: WeightFunction | None) -> float:
    if loaded.of.is_filler:
        return 0.0
    return _checked(weight(loaded.batch)) if weight else float(len(loaded.of.samples))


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
