"""PaddleNLP itself, from the environment that `make test-long` builds for it."""

import os
import re
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import elastic

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

BIN = Path(os.environ.get("PADDLENLP_ENVIRONMENT") or Path(sys.prefix, "paddlenlp"), "bin")
TRAINER = [
    Path(__file__).with_name("paddlenlp_trainer.py"),
    *("--device=cpu", "--do_train=1", "--unified_checkpoint=1", "--report_to=none"),
    *("--learning_rate=0.003", "--lr_scheduler_type=constant", "--disable_tqdm=1"),
    *("--logging_steps=1", "--save_steps=3", "--skip_memory_metrics=1"),
]


@pytest.fixture(autouse=True)
def with_paddlenlp(cluster):
    if not BIN.exists():
        pytest.skip("needs the environment that `make test-long` builds")
    # It writes to its home, and this keeps it from asking anything of its hub.
    cluster.environment |= {"HOME": str(cluster.folder), "HF_HUB_OFFLINE": "1"}


def train_alone(cluster, folder, steps):
    flags = [f"--output_dir={folder}", f"--max_steps={steps}"]
    return losses(cluster.run(*TRAINER, *flags, program=[BIN / "python"]))


def losses(node):
    return [(int(n), float(loss)) for n, loss in re.findall(r"step (\d+)  loss (\S+)", node.stdout)]


def tensors(folder, stem):
    files = folder.glob(f"{stem}*.safetensors")
    return {name: array for file in files for name, array in load_file(file).items()}


def test_its_trainer_survives_a_join_and_a_kill(cluster):
    def add_node():
        flags = ["--master", cluster.endpoint, "--job_id=a", "--nnodes=1:2", "--elastic_timeout=0"]
        script = [*TRAINER, "--output_dir=out", "--max_steps=100000"]
        return cluster.launch(
            "--events=events.jsonl", *flags, *script, program=[BIN / "elastic-run"]
        )

    def wait_for_steps(generation, world):
        first.wait_for_event("generation", generation=generation)
        seen = len(first.stdout)
        enough = lambda: first.stdout[seen:].count(f"world {world}\n") > 6  # noqa: E731
        cluster.wait_until(enough, f"steps of generation {generation}")

    first = add_node()
    wait_for_steps(1, world=1)
    second = add_node()
    wait_for_steps(2, world=2)
    second.kill()
    wait_for_steps(3, world=1)
    first.signal(signal.SIGTERM)
    first.wait()

    steps = [step for step, _ in losses(first)]
    assert steps.count(1) == 1
    alone = dict(train_alone(cluster, "alone", max(steps)))
    assert [loss for _, loss in losses(first)] == pytest.approx(
        [alone[step] for step in steps], abs=1e-4
    )
    assert alone[max(steps)] < alone[1] - 0.1


def test_we_open_what_it_saves_and_it_goes_on_from_our_export(cluster):
    unbroken = train_alone(cluster, "unbroken", 6)
    saved = cluster.folder / "unbroken/checkpoint-3"
    ours = cluster.folder / "ours"
    exported = cluster.folder / "resumed/checkpoint-3"
    exported.parent.mkdir()

    for command in (
        ["convert", saved, ours, "--to=elastic"],
        ["reshard", ours, "cut", "--mesh=sharding=2"],
        ["convert", "cut", exported, "--to=paddle"],
    ):
        cluster.run(*command, program=[Path(sys.executable).with_name("elastic-ckpt")])
    (exported.parent / "latest").write_text(str(exported))
    resumed = train_alone(cluster, "resumed", 6)

    state = elastic.checkpoint.load(ours)
    moments = tensors(saved, "optimizer")
    np.testing.assert_equal(state["model"], tensors(saved, "model"))
    for name, held in state["optimizer"]["state"].items():
        np.testing.assert_equal(held["exp_avg"], moments[f"{name}/moment1_0"])
    assert dict(resumed) == pytest.approx(dict(unbroken[3:]))
    for stem in ("model", "optimizer"):
        ends = [
            tensors(cluster.folder / run / "checkpoint-6", stem) for run in ("resumed", "unbroken")
        ]
        assert ends[0]
        for name, array in ends[1].items():
            np.testing.assert_allclose(ends[0][name], array, atol=1e-6)
