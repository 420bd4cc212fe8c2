"""What each of this rank's micro-batches counts for in the global batch."""

from typing import Any

from elastic.collectives.group import Tensor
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


def experts_of(model: Reduction) -> set[Tensor]:
    """Returns the parameters whose gradient also comes from other ranks' micro-batches."""
    if model.mesh.ep == 1:
        return set()
    spreads = model.spreads.items()
    return {parameter for parameter, spread in spreads if "ep" in spread.layout.grid.names}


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
