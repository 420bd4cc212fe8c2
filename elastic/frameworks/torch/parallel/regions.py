"""Begins and ends the regions between tp's columns and their row, where activations are sharded.

Each rank needs random numbers of its own there. A compiled graph cannot reseed, so it breaks at
both ends of a region, unless the plan check has shown that nothing in it draws any.
"""

import torch
from torch import Tensor, nn

from elastic.frameworks.torch import _compat
from elastic.frameworks.torch.parallel.context import DropoutRates, ParallelContext
from elastic.frameworks.torch.training import seeds

_DROPOUTS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d, nn.AlphaDropout)


def dropout_rates(context: ParallelContext, owner: nn.Module) -> DropoutRates:
    """Finds the rates in the module around a region, which may make it draw.

    The plan check skips the built-in models, whose attention keeps its rate as a number.
    """
    rates: DropoutRates = []
    for module in owner.modules():
        if isinstance(module, _DROPOUTS):
            rates.append((module, "p"))
        numbers = [key for key, value in vars(module).items() if type(value) in (int, float)]
        rates += [(module, key) for key in numbers if "drop" in key]
    context.dropout_rates.append(rates)
    return rates


def note_check(context: ParallelContext) -> None:
    """Follows the plan check's trials, which have run every region in eager mode.

    They have shown where the dropout layers are, except those that were off.
    """
    context.are_regions_known = True
    for rates in context.dropout_rates:
        rates[:] = [
            (module, key)
            for module, key in rates
            if not (isinstance(module, _DROPOUTS) and _is_on(module, key))
        ]


def enter(context: ParallelContext, input: Tensor, rates: DropoutRates) -> Tensor:
    """Returns a column's input as `fan_out` gives it."""
    if not torch.compiler.is_compiling() or _may_draw(context, rates):
        return _reseed_for_sharded_dropout(context, input)
    graph = _compat.traced_graph_id()
    fanned_out: Tensor = _compat.with_side_effects(_fan_out_once, context, input, graph)
    return fanned_out


def leave(context: ParallelContext, device: torch.device) -> None:
    """Ends the region, at its row."""
    if not torch.compiler.is_compiling() or context.generator_states or _may_draw(context, []):
        _reseed_after_sharded_dropout(context, device)
    else:
        _compat.with_side_effects(ParallelContext.end_region, context)


def _fan_out_once(context: ParallelContext, input: Tensor, graph: int | None) -> Tensor:
    """Query, key and value read one tensor, whose gradient then needs only one all-reduce."""
    assert context.tp is not None
    is_same_input = context.fanned_out and context.fanned_out[0] is input
    # A tensor cannot leave a recomputed block except as its result.
    if not (is_same_input and context.fanned_out_in == graph):
        context.fanned_out_in = graph
        context.fanned_out[:] = input, context.tp.fan_out(input)
    return context.fanned_out[1]


def _may_draw(context: ParallelContext, rates: DropoutRates) -> bool:
    if context.draws_when_sharded or not context.are_regions_known:
        return True
    return any(_is_on(module, key) for module, key in rates)


def _is_on(module: nn.Module, rate: str) -> bool:
    return module.training and getattr(module, rate) > 0


@_compat.never_compiled
def _reseed_for_sharded_dropout(context: ParallelContext, input: Tensor) -> Tensor:
    assert context.tp is not None
    if seeds.diverge(context.tp.rank, input.device):
        context.generator_states = _generator_states(input.device)
    return _fan_out_once(context, input, None)


@_compat.never_compiled
def _reseed_after_sharded_dropout(context: ParallelContext, device: torch.device) -> None:
    if context.generator_states and not context.draws_when_sharded:
        are_same = map(torch.equal, context.generator_states, _generator_states(device))
        context.draws_when_sharded = not all(are_same)
    context.end_region()
    seeds.converge(device)


def _generator_states(device: torch.device) -> list[Tensor]:
    return [generator.get_state() for generator in seeds.generators(device)]
