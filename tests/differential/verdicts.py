"""Holding what the ranks report against what one process has computed."""

import enum
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tests.differential import refusals
from tests.differential.draws import Draw
from tests.differential.loop import Record


@dataclass
class RankResult:
    record: Record
    # The message of a TrainingError, or of any other exception.
    refusal: str | None = None
    error: str | None = None
    traceback: str = ""


class Outcome(enum.StrEnum):
    EQUAL = "equal"
    REFUSED = "refused"
    DIFFERS = "differs"
    REFUSED_WRONGLY = "refused wrongly"
    RAISES = "raises"
    HANGS_OR_DIES = "hangs or dies"
    # A fault of the draw, and not of Elastic.
    PLAIN_RAISES = "raises in one plain process"


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    # One line: a refusal's cause, or what went wrong.
    summary: str = ""
    details: str = ""

    @property
    def is_failure(self) -> bool:
        return self.outcome not in (Outcome.EQUAL, Outcome.REFUSED)

    def __str__(self) -> str:
        return f"{self.outcome}: {self.summary}" if self.summary else self.outcome


def judge(draw: Draw, expected: Record, results: Mapping[int, RankResult]) -> Verdict:
    """`results` is by rank, and lacks those that did not answer."""
    for rank, result in results.items():
        if result.error is not None:
            return Verdict(Outcome.RAISES, _on_rank(rank, result.error), result.traceback)

    # Also before a refusal, which must come before the first wrong step.
    tolerance = _tolerance(draw)
    for rank, result in results.items():
        if difference := next(_different_numbers(expected, result.record, tolerance), None):
            return Verdict(Outcome.DIFFERS, _on_rank(rank, difference))

    # One rank's refusal is enough, since the launcher then ends the job.
    cause = None
    for rank, result in results.items():
        if result.refusal is not None:
            cause = refusals.cause_of(draw, result.refusal)
            if cause is None:
                summary = _on_rank(rank, result.refusal)
                return Verdict(Outcome.REFUSED_WRONGLY, summary, result.traceback)
    if cause is not None:
        return Verdict(Outcome.REFUSED, cause)

    if silent := sorted(set(range(draw.world_size)) - set(results)):
        return Verdict(Outcome.HANGS_OR_DIES, f"no answer from ranks {silent}")
    records = {rank: result.record for rank, result in results.items()}
    difference = _missing_number(expected, records)
    difference = difference or _different_weight(expected, records, tolerance)
    return Verdict(Outcome.DIFFERS, difference) if difference else Verdict(Outcome.EQUAL)


def _tolerance(draw: Draw) -> float:
    if draw.optimizer == "Muon" and draw.is_cut and not draw.stage:
        # It multiplies in bfloat16, and a cut matrix rounds in other places.
        return 2e-2
    if draw.dtype == "float32":
        return 1e-4
    # Paddle rounds the Python numbers in some of its kernels to float32.
    return 1e-8 if draw.framework == "torch" else 1e-6


def _different_numbers(expected: Record, found: Record, tolerance: float) -> Iterator[str]:
    wanted = expected.shared | expected.partial
    for name, value in (found.shared | found.partial).items():
        if name not in wanted:
            yield f"the {name} is {value:.10g}, and one process has none"
        elif not math.isclose(value, wanted[name], rel_tol=tolerance, abs_tol=tolerance):
            yield f"the {name} is {value:.10g} for {wanted[name]:.10g}"


def _missing_number(expected: Record, records: Mapping[int, Record]) -> str | None:
    for rank, record in records.items():
        if missing := expected.shared.keys() - record.shared.keys():
            return _on_rank(rank, f"the {min(missing)} is missing")
    reported = {name for record in records.values() for name in record.partial}
    if missing := expected.partial.keys() - reported:
        return f"no rank has the {min(missing)}"
    return None


def _different_weight(
    expected: Record, records: Mapping[int, Record], tolerance: float
) -> str | None:
    """An element is known by its first value, so this needs to know nothing of the cuts."""
    wanted = {first: last for _, first, last in _elements(expected)}
    worst = tolerance
    difference = None
    held = set()
    for rank, record in records.items():
        if _sizes(record.first_weights) != _sizes(record.last_weights):
            return _on_rank(rank, "the parameters have changed their names or sizes")
        for name, first, last in _elements(record):
            if first not in wanted:
                return _on_rank(rank, f"{name} starts with other values")
            held.add(first)
            error = abs(last - wanted[first])
            if error > worst or math.isnan(error):
                worst = error
                difference = _on_rank(rank, f"{name} is off by {error:.2g}")
    for name, first, _ in _elements(expected):
        if first not in held:
            return f"no rank has a part of {name}"
    return difference


def _sizes(weights: Mapping[str, list[float]]) -> dict[str, int]:
    return {name: len(values) for name, values in weights.items()}


def _elements(record: Record) -> Iterator[tuple[str, float, float]]:
    """Yields each one's parameter, first value and last value."""
    for name, values in record.first_weights.items():
        for first, last in zip(values, record.last_weights[name], strict=True):
            yield name, first, last


def _on_rank(rank: int, message: str) -> str:
    return f"rank {rank}: {' '.join(message.split())}"
