"""Several trainings in one script, an early stop, and what a later launch does with them."""

import importlib.util
from pathlib import Path

import pytest

from tests.integration.hugging_face.outcomes import (
    HERE,
    assert_same,
    assert_same_weights,
    outcome,
    run_plain,
)

pytestmark = pytest.mark.long
STAGES = Path(__file__).with_name("stages.py")
ONE_STAGE = """
    import json, sys
    from transformers import EarlyStoppingCallback
    from tuning import TrainerCallback, lora, trainer_of, write_outcome

    name, settings = sys.argv[1], json.loads(sys.argv[2])
    last = settings.pop("stop_at", None)

    class Stopping(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == last

    callbacks = [Stopping()]
    if patience := settings.pop("patience", None):
        callbacks.append(EarlyStoppingCallback(patience, early_stopping_threshold=100.0))
    settings = {"lr_scheduler_type": "constant", "logging_steps": 1, **settings}
    trainer = trainer_of(lora(), name, name != "oracle", given={"callbacks": callbacks}, **settings)
    trainer.train()
    write_outcome(trainer, name)
"""


def launch(cluster, settings, name="job", flags=(), code=0):
    script = cluster.write("train.py", ONE_STAGE)
    flags = ("--checkpoint-dir", f"saved-{name}", "--snapshot-every", 10**6, *flags)
    return cluster.run(*flags, script, name, settings, env=HERE, code=code)


def test_the_code_between_stages_writes_its_undisturbed_files_after_later_kills(cluster):
    flags = ("--nproc-per-node", 2, "--max-restarts", 2, "--snapshot-every", 1)

    run_plain(cluster, STAGES, "oracle")
    node = cluster.run(*flags, STAGES, "killed", env=HERE)

    assert "generation 3" in node.stderr
    assert outcome(cluster, "oracle-first")["logs"][-1]["step"] == 6
    for stage in ("first", "second", "third"):
        assert_same(outcome(cluster, f"killed-{stage}"), outcome(cluster, f"oracle-{stage}"))


@pytest.mark.skipif(not importlib.util.find_spec("trl"), reason="TRL is not installed")
@pytest.mark.parametrize("method", ["full", "lora"])
def test_sft_and_then_dpo_outlive_a_kill_in_each_and_between_them(cluster, method):
    script = Path(__file__).with_name("preferences.py")
    flags = ("--nproc-per-node", 2, "--max-restarts", 3, "--snapshot-every", 1)

    run_plain(cluster, script, "oracle", method)
    node = cluster.run(*flags, script, "killed", method, env=HERE)

    assert "generation 4" in node.stderr
    for stage in ("sft", "dpo"):
        assert_same(outcome(cluster, f"killed-{stage}"), outcome(cluster, f"oracle-{stage}"))


def test_a_later_launch_does_not_train_on_after_early_stopping(cluster):
    watching = '"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"'
    launch(cluster, f'{{"max_steps": 6, "patience": 2, {watching}}}')
    stopped = outcome(cluster, "job")

    launch(cluster, f'{{"max_steps": 6, "patience": 100, {watching}}}')

    assert stopped["logs"][-1]["step"] < 6
    assert_same(outcome(cluster, "job"), stopped)


def test_a_later_launch_trains_on_after_a_callback_has_stopped_at_a_time_limit(cluster):
    run_plain(cluster, cluster.write("train.py", ONE_STAGE), "oracle", '{"max_steps": 6}')
    launch(cluster, '{"max_steps": 6, "stop_at": 3}')
    assert outcome(cluster, "job")["logs"][-1]["step"] == 3

    launch(cluster, '{"max_steps": 6}')

    assert_same_weights(outcome(cluster, "job"), outcome(cluster, "oracle"))


def test_a_longer_run_goes_on_from_the_last_weights_and_not_from_the_best(cluster):
    best = '"eval_strategy": "steps", "save_strategy": "steps", "save_steps": 1, "eval_steps": 1'
    best += ', "load_best_model_at_end": true, "greater_is_better": true'
    run_plain(cluster, cluster.write("train.py", ONE_STAGE), "oracle", '{"max_steps": 6}')

    launch(cluster, f'{{"max_steps": 4, {best}}}')
    (cluster.folder / "job").rename(cluster.folder / "earlier")
    launch(cluster, '{"max_steps": 6}')

    assert_same_weights(outcome(cluster, "job"), outcome(cluster, "oracle"))


def test_an_edited_learning_rate_counts_on_the_same_size_and_is_refused_on_another(cluster):
    edited = '{"max_steps": 4, "learning_rate": 0.5}'
    launch(cluster, '{"max_steps": 2}')

    resized = launch(cluster, edited, flags=("--nproc-per-node", 2), code=1)
    launch(cluster, edited)

    rates = [entry.get("learning_rate") for entry in outcome(cluster, "job")["logs"]]
    assert "was 0.01 and is now 0.5" in resized.stderr
    assert rates == [0.01, 0.01, 0.5, 0.5, None]
