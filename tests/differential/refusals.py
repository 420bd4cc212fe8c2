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
_CLIPS = ("clip_2", "clip_1", "clip_inf")
_HOOKS = ("scaling_hook", "clamping_hook")


def _is_table_cut_by_tp(draw: Draw) -> bool:
    return draw.size("tp") > 1 and not draw.has("unplanned_ends")


def _is_table_cut(draw: Draw) -> bool:
    return draw.has("shard_parameters") or _is_table_cut_by_tp(draw)


def _has_dtensors(draw: Draw) -> bool:
    return draw.has("shard_parameters") or draw.size("tp", "ep") > 1


def _is_table_shared(draw: Draw) -> bool:
    return draw.world_size > 1 and draw.has("tied_head")


def _has_only_some_parameters(draw: Draw) -> bool:
    return draw.is_cut or (draw.stage > 0 and draw.size("sharding") > 1)


def _cannot_try_again(draw: Draw) -> bool:
    if draw.size("pp") > 1 or draw.has("shard_parameters"):
        return draw.has("retry", "retry_on_one_rank")
    return draw.size("dp", "sharding") > 1 and draw.has("retry_on_one_rank")


REFUSALS = (
    Refusal(
        "a wrong plan",
        lambda draw: draw.has(*_WRONG_PLANS),
        r"the plan does not fit|does not divide|pipeline stage gives NaN",
    ),
    Refusal(
        "calling a pipeline's model outside forward_backward's own pass",
        lambda draw: draw.size("pp") > 1 and draw.has("own_backward", "penalty"),
        r"only one pipeline stage|runs its layers twice|only the whole model",
    ),
    Refusal(
        "a parametrization on a weight that tp cuts",
        lambda draw: draw.size("tp") > 1 and draw.has("weight_norm", "parametrization"),
        r"parametrization",
    ),
    Refusal(
        "an earlier hook on a Paddle weight, with tp, sp or pp",
        lambda draw: (
            draw.framework == "paddle" and draw.size("tp", "sp", "pp") > 1 and draw.has(*_HOOKS)
        ),
        r"gradient hook",
    ),
    Refusal(
        "Paddle's Adam on a sparse table that is sharded or cut",
        lambda draw: (
            (draw.framework, draw.optimizer) == ("paddle", "Adam")
            and draw.has("sparse")
            and (draw.stage > 0 or _is_table_cut(draw))
        ),
        r"makes the sparse gradient",
    ),
    Refusal(
        "ClipGradByGlobalNorm where a stage has left out a group that is empty there",
        lambda draw: (
            draw.size("pp") > 1 and {"groups", "grad_clip_global_norm"} <= {*draw.features}
        ),
        r"the same optimizers and groups",
    ),
    Refusal(
        "a plain Lamb on parameters that are cut",
        lambda draw: draw.optimizer == "Lamb" and not draw.stage and draw.size("tp", "ep") > 1,
        r"Lamb must see whole",
    ),
    Refusal(
        "two parameters on one memory, which weight_norm makes of a tied weight",
        lambda draw: draw.has("weight_norm") and draw.has("tied_layers") and draw.world_size > 1,
        r"on the same memory",
    ),
    Refusal(
        "max_norm on a table that is cut or tied",
        lambda draw: draw.has("max_norm") and (_is_table_cut(draw) or _is_table_shared(draw)),
        r"max_norm|forward pass (has )?change",
    ),
    Refusal(
        "create_graph=True under FSDP2",
        lambda draw: draw.has("shard_parameters") and draw.has("slope", "penalty"),
        r"create_graph",
    ),
    Refusal(
        "thawing what was frozen when the ShardedOptimizer was made",
        lambda draw: draw.stage > 0 and draw.has("thaw_later"),
        r"was frozen",
    ),
    Refusal(
        "assigning to the data of a DTensor",
        lambda draw: draw.framework == "torch" and draw.has("assign_data") and _has_dtensors(draw),
        r"has no effect",
    ),
    Refusal(
        "SparseAdam on a table that tp cuts, or in a ShardedOptimizer under pp",
        lambda draw: (
            draw.has("sparse_adam")
            and (_is_table_cut_by_tp(draw) or (draw.stage > 0 and draw.size("pp") > 1))
        ),
        r"SparseAdam",
    ),
    Refusal(
        "rank 0 alone reading a sharded gradient after several of the script's own passes",
        lambda draw: draw.stage > 0 and draw.has("own_backward") and draw.has("norm_on_rank_0"),
        r"after several backward passes",
    ),
    Refusal(
        "a plain Adafactor on parameters that are cut",
        lambda draw: draw.optimizer == "Adafactor" and not draw.stage and _has_dtensors(draw),
        r"Adafactor must see whole",
    ),
    Refusal(
        "a norm over a selection of the gradients, under pp",
        lambda draw: draw.size("pp") > 1 and draw.has("sparse") and draw.has(*_CLIPS),
        r"a selection of gradients",
    ),
    Refusal(
        "a hand-written norm over one pipeline stage's gradients",
        lambda draw: draw.size("pp") > 1 and draw.has("own_norm", "own_squares"),
        r"only some of the parameters",
    ),
    Refusal(
        "an optimizer that looks across parameters, of which a rank has only some",
        lambda draw: draw.optimizer == "Normalised" and _has_only_some_parameters(draw),
        r"depends on the others",
    ),
    Refusal(
        "trying again after an exception in backward: with pp or FSDP2, or on some ranks only",
        _cannot_try_again,
        r"exception",
    ),
)


def allowed(draw: Draw) -> list[Refusal]:
    return [refusal for refusal in REFUSALS if refusal.applies(draw)]


def cause_of(draw: Draw, message: str) -> str | None:
    """None if this draw may not be refused with this message."""
    matching = (refusal for refusal in allowed(draw) if re.search(refusal.pattern, message))
    return next((refusal.cause for refusal in matching), None)
