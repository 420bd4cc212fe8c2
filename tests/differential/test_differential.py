"""A drawn script gives one plain process's result on its mesh, or is refused for a listed cause."""

import copy
import itertools
from collections.abc import Iterator

import pytest

from tests.differential import in_one_process, refusals
from tests.differential.draws import FEATURES, FRAMEWORKS, MESHES, Draw, draw_from, in_full
from tests.differential.loop import Record
from tests.differential.ranks import Ranks, grouped_by_mesh
from tests.differential.verdicts import Outcome, RankResult, judge

DEFAULT_DRAWS = 14
# Starting ranks takes longer than training does, so by default only these sizes run.
DEFAULT_SIZES = (2, 4)
LONG_SEEDS = 200
SEEDS_PER_LONG_TEST = 20


def default_draws(framework: str) -> list[Draw]:
    draws = (draw_from(framework, seed) for seed in itertools.count())
    chosen = (draw for draw in draws if draw.world_size in DEFAULT_SIZES)
    return grouped_by_mesh(itertools.islice(chosen, DEFAULT_DRAWS))


# Seeds that have found a fault: an empty shard's norm, a weight tied across FSDP2's units, and
# the wrong error for a parameter that is unfrozen under a ShardedOptimizer.
FOUND_FAULTS = [draw_from("torch", seed) for seed in (671, 8, 870)]


def failure_of(ranks: Ranks, draw: Draw) -> str | None:
    verdict = ranks.check(draw)
    if not verdict.is_failure:
        return None
    command = f"python -m tests.differential {draw.framework} --seeds {draw.seed} --shrink"
    return "\n".join([in_full(draw), str(verdict), verdict.details, command])


@pytest.fixture(scope="module")
def ranks(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Ranks]:
    with Ranks(lambda: tmp_path_factory.mktemp("ranks")) as kept:
        yield kept


@pytest.mark.parametrize(
    "draw",
    [draw for framework in FRAMEWORKS for draw in default_draws(framework)],
    ids=lambda draw: f"{draw.framework}-{draw.seed}",
)
def test_a_drawn_script_is_equal_or_refused(ranks: Ranks, draw: Draw) -> None:
    if failure := failure_of(ranks, draw):
        pytest.fail(failure, pytrace=False)


@pytest.mark.long
@pytest.mark.parametrize("draw", FOUND_FAULTS, ids=lambda draw: str(draw.seed))
def test_a_fault_stays_fixed(ranks: Ranks, draw: Draw) -> None:
    assert failure_of(ranks, draw) is None


@pytest.mark.long
@pytest.mark.parametrize("first", range(0, LONG_SEEDS, SEEDS_PER_LONG_TEST))
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_more_drawn_scripts(ranks: Ranks, framework: str, first: int) -> None:
    seeds = range(first, first + SEEDS_PER_LONG_TEST)
    chosen = grouped_by_mesh(draw_from(framework, seed) for seed in seeds)

    failures = [failure for draw in chosen if (failure := failure_of(ranks, draw))]

    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_the_seeds_draw_everything_and_most_may_not_be_refused(framework: str) -> None:
    draws = [draw_from(framework, seed) for seed in range(1000)]

    possible = {name for name, feature in FEATURES.items() if feature.only in (None, framework)}
    assert {name for draw in draws for name in draw.features} == possible
    assert {draw.mesh for draw in draws} == set(MESHES)
    assert sum(not refusals.allowed(draw) for draw in draws) > 650


THAWING = Draw(
    framework="torch",
    seed=0,
    mesh="sharding=2",
    optimizer="SGD",
    stage=2,
    zeroing="optimizer_to_none",
    global_batch=4,
    micro_batch=2,
    features=("frozen_part", "clip_2", "thaw_later"),
)
THAWING_REFUSED = "head.bias was frozen when the ShardedOptimizer was made."


@pytest.fixture(scope="module")
def expected() -> Record:
    return in_one_process.train(THAWING)


def outcome_with(expected: Record, second_rank: RankResult) -> Outcome:
    return judge(THAWING, expected, {0: RankResult(expected), 1: second_rank}).outcome


@pytest.mark.parametrize("error", [1e-7, float("nan")])
def test_one_wrong_weight_on_one_rank_fails(expected: Record, error: float) -> None:
    found = copy.deepcopy(expected)
    assert outcome_with(expected, RankResult(found)) is Outcome.EQUAL

    found.last_weights["head.bias"][3] += error

    assert outcome_with(expected, RankResult(found)) is Outcome.DIFFERS


def test_a_refusal_passes_only_for_its_cause_and_before_a_wrong_step(expected: Record) -> None:
    too_late = Record(shared={"loss of step 1": expected.shared["loss of step 1"] + 1e-6})

    assert outcome_with(expected, RankResult(Record(), THAWING_REFUSED)) is Outcome.REFUSED
    assert outcome_with(expected, RankResult(Record(), "no")) is Outcome.REFUSED_WRONGLY
    assert outcome_with(expected, RankResult(too_late, THAWING_REFUSED)) is Outcome.DIFFERS


def test_a_rank_that_does_not_answer_fails(expected: Record) -> None:
    verdict = judge(THAWING, expected, {0: RankResult(expected)})

    assert verdict.outcome is Outcome.HANGS_OR_DIES
