"""The manual's blocks, as they stand in its pages. A new one is run with no change here."""

import json
import tomllib

import pytest

from elastic.checkpoint.conversion.rules import read_rules
from tests.docs import stage
from tests.docs.exceptions import NOT_RUN, RUN_ELSEWHERE
from tests.docs.pages import BLOCKS, find_block
from tests.docs.terminal import Terminal

TO_RUN = [
    block
    for block in BLOCKS
    if block.page not in RUN_ELSEWHERE
    and not any(block.page == page and phrase in block.text for page, phrase in NOT_RUN)
]


def each_block(*languages, having=""):
    blocks = [it for it in TO_RUN if it.language in languages and having in it.text]
    return pytest.mark.parametrize("block", blocks, ids=str)


def test_no_block_is_in_a_language_that_nothing_runs():
    known = ("python", "sh", "toml", "json", "text")
    others = [str(block) for block in TO_RUN if block.language not in known]

    assert others == [], "give each a test, or a reason in tests/docs/exceptions.py"


@each_block("python")
def test_every_statement_runs(block, kept_jobs, tmp_path):
    framework = "paddle" if "paddle" in block.page + block.text else "torch"

    output = kept_jobs.get(stage.Stage, framework).run(tmp_path, block=str(block))

    assert "statements that did not run: []" in output


@each_block("sh")
def test_every_command_succeeds(block, cluster, start_etcd):
    """With a stand-in for each example too, which test_examples.py runs apart."""
    assert set(Terminal(cluster, start_etcd).follow(block)) == {0}


@pytest.mark.long
@each_block("sh", having="examples/")
def test_every_command_succeeds_with_the_real_examples(block, cluster, start_etcd):
    assert set(Terminal(cluster, start_etcd, real_examples=True).follow(block)) == {0}


@each_block("toml", "json")
def test_its_data_can_be_read(block, tmp_path):
    assert (tomllib if block.language == "toml" else json).loads(block.text)
    if block.page == "conversion-rules.md":
        (path := tmp_path / "rules.toml").write_text(block.text)
        assert read_rules(str(path))


@pytest.mark.long
def test_the_quick_start_goes_as_it_is_told(cluster):
    cluster.write("train.py", find_block("quick-start.md", "elastic.init").text)
    (command,) = find_block("quick-start.md", "OMP_NUM_THREADS").commands()
    variable, _, *words = command.split()

    def add_node():
        return cluster.launch(*words, env=dict([variable.split("=")]))

    def wait_for(text):
        cluster.wait_until(lambda: any(text in node.output for node in cluster.nodes), text)

    first, second = add_node(), add_node()
    wait_for("sharding=2\n[rank0]")
    third = add_node()
    cluster.wait_until(lambda: "sharding=3" in first.stdout + second.stdout, "three nodes' steps")
    third.kill()
    first.wait_for(r"was lost(.|\n)*resuming at step \d+, from memory")
    for node in (first, second):
        node.process.terminate()
    assert [first.wait(), second.wait()] == [143, 143]

    again, _ = add_node(), add_node()
    again.wait_for(r"resuming at step \d+, from \S*saved/step-")
