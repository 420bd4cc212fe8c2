"""What one framework has trained, the other goes on with."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import pytest
import torch

from elastic.checkpoint import load, save
from elastic.runtime.data.sampler import GlobalBatchSampler

EXAMPLES = Path(__file__).parents[3] / "examples"
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
TOKENS = np.random.default_rng(0).integers(64, size=(24, 9))
IN_TORCH = f"""
    import numpy as np
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM
    import elastic

    job, tokens = elastic.init(), torch.from_numpy(np.load("tokens.npy"))
    torch.manual_seed(0)
    model = elastic.parallelize(LlamaForCausalLM(LlamaConfig(**{SIZES})), job.mesh)
    adamw = torch.optim.AdamW(model.parameters(), 0.01, (0.8, 0.95), 1e-5, 0.1)
    optimizer = elastic.ShardedOptimizer(model, adamw, max_grad_norm=1.0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
    losses = []
    for step in job.steps(10, dataset=tokens, global_batch=8, micro_batch=2):
        if step.index == 5:
            state = {{"model": model, "optimizer": optimizer, "scheduler": scheduler}}
            elastic.checkpoint.save(state, "in-torch")
            logits = model(tokens).logits.detach()
        losses.append(step.forward_backward(model).item())
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    if job.rank == 0:
        np.savez("expected", logits=logits, losses=losses[5:])
"""


@pytest.mark.long
def test_a_llama_from_a_torch_mesh_has_its_logits_in_paddle_and_trains_on(cluster, monkeypatch):
    monkeypatch.chdir(cluster.folder)
    monkeypatch.syspath_prepend(EXAMPLES)
    from paddle_llama_model import LlamaConfig, LlamaForCausalLM

    np.save("tokens", TOKENS)
    cluster.run("--nproc-per-node=4", "--mesh=sharding=2,tp=2", cluster.write("train.py", IN_TORCH))
    tool = Path(sys.executable).with_name("elastic-ckpt")
    rules = EXAMPLES / "rules"
    how = ("--to=elastic", f"--rules={rules}/llama-to-paddlenlp.toml")
    subprocess.run([tool, "convert", "in-torch", "for-paddle", *how], check=True)

    def go_on(keeps_moments):
        model = LlamaForCausalLM(LlamaConfig(**SIZES))
        rate = paddle.optimizer.lr.CosineAnnealingDecay(0.01, 10)
        clip = paddle.nn.ClipGradByGlobalNorm(1.0)
        adamw = paddle.optimizer.AdamW(
            rate, 0.8, 0.95, 1e-5, model.parameters(), 0.1, grad_clip=clip
        )
        state = {"model": model, "optimizer": adamw if keeps_moments else None, "scheduler": rate}
        load("for-paddle", into=state)
        logits = model(paddle.to_tensor(TOKENS)).numpy()
        losses = []
        for step in range(5, 10):
            batch = TOKENS[GlobalBatchSampler(len(TOKENS), 8, 2).samples(step)]
            loss, _ = model(*map(paddle.to_tensor, (batch[:, :-1].copy(), batch[:, 1:].copy())))
            loss.backward()
            adamw.step()
            adamw.clear_grad()
            rate.step()
            losses.append(loss.item())
        return logits, losses

    expected = np.load("expected.npz")
    (logits, losses) = go_on(keeps_moments=True)
    np.testing.assert_allclose(logits, expected["logits"], rtol=0, atol=1e-4)
    assert losses == pytest.approx(expected["losses"], abs=1e-4)
    assert go_on(keeps_moments=False)[1] != pytest.approx(expected["losses"], abs=1e-2)


@pytest.mark.long
@pytest.mark.parametrize("framework", [None, "paddle"])
def test_with_both_imported_the_script_is_told_to_name_its_framework(cluster, framework):
    script = f"""
        import paddle, torch, elastic
        job, model = elastic.init(framework={framework!r}), paddle.nn.Linear(2, 2)
        for step in job.steps(2, {{"model": elastic.parallelize(model, job.mesh)}}):
            print("stepped")
    """
    node = cluster.run(cluster.write("train.py", script), code=int(framework is None))

    assert ("stepped" if framework else 'Call elastic.init(framework="paddle")') in node.output


def test_adam_goes_back_and_forth_between_the_frameworks(tmp_path):
    """Paddle keeps powers of the betas where torch counts steps."""

    def in_torch(steps):
        weight = torch.ones(3, dtype=torch.float64, requires_grad=True)
        return train(weight, torch.optim.Adam([weight], 0.1, (0.8, 0.95)), steps)

    def in_paddle(steps):
        weight = paddle.nn.Parameter(paddle.ones([3], "float64"))
        return train(weight, paddle.optimizer.Adam(0.1, 0.8, 0.95, parameters=[weight]), steps)

    def train(weight, adam, steps):
        state = {"weight": weight, "optimizer": adam}
        path = tmp_path / "saved"
        if steps[0]:
            load(path, into=state)
        for step in steps:
            (weight * (step + 1)).sin().sum().backward()
            adam.step()
            adam.zero_grad()
        save(state, path)
        return weight.tolist()

    expected = in_torch(range(12))
    in_paddle(range(3)), in_torch(range(3, 6)), in_paddle(range(6, 9))

    assert in_torch(range(9, 12)) == pytest.approx(expected, abs=1e-6)
