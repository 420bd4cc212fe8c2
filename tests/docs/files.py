"""Stand-ins for the files that the manual's commands read."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

import elastic.checkpoint
from tests.docs.pages import ROOT
from tests.support.certificates import Certificates

# Both 3 and 4 divide the heads, and the width.
_CONFIG = {"model_type": "llama", "num_attention_heads": 12, "num_key_value_heads": 12}
_WIDTH = 24


def _weights():
    layer = [f"self_attn.{letter}_proj" for letter in "qkvo"]
    layer += [f"mlp.{kind}_proj" for kind in ("gate", "up", "down")]
    matrices = ["model.embed_tokens", *(f"model.layers.0.{matrix}" for matrix in layer), "lm_head"]
    weights = {f"{name}.weight": np.ones((_WIDTH, _WIDTH), np.float32) for name in matrices}
    norms = ["model.layers.0.input_layernorm", "model.norm"]
    return weights | {f"{name}.weight": np.ones(_WIDTH, np.float32) for name in norms}


def _hugging_face(path):
    path.mkdir()
    save_file(_weights(), path / "model.safetensors")
    (path / "config.json").write_text(json.dumps(_CONFIG))


def _checkpoint(path):
    moments = {
        name: {"step": np.array(1, np.float32), "exp_avg": weight + 1, "exp_avg_sq": weight + 2}
        for name, weight in _weights().items()
    }
    groups = [{"params": list(moments), "betas": (0.9, 0.999), "lr": 0.1}]
    optimizer = {"state": moments, "param_groups": groups}
    elastic.checkpoint.save({"model": _weights(), "optimizer": optimizer}, path, alone=True)


def _lora(path):
    stored = ROOT / "tests/data/format-2"
    shutil.copytree(stored / "step-000002-gen-1", path)
    shutil.copytree(stored / "frozen", path.with_name("frozen"))


def _paddle(path):
    import paddle

    model = paddle.nn.Linear(2, 3)
    adamw = paddle.optimizer.AdamW(0.1, parameters=model.parameters())
    model(paddle.ones([1, 2])).sum().backward()
    adamw.step()
    paddle.save(model.state_dict(), str(path))
    paddle.save(adamw.state_dict(), str(path.with_suffix(".pdopt")))


def _certificates(path):
    made = Certificates(path.parent)
    for name in ("head", "node"):
        shutil.copy(made.cert, path.with_name(f"{name}.pem"))
        shutil.copy(made.key, path.with_name(f"{name}.key"))


def _tiny_model(path):
    from tests.integration.hugging_face.test_example import tiny

    tiny(path)


_MAKERS = {
    "llama/": _hugging_face,
    "SmolLM2-135M-Instruct": _hugging_face,
    "runs/llama/step-100": _checkpoint,
    "runs/step-500": _checkpoint,
    "runs/lora/step-000040-gen-1": _lora,
    "saved/step-000040-gen-1": _lora,
    "run/model.pdparams": _paddle,
    "ca.pem": _certificates,
    "tiny": _tiny_model,
}


def provide(folder, words):
    """Makes those of a command's words that name a stand-in, unless an earlier command has."""
    for word in words:
        if word in _MAKERS and not (path := folder / word).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            _MAKERS[word](path)
