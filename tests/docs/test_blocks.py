"""The manual's blocks, as they stand in its pages, and the examples."""

import re

import pytest

from elastic.checkpoint.convert.rules_parser import read_rules
from tests.docs import stage
from tests.docs.enrolment import LONG, NOT_RUN, RUN
from tests.docs.pages import BLOCKS, ROOT, find_block
from tests.docs.terminal import Terminal

EXPECTED = [
    block
    for block in BLOCKS
    if block.language != "text"
    and not any(block.page == page and phrase in block.text for page, phrase in NOT_RUN)
]
TO_RUN = [
    block for block in EXPECTED if block.page in RUN and block.language in ("python", "sh", "toml")
]

EXAMPLES = ROOT / "examples"
# The mesh of its two ranks, or None for one process, and its arguments.
SCRIPTS = {
    "classifier.py": ("dp=2", "--epochs=2", "--samples=64"),
    "ddp.py": ("dp=2", "--log-every=1"),
    "llama.py": ("tp=2",),
    "lora.py": ("dp=2", "--model=tiny", "--length=16"),
    "moe.py": ("sharding=2,ep=2",),
    "pretrain.py": (None, "--evaluate-every=2"),
    "paddle_ddp.py": (None, "--log-every=1"),
    "paddle_llama.py": ("pp=2",),
}


def each_block(language, having=""):
    blocks = [block for block in TO_RUN if block.language == language and having in block.text]
    cases = [
        pytest.param(block, marks=[pytest.mark.long] * (block.page in LONG)) for block in blocks
    ]
    return pytest.mark.parametrize("block", cases, ids=str)


def test_every_block_is_run_or_has_a_reason():
    left_out = [str(block) for block in EXPECTED if block not in TO_RUN]

    assert left_out == [], "see tests/docs/enrolment.py"


@each_block("python")
def test_every_statement_runs(block, kept_jobs, tmp_path):
    framework = "paddle" if "paddle" in block.page + block.text else "torch"

    output = kept_jobs.get(stage.Stage, framework).run(tmp_path, block=str(block))

    assert "statements that did not run: []" in output


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_example_trains_for_two_steps(name, kept_jobs, tmp_path):
    mesh, *arguments = SCRIPTS[name]
    warm = kept_jobs.get(stage.Stage, "paddle" if "paddle" in name else "torch")

    if "--epochs=2" not in arguments:
        arguments.append("--steps=2")

    output = warm.run(tmp_path, mesh=mesh, argv=[str(EXAMPLES / name), *arguments])

    assert len(re.findall(r"\bloss'?:? '?\d", output)) == 2


def test_no_example_is_left_out():
    scripts = "".join((EXAMPLES / name).read_text() for name in SCRIPTS)
    imported = {f"{name}.py" for name in re.findall(r"^from (\w+) import", scripts, re.MULTILINE)}

    assert {path.name for path in EXAMPLES.glob("*.py")} - imported == {*SCRIPTS, "demo.py"}


@each_block("sh")
def test_every_command_succeeds(block, cluster, start_etcd):
    """With a stand-in for each example too."""
    assert set(Terminal(cluster, start_etcd).follow(block)) == {0}


@pytest.mark.long
@each_block("sh", having="examples/")
def test_every_command_succeeds_with_the_real_examples(block, cluster, start_etcd):
    assert set(Terminal(cluster, start_etcd, real_examples=True).follow(block)) == {0}


@each_block("toml")
def test_its_rules_can_be_read(block, tmp_path):
    (path := tmp_path / "rules.toml").write_text(block.text)

    assert read_rules(str(path))


@pytest.mark.long
def test_the_tutorial_goes_as_it_is_told(cluster):
    cluster.write("train.py", find_block("tutorial.md", "elastic.init").text)
    (command,) = find_block("tutorial.md", "OMP_NUM_THREADS").commands()
    variable, _, *words = command.split()

    def add_node():
        return cluster.launch(*words, env=dict([variable.split("=")]))

    def wait_for(text):
        cluster.wait_until(lambda: any(text in node.output for node in cluster.nodes), text)

    first = add_node()
    second = add_node()
    wait_for("[rank0]: step 0")
    third = add_node()
    cluster.wait_until(lambda: "sharding=3" in first.stdout + second.stdout, "three nodes' steps")
    third.kill()
    first.wait_for(r"was lost(.|\n)*resuming at step \d+, from memory")
    for node in (first, second):
        node.process.terminate()
    assert [first.wait(), second.wait()] == [143, 143]

    again = add_node()
    _ = add_node()
    again.wait_for(r"resuming at step \d+, from \S*saved/step-")
