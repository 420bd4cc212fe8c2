"""Conversion rules: what they do to parameters and optimizers, and what a rules file may say."""

import re
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from elastic.checkpoint.convert.rules import apply_rules, cast_model
from elastic.checkpoint.convert.rules_parser import read_rules
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state.lazy import LazyTensor
from elastic.checkpoint.state.values import ByRank
from elastic.dtypes import BY_NAME

ROOT = Path(__file__).parents[4]
SIZES = {
    "hidden_size": 24,
    "intermediate_size": 20,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 6,
    "rms_norm_eps": 1e-6,
    "vocab_size": 31,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FUSE = '[[rule]]\nfuse = ["a", "b"]\nto = "ab"\n'


def example(name):
    return read_rules(str(ROOT / "examples/rules" / f"{name}.toml"))


def build(family, **settings):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(**SIZES | settings)
    return getattr(transformers, f"{family}ForCausalLM")(config)


def lazy(tensor):
    return LazyTensor.of_array(tensor.detach().numpy().copy())


def state_of(model, optimizer=None):
    made = {}
    named = model.state_dict(keep_vars=True).items()
    state = {"model": OrderedDict((n, made.setdefault(id(t), lazy(t))) for n, t in named)}
    if optimizer:
        names = {parameter: name for name, parameter in model.named_parameters()}
        held = {
            names[p]: {k: lazy(v) for k, v in moments.items()}
            for p, moments in optimizer.state.items()
        }
        state["optimizer"] = {"state": held, "param_groups": [{"params": list(names.values())}]}
    return state


def trained(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    tokens = torch.arange(20).view(2, 10)
    for _ in range(2):
        optimizer.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
    return state_of(model, optimizer)


def plain(value):
    if isinstance(value, dict):
        return {key: plain(child) for key, child in value.items()}
    if isinstance(value, LazyTensor):
        return value.dtype.name, value.array().tolist()
    return value


def tensor(*shape, start=0, dtype="float32"):
    array = np.arange(start, start + np.prod(shape, dtype=int)).reshape(shape)
    return LazyTensor.of_array(array.astype(BY_NAME[dtype].numpy))


def with_adam(dtype="float32", **shapes):
    model = {}
    held = {}
    for number, (name, shape) in enumerate(shapes.items()):
        model[name] = tensor(*shape, start=100 * number, dtype=dtype)
        held[name] = {"step": tensor(start=7)}
        for offset, key in enumerate(["exp_avg", "exp_avg_sq", "master_weight"], 1):
            held[name][key] = tensor(*shape, start=100 * number + 1000 * offset)
    groups = [{"lr": 0.1, "params": list(shapes)}]
    return {"model": model, "optimizer": {"state": held, "param_groups": groups}, "epoch": 3}


@pytest.fixture
def rules(tmp_path):
    def read(text):
        (path := tmp_path / "rules.toml").write_bytes(text.encode() if type(text) is str else text)
        return read_rules(str(path))

    return read


def test_llama_fused_is_phi3_with_the_same_training_ahead():
    """Phi-3 is LLaMA with fused weights, so its own steps show what the moments must be."""
    llama = build("Llama")
    phi = build("Phi3")
    fused = apply_rules(state_of(llama), example("fuse"))["model"]
    phi.load_state_dict({name: torch.from_numpy(weight.array()) for name, weight in fused.items()})
    source = trained(llama)
    expected = trained(phi)

    fused = apply_rules(source, example("fuse"))

    assert fused["optimizer"]["state"].keys() == expected["optimizer"]["state"].keys()
    for name, held in expected["optimizer"]["state"].items():
        ours = fused["optimizer"]["state"][name]["momentum_buffer"]
        np.testing.assert_allclose(ours.array(), held["momentum_buffer"].array(), atol=1e-6)
    assert plain(apply_rules(fused, example("split"), SIZES)) == plain(source)


def test_biases_are_fused_with_their_weights():
    source = state_of(build("Qwen2"))
    fused = apply_rules(source, example("fuse"))
    assert fused["model"]["model.layers.1.self_attn.qkv_proj.bias"].shape == (48,)
    assert plain(apply_rules(fused, example("split"), {"text_config": SIZES})) == plain(source)


def test_mixtrals_files_and_its_memory_convert_as_in_transformers(tmp_path):
    model = build("Mixtral", num_local_experts=12)
    model.save_pretrained(tmp_path)
    arrays = load_file(tmp_path / "model.safetensors")
    on_disk = {"model": {name: LazyTensor.of_array(array) for name, array in arrays.items()}}

    assert plain(apply_rules(on_disk, example("mixtral-stack"))) == plain(state_of(model))
    assert plain(apply_rules(state_of(model), example("mixtral-unstack"))) == plain(on_disk)
    source = trained(model)
    unstacked = apply_rules(source, example("mixtral-unstack"))
    assert unstacked["optimizer"]["state"].keys() == arrays.keys()
    assert plain(apply_rules(unstacked, example("mixtral-stack"))) == plain(source)


@pytest.mark.parametrize("tied", [False, True])
def test_llama_goes_to_paddlenlp_and_back(tied):
    source = trained(build("Llama", tie_word_embeddings=tied))
    config = SIZES | {"tie_word_embeddings": tied}

    there = apply_rules(source, example("llama-to-paddlenlp"), config)

    model = there["model"]
    key = "layers.0.self_attn.k_proj.weight"
    assert (model[f"llama.{key}"].array() == source["model"][f"model.{key}"].array().T).all()
    assert there["optimizer"]["state"][f"llama.{key}"]["momentum_buffer"].shape == (24, 12)
    assert model["lm_head.weight"].shape == ((31, 24) if tied else (24, 31))
    assert (model["lm_head.weight"] is model["llama.embed_tokens.weight"]) == tied
    assert plain(apply_rules(there, example("llama-from-paddlenlp"), config)) == plain(source)


def test_paddlenlps_fused_weights_come_apart():
    q, k, v, gate, up = (tensor(5, n, start=100 * i).array() for i, n in enumerate([8, 4, 4, 3, 3]))
    qkv = np.hstack([q[:, :4], k[:, :2], v[:, :2], q[:, 4:], k[:, 2:], v[:, 2:]])
    fused = {"qkv_proj": qkv, "gate_up_fused_proj": np.hstack([gate, up])}
    source = {f"llama.{name}.weight": LazyTensor.of_array(array) for name, array in fused.items()}

    model = apply_rules(source, example("llama-from-paddlenlp"), SIZES)

    expected = {"q": q, "k": k, "v": v, "gate": gate, "up": up}
    assert plain(model) == {
        f"model.{name}_proj.weight": ("float32", array.T.tolist())
        for name, array in expected.items()
    }


def test_a_split_takes_the_optimizer_along_and_leaves_the_source(rules):
    source = with_adam(first=(2,), ab=(6, 2), last=(2,))
    before = plain(source)

    state = apply_rules(source, rules('[[rule]]\nsplit = "ab"\nto = ["a", "b"]\nratio = [2, 1]'))

    names = ["first", "a", "b", "last"]
    held = state["optimizer"]["state"]
    assert list(state["model"]) == names
    assert state["optimizer"]["param_groups"] == [{"lr": 0.1, "params": names}]
    assert plain(held["b"]["master_weight"]) == ("float32", [[3108, 3109], [3110, 3111]])
    assert plain(held["a"]["step"]) == plain(held["b"]["step"]) == ("float32", 7)
    assert held["a"]["step"] is not held["b"]["step"]
    assert plain(source) == before == plain(apply_rules(state, rules(FUSE)))


def test_rules_reach_every_model_and_an_optimizer_with_none(rules):
    source = with_adam(a=(2,), b=(3,))
    source["ema"] = {"a": tensor(2), "b": tensor(3)}
    source["seen"] = ByRank({0: {"a": tensor(1)}})

    state = apply_rules(source, rules(FUSE))

    assert list(state["ema"]) == list(state["model"]) == ["ab"]
    assert state["seen"] is source["seen"]
    assert plain(apply_rules(source["optimizer"], rules(FUSE))) == plain(state["optimizer"])


def test_two_models_may_share_an_optimizer(rules):
    held = {f"{owner}/w": {"exp_avg": tensor(rows, 2)} for owner, rows in (("g", 3), ("d", 4))}
    optimizer = {"state": held, "param_groups": [{"params": list(held)}]}
    source = {"g": {"w": tensor(3, 2)}, "d": {"w": tensor(4, 2)}, "optimizer": optimizer}

    text = '[[rule]]\ntranspose = "w"\n[[rule]]\nrename = "w"\nto = "x"'
    held = apply_rules(source, rules(text))["optimizer"]["state"]

    assert {name: moments["exp_avg"].shape for name, moments in held.items()} == {
        "g/x": (2, 3),
        "d/x": (2, 4),
    }


def test_an_optimizer_that_has_not_stepped_gets_names_and_no_state(rules):
    source = with_adam(a=(2,), b=(3,))
    source["optimizer"]["state"] = {}
    optimizer = apply_rules(source, rules(FUSE))["optimizer"]
    assert optimizer == {"state": {}, "param_groups": [{"lr": 0.1, "params": ["ab"]}]}


def test_idle_experts_join_only_on_request(rules):
    source = with_adam(**{f"e.{number}": (1,) for number in range(3)})
    held = source["optimizer"]["state"]
    text = '[[rule]]\nstack = "e.{n}"\nto = "e"\n'
    held["e.2"]["step"] = tensor(start=9)
    with pytest.raises(CheckpointError, match=r"differ in the optimizer's step.*align_steps"):
        apply_rules(source, rules(text))
    del held["e.1"]
    with pytest.raises(CheckpointError, match=r"only one has exp_avg.*align_steps"):
        apply_rules(source, rules(text))

    joined = plain(
        apply_rules(source, rules(text + "align_steps = true"))["optimizer"]["state"]["e"]
    )

    assert joined["step"][1] == 9
    assert joined["exp_avg"][1] == [[1000], [0], [1200]]
    assert joined["master_weight"][1] == [[3000], [100], [3200]]


def dtypes_of(state, name):
    held = {"weight": state["model"][name], **state["optimizer"]["state"][name]}
    return {key: value.dtype.name for key, value in held.items() if value.dtype.name != "float32"}


def test_a_cast_leaves_float32_state_unless_asked(rules):
    source = with_adam(a=(2,), b=(2,))
    text = '[[rule]]\ncast = "a"\nto = "bf16"\n'
    assert dtypes_of(apply_rules(source, rules(text)), "a") == {"weight": "bfloat16"}
    assert dtypes_of(apply_rules(source, rules(text)), "b") == {}
    asked = apply_rules(source, rules(text + 'also = ["exp_avg"]'))
    assert dtypes_of(asked, "a") == {"weight": "bfloat16", "exp_avg": "bfloat16"}


def test_cast_model_changes_floating_weights_and_moments_of_their_own_type():
    source = with_adam("bfloat16", a=(2,))
    source["optimizer"]["state"]["a"]["exp_avg"] = tensor(2, dtype="bfloat16")
    source["model"] |= {"tied": source["model"]["a"], "count": tensor(dtype="int64")}
    source["losses"] = tensor(5)

    state = cast_model(source, BY_NAME["float16"])

    assert dtypes_of(state, "a") == {"weight": "float16", "exp_avg": "float16"}
    assert state["model"]["tied"] is state["model"]["a"]
    assert state["model"]["count"] is source["model"]["count"]
    assert state["losses"] is source["losses"]
    with pytest.raises(CheckpointError, match="cannot be cast to int8"):
        cast_model(source, BY_NAME["int8"])


def test_ties_last_while_both_names_fare_alike(rules):
    source = with_adam(a=(2, 3))
    source["model"]["b"] = source["model"]["a"]
    one = '[[rule]]\ntranspose = "a"\n'

    both = apply_rules(source, rules(one + '[[rule]]\ntranspose = "b"\ndims = [1, 0]'))["model"]
    assert both["a"] is both["b"]
    parted = apply_rules(source, rules(one))["model"]
    assert (parted["a"].shape, parted["b"].shape) == ((3, 2), (2, 3))
    left = apply_rules(source, rules('[[rule]]\ndrop = "a"'))["optimizer"]
    assert left["state"] == {"b": source["optimizer"]["state"]["a"]}
    assert left["param_groups"][0]["params"] == ["b"]


def test_a_drop_takes_the_optimizers_state_too(rules):
    state = apply_rules(with_adam(a=(2,), b=(2,)), rules('[[rule]]\ndrop = "a"'))
    optimizer = state["optimizer"]
    assert [*state["model"], *optimizer["state"], *optimizer["param_groups"][0]["params"]] == [
        "b"
    ] * 3


def test_names_may_swap_and_blanks_keep_to_one_component(rules):
    source = {"a.b": tensor(1), "b.a": tensor(2), "a.b.c": tensor(3), "x._extra_state": {"k": 1}}
    state = apply_rules(source, rules('[[rule]]\nrename = "{x}.{y}"\nto = "{y}.{x}"'))
    assert [state[name].shape for name in ("b.a", "a.b", "a.b.c")] == [(1,), (2,), (3,)]
    assert state["_extra_state.x"] == {"k": 1}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('drop = ["a", "e.{n}.x"]', r"e.\{n\}.x matches no tensor \(the nearest is e.[02].w\)"),
        ('rename = "a"\nto = "b"', "a and b would both be named b"),
        ('rename = "e.{n}.w"\nto = "w"', "e.0.w and e.2.w would both be named w"),
        (
            'split = "a"\nto = ["x", "y", "z"]',
            r"dimension 0 of a \[4, 6\] does not divide as 1:1:1",
        ),
        ('split = "a"\nto = ["x", "y"]\ngroups = 4', "do not all divide into 4 groups"),
        ('split = "a"\nto = ["x", "y"]\ndim = 2', "no dimension 2"),
        (
            'split = "a"\nto = ["x", "y"]\ngroups = "heads"',
            "heads comes from config.json, and there",
        ),
        ('fuse = ["a", "b"]\nto = "c"', r"cannot fuse a and b: shapes \[4, 6\] and \[4, 5\]"),
        ('fuse = ["a", "b"]\nto = "c"\ndim = 1\ngroups = 2', "does not divide into 2 groups"),
        ('fuse = ["e.{n}.w", "f.{n}.w"]\nto = "{n}"', "there is e.2.w, but no f.2.w"),
        ('stack = "e.{n}.w"\nto = "e"', "there is e.2.w, but no e.1.w"),
        ('transpose = "e.*"', r"cannot transpose e.0.w: it has shape \[2\]"),
        ('transpose = "a"\ndims = [0, 2]', "not an order of 2 dimensions"),
        ('cast = "a"\nto = "float16"\nalso = ["m"]', "has no m, only exp_avg"),
    ],
)
def test_a_rule_that_does_not_fit_says_why(rules, text, message):
    source = with_adam(a=(4, 6), b=(4, 5), **dict.fromkeys(["e.0.w", "e.2.w", "f.0.w"], (2,)))
    with pytest.raises(CheckpointError, match=rf"rules.toml, rule 1 \(\w+\): .*{message}"):
        apply_rules(source, rules(f"[[rule]]\n{text}"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"param_groups": [{"params": ["a"]}, {"params": ["b"]}]}, "not in one group"),
        ({"state": {0: {}}, "param_groups": [{"params": [0, 1]}]}, "no names for its parameters"),
        (
            {"state": {n: {"row_var": tensor(2, 1)} for n in "ab"}},
            "row_var for a is not of its shape",
        ),
    ],
)
def test_optimizer_state_that_cannot_follow_is_an_error(rules, change, message):
    source = with_adam(a=(2, 3), b=(2, 3))
    source["optimizer"] |= change
    with pytest.raises(CheckpointError, match=f"{message}.*--select"):
        apply_rules(source, rules(FUSE))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no rules"),
        ("[[rule]]\ndrop = a", "not valid TOML.*line 2"),
        ('[[rule]]\ndrop\xa0= "a"', r"line 2.*in 'drop\\xa0= "),
        ('[[rule]]\nrename = "a"\nto = "b "', "'b ' is not a pattern"),
        ('[rule]\ndrop = "a"', r"out of place.*\[\[rule\]\]"),
        ('[[rules]]\ndrop = "a"', "'rules' is out of place"),
        ('[[rule]]\nremove = "a"', "has remove, but needs exactly one of rename, drop"),
        ('[[rule]]\ndrop = "a"\ntranspose = "b"', "has drop and transpose"),
        ('[[rule]]\nrename = "a"', "to is missing"),
        ('[[tp]]\ncut = "a"', "dim is missing"),
        (FUSE + "axis = 1", "no setting 'axis'. It takes to, dim"),
        (FUSE + "dim = true", "dim cannot be True"),
        (FUSE + "groups = 0", "groups cannot be 0"),
        (FUSE + 'optional = "no"', "true or false"),
        ("[[rule]]\ndrop = []", "a name in quotes"),
        ('[[rule]]\ndrop = "a.{n"', "is not a pattern"),
        ('[[rule]]\nrename = "a"\nto = "{n}"', r"has a \{n\} that a does not fill"),
        ('[[rule]]\nfuse = "a"\nto = "b"', "two or more names"),
        ('[[rule]]\nfuse = ["a", "a"]\nto = "b"', "has a twice"),
        ('[[rule]]\nfuse = ["a.*", "b"]\nto = "c"', "the same blanks"),
        ('[[rule]]\nsplit = "a"\nto = ["b", "c"]\nratio = [1]', "each of the 2 names"),
        ('[[rule]]\nstack = "a"\nto = "b"', "one for the number"),
        ('[[rule]]\ncast = "a"\nto = "int8"', "one of float8"),
        (b"# caf\xe9", "not text in UTF-8"),
        (FUSE.encode("utf-16"), "not text in UTF-8"),
    ],
)
def test_a_bad_file_says_where_and_why(rules, text, message):
    with pytest.raises(CheckpointError, match=f"rules.toml.*{message}"):
        rules(text)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"absent\.toml: No such file"):
        read_rules(str(tmp_path / "absent.toml"))


def test_a_file_from_windows_reads_the_same(rules):
    found = rules(FUSE.replace("\n", "\r\n").encode("utf-8-sig"))
    assert apply_rules({"a": tensor(1), "b": tensor(2)}, found)["ab"].shape == (3,)


def test_the_manuals_example_runs(rules):
    text = re.findall(r"```toml\n(.*?)```", (ROOT / "docs/guides/converting.md").read_text(), re.S)[
        0
    ]
    model = apply_rules(state_of(build("Llama")), rules(text), SIZES)["model"]
    fused = model["decoder.blocks.1.self_attn.qkv_proj.weight"]
    assert (fused.dtype.name, fused.shape) == ("bfloat16", (48, 24))
