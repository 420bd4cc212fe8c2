"""All that Elastic may refuse. Any other `TrainingError` fails the test, so keep this short."""

import re
from collections.abc import Callable
from typing import NamedTuple

from tests.differential.draws import Draw


class Refusal(NamedTuple):
    cause: str
    applies: Callable[[Draw], bool]
    # Of the message, which must name this cause and not another.
    pattern: str


_WRONG_PLANS = (
    *("wrong_fused", "wrong_swapped", "wrong_across_features"),
    *("wrong_across_tokens", "wrong_skip"),
)

REFUSALS = (
    Refusal("a wrong plan", lambda draw: draw.has(*_WRONG_PLANS), r"plan|pipeline stage gives NaN"),
    Refusal(
        "calling the model outside forward_backward's own pass, with pp",
        lambda draw: draw.size("pp") > 1 and draw.has("own_backward", "penalty"),
        r"only one pipeline stage|runs its layers twice|only the whole model",
    ),
    Refusal(
        "a parametrization on a weight that tp cuts",
        lambda draw: draw.size("tp") > 1 and draw.has("weight_norm", "parametrization"),
        r"needs a plain|parametriz",
    ),
    Refusal(
        "max_norm on several ranks",
        lambda draw: draw.world_size > 1 and draw.has("max_norm"),
        r"max_norm",
    ),
    Refusal(
        "thawing what was frozen when the ShardedOptimizer was made",
        lambda draw: draw.stage > 0 and draw.has("thaw_later"),
        r"was frozen",
    ),
    Refusal(
        "assigning to the data of a ShardedOptimizer's parameter",
        lambda draw: draw.stage > 0 and draw.has("assign_data"),
        r"other memory",
    ),
)


def allowed(draw: Draw) -> list[Refusal]:
    return [refusal for refusal in REFUSALS if refusal.applies(draw)]


def cause_of(draw: Draw, message: str) -> str | None:
    """None if this draw may not be refused with this message."""
    matching = (refusal for refusal in allowed(draw) if re.search(refusal.pattern, message))
    return next((refusal.cause for refusal in matching), None)
