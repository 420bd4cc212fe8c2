"""An attached `Trainer` on three ranks, against a plain one in one process."""

from pathlib import Path

import pytest

from tests.integration.hugging_face.outcomes import HERE, assert_same, outcome, run_plain
from tests.support.cluster import Cluster

CASES = str(Path(__file__).with_name("cases.py"))
NAMES = [
    *("lora", "whole_model", "mean_loss", "own_loss", "sequential", "tiny_epochs"),
    *("callbacks", "early_stop", "loaders", "own_optimizer", "resumed"),
    *("evaluated_first", "bfloat16", "model_init", "plateau"),
    *("twice", "best_only", "stopped_after_an_epoch", "augmented", "batch_norm"),
    *("gathering", "evaluation", "own_evaluation", "metrics_by_batch", "generation"),
]
QUICK = ("lora", "whole_model", "early_stop", "evaluated_first", "bfloat16")
QUICK += ("gathering", "evaluation")
# Apart from the rest, since the other stacks have no TRL.
OF_TRL = ("dpo", "sft")


@pytest.fixture(scope="module")
def ran(request, tmp_path_factory):
    selected = {item.name for item in request.session.items}
    tests = (
        test_it_trains_and_logs_as_one_process_does,
        test_trls_trainers_train_and_log_as_in_one_process,
    )
    names = [
        name
        for name in (*NAMES, *OF_TRL)
        if name in QUICK or any(f"{test.__name__}[{name}]" in selected for test in tests)
    ]
    cluster = Cluster(tmp_path_factory.mktemp("cases"))
    try:
        run_plain(cluster, CASES, "oracle", *names)
        cluster.run("--nproc-per-node", 3, CASES, "three", *names, "dropout", "grouped", env=HERE)
    finally:
        cluster.close()
    return cluster


@pytest.mark.full_stack
@pytest.mark.long_except(*QUICK)
@pytest.mark.parametrize("name", NAMES)
def test_it_trains_and_logs_as_one_process_does(ran, name):
    for rank in range(3):
        assert_same(outcome(ran, f"three-{name}", rank), outcome(ran, f"oracle-{name}"))


@pytest.mark.long_except("dpo")
@pytest.mark.parametrize("name", OF_TRL)
def test_trls_trainers_train_and_log_as_in_one_process(ran, name):
    oracle = outcome(ran, f"oracle-{name}")

    assert {"mean_token_accuracy", "num_tokens"} <= oracle["logs"][0].keys()
    for rank in range(3):
        assert_same(outcome(ran, f"three-{name}", rank), oracle)


def test_it_does_under_plain_python_too(ran):
    assert_same(outcome(ran, "alone-lora"), outcome(ran, "oracle-lora"))


@pytest.mark.parametrize("name", ["dropout", "grouped"])
def test_what_is_random_does_not_depend_on_the_size(ran, name):
    alone = outcome(ran, f"alone-{name}")

    assert_same(outcome(ran, f"three-{name}"), alone)
    assert alone["weights"] != outcome(ran, "alone-lora")["weights"]


def test_its_checkpoints_are_those_of_a_plain_trainer(ran):
    def files(run):
        folder = ran.folder / f"{run}-early_stop"
        # Only the ranks that save have their generators saved.
        return {
            str(path.relative_to(folder)).replace("_0.pth", ".pth") for path in folder.rglob("*")
        }

    assert files("three") == files("oracle")
    assert sum(name.endswith("trainer_state.json") for name in files("three")) == 2
    for file in (ran.folder / "three-early_stop").rglob("trainer_state.json"):
        assert '"best_model_checkpoint": "three-early_stop/checkpoint-' in file.read_text()
