"""PaddleNLP's own models, with no plan. Only the ranks have it, so they run the oracle too."""

import pytest

from tests.integration.paddle_jobs.parallel import ranks
from tests.integration.paddle_jobs.parallel.training import Recipe
from tests.integration.paddle_jobs.test_paddlenlp import BIN

pytestmark = [pytest.mark.long, pytest.mark.timeout(900)]

FUSED = {"fuse_attention_qkv": True, "fuse_attention_ffn": True}
QWEN = {"name": "Qwen2", "tie_word_embeddings": True}


def start(cluster):
    # It writes to its home, and this keeps it from asking anything of its hub.
    env = {"PYTHON_EXEC": str(BIN / "python"), "HOME": str(cluster.folder), "HF_HUB_OFFLINE": "1"}
    job = ranks.start(cluster, 4, "grpc", **env)
    job.run("from tests.integration.paddle_jobs.parallel.ranks import assert_agrees")
    return job


@pytest.fixture
def job(kept_jobs, tmp_path):
    if not BIN.exists():
        pytest.skip("needs the environment that `make test-long` builds")
    job = kept_jobs.get(start)
    job.run(f"os.chdir({str(tmp_path)!r})")
    return job


@pytest.mark.parametrize(
    "mesh, settings",
    [
        ("tp=2,sp=2", {}),
        ("pp=2,tp=2", FUSED | {"tie_word_embeddings": True}),
        ("pp=2,sp=2", FUSED | {"recompute": True, "recompute_use_reentrant": True}),
        ("pp=2,tp=2", QWEN | {"recompute": True}),
        ("tp=2,sp=2", QWEN),
    ],
    ids=str,
)
def test_it_trains_as_in_one_process(job, mesh, settings):
    recipe = Recipe("paddlenlp", settings)
    results = job.ask(f"on_mesh({mesh!r}, {recipe!r}, 'end')")
    job.ask(f"assert_agrees({results}, 'end', {recipe!r})", [0])


def test_its_criterion_leaves_the_logits_sharded(job):
    found = job.ask("cases.widths_of_logits('dp=2,tp=2', 'paddlenlp')")
    assert [result[-1] for result in found] == [31, 30, 31, 30]


def test_a_lazy_model_takes_its_pretrained_weights_and_generates(job):
    expected = job.ask("cases.pretrained_and_generated(None, 'saved')", [0])[0]
    assert len(set(expected)) > 1
    for mesh in ("pp=2,sp=2", "dp=2,tp=2"):
        assert job.ask(f"cases.pretrained_and_generated({mesh!r}, 'saved')") == [expected] * 4


def test_what_it_cannot_do_is_refused(job):
    job.run("sharded = state_on('dp=2,tp=2', Recipe('paddlenlp'))['model']")
    assert "only this rank's part" in job.ask("cases.refusal(sharded.save_pretrained, 'out')")[0]
    for mesh, settings, message in [
        ("dp=2,tp=2", {"alibi": True}, "cannot shard a model with alibi"),
        ("sp=4", FUSED, "sp=4 does not divide the heads of llama.layers.0.self_attn"),
    ]:
        call = f"cases.refusal(state_on, {mesh!r}, {Recipe('paddlenlp', settings)!r})"
        assert message in job.ask(call)[0]
