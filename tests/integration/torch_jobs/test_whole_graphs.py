"""Under tp, torch.compile needs no graph break, compiles once, and gives eager mode's results."""

import shutil

import pytest


@pytest.fixture
def ask(ranks_for):
    def ask(name, mesh, *arguments, **options):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.torch_jobs import whole_graphs")
        return ranks.ask(f"whole_graphs.{name}({mesh!r}, *{arguments}, **{options})")

    return ask


@pytest.fixture
def compiled(ask):
    """Returns rank 0's all-reduces in each graph, once every rank has trained as in eager mode."""

    def check(mesh, where, **options):
        eager = ask("trained", mesh, **options)
        each = ask("trained", mesh, where, **options)
        for found, expected in zip(each, eager, strict=True):
            assert found["losses"] == pytest.approx(expected["losses"], abs=1e-5)
            assert len(set(found["graphs"])) == 1, "it compiled again"
        return each[0]["all_reduces"]

    return check


@pytest.mark.long
@pytest.mark.parametrize("calls_backward", [False, True])
@pytest.mark.parametrize("mesh", ["tp=2", "sp=2,tp=2", "dp=2,tp=2"])
def test_a_whole_llama_is_one_graph_each_way(compiled, mesh, calls_backward):
    # Two in each layer, and one for the embedding or the head.
    assert compiled(mesh, "whole", calls_backward=calls_backward) == [5, 5]


@pytest.mark.long
def test_a_llama_that_is_compiled_in_place(compiled):
    assert compiled("tp=2", "in place") == [5, 5]


@pytest.mark.long
@pytest.mark.parametrize("mesh", ["tp=2", "sp=2,tp=2", "pp=2,tp=2"])
def test_each_layer_of_a_llama(compiled, mesh):
    assert max(compiled(mesh, "layers")) == 2


@pytest.mark.long_except("None")
@pytest.mark.parametrize("recomputes", [None, "block"])
def test_a_model_whose_plan_is_checked(compiled, recomputes):
    # Backward has one for both columns, and none for the first block's input.
    assert compiled("tp=2", "whole", own={"recomputes": recomputes}) == [2, 1]


@pytest.mark.long
def test_columns_that_are_each_recomputed(compiled):
    compiled("tp=2", "whole", own={"recomputes": "columns"})


@pytest.mark.long
@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs g++")
def test_with_inductor(compiled):
    compiled("tp=2", "whole", own={}, backend="inductor")


@pytest.mark.long
def test_dropout_after_a_row_breaks_no_graph_and_is_the_same_on_all_ranks(ask):
    first, second = ask("trained", "tp=2", "whole", own={"drops": "after"})

    assert first == second


@pytest.mark.long_except("function inside-checked", "function inside-unchecked")
@pytest.mark.parametrize(
    "drops, how",
    [
        ("function inside", "checked"),
        ("function inside", "unchecked"),
        ("function inside", "block alone"),
        ("layer inside", "checked"),
        ("layer inside", "off at first"),
    ],
)
def test_sharded_dropout_still_differs_between_the_ranks(ask, drops, how):
    (mask, output), (other_mask, other_output) = ask("dropped", "tp=2", drops, how)

    assert mask != other_mask
    assert output == other_output
