"""The layouts that `elastic-ckpt reshard` gives a state on a mesh."""

import contextlib
import copy
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.testing._internal.distributed.fake_pg import FakeStore

from elastic.checkpoint.convert.reshard import lay_out
from elastic.checkpoint.convert.rules import apply_rules
from elastic.checkpoint.errors import CheckpointError
from elastic.checkpoint.state import discovery
from elastic.checkpoint.state.values import ByRank
from elastic.checkpoint.storage.filesystem import storage_path
from elastic.checkpoint.storage.reader import CheckpointReader
from elastic.checkpoint.writer import write_checkpoint
from elastic.mesh import Mesh
from elastic.sharding.grid import Grid
from elastic.sharding.layout import Layout, Split
from tests.unit.checkpoint.convert.test_rules import (
    ROOT,
    SIZES,
    build,
    example,
    plain,
    rules,  # noqa: F401
    state_of,
    tensor,
    trained,
    with_adam,
)

LAYER = "model.layers.0."


def local(lazy, rank):
    if (shard := lazy.layout.shard(lazy.shape, rank)) is None:
        return None
    lazy.read_shard(shard, out := np.empty(shard.shape, lazy.dtype.numpy))
    return out


def cuts(lazy):
    names = lazy.layout.grid.names
    return [(names[cut.axis], cut.dim, *cut.parts) for cut in lazy.layout.splits]


def tp_plan(state):
    """Of the first layer, and what is outside the layers."""
    named = {name.removeprefix(LAYER): cuts(weight) for name, weight in state["model"].items()}
    return {
        n: cut[1:]
        for n, splits in named.items()
        for cut in splits
        if cut[0] == "tp" and "layers" not in n
    }


def holders(lazy):
    return sorted(lazy.layout.grid.ranks)


@contextlib.contextmanager
def as_rank(rank, world_size):
    """Sharding a model takes no communication, so one process can be each rank in turn."""
    dist.init_process_group("fake", rank=rank, world_size=world_size, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def parallelized(model, mesh):
    names = ("dp", "sharding", "tp")
    devices = init_device_mesh("cpu", (mesh.dp, mesh.sharding, mesh.tp), mesh_dim_names=names)
    if mesh.tp > 1:
        styles = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
        theirs = model.config.base_model_tp_plan
        plan = {f"model.{name}": styles[style]() for name, style in theirs.items()}
        plan |= {"model.embed_tokens": RowwiseParallel(), "lm_head": ColwiseParallel()}
        parallelize_module(model, devices["tp"], plan, src_data_rank=None)
    if mesh.sharding > 1:
        fully_shard(model, mesh=devices["dp", "sharding"] if mesh.dp > 1 else devices["sharding"])
    return model


@pytest.mark.parametrize(
    "mesh",
    [Mesh(tp=2), Mesh(sharding=7), Mesh(sharding=5, tp=2), Mesh(dp=2, sharding=2, tp=2)],
    ids=str,
)
def test_each_rank_has_the_shards_that_torch_gives_it(mesh):
    model = build("Llama", num_hidden_layers=1, attention_bias=True, mlp_bias=True)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter)
    ours = lay_out(state_of(model), mesh, None, SIZES)["model"]
    for rank in range(mesh.world_size):
        with as_rank(rank, mesh.world_size):
            theirs = dict(parallelized(copy.deepcopy(model), mesh).named_parameters())
        assert theirs.keys() == ours.keys()
        for name, parameter in theirs.items():
            shard = parameter.to_local() if isinstance(parameter, DTensor) else parameter
            expected = shard.detach().numpy()
            found = local(ours[name], rank)
            assert found.shape == expected.shape and (found == expected).all(), (name, rank)


ATTENTION = {f"self_attn.{x}_proj.weight": (int(x == "o"),) for x in "qkvo"}
OUTER = {"model.embed_tokens.weight": (0,), "lm_head.weight": (0,)}
MLP = {"mlp.gate_proj.weight": (0,), "mlp.up_proj.weight": (0,), "mlp.down_proj.weight": (1,)}
BIASES = {f"self_attn.{x}_proj.bias": (0,) for x in "qkv"}
EXPERTS = {"mlp.experts.gate_up_proj": (1, 20, 20), "mlp.experts.down_proj": (2,)}
SHARED = {name.replace("mlp.", "mlp.shared_expert."): cut for name, cut in MLP.items()}
MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 20}


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("Qwen2", {}, MLP | BIASES),
        ("Qwen3", {}, MLP),
        ("Mixtral", {}, EXPERTS),
        ("Qwen2Moe", MOE | {"shared_expert_intermediate_size": 8}, EXPERTS | SHARED | BIASES),
        ("Qwen3Moe", MOE, EXPERTS),
    ],
)
def test_families_are_known_by_their_names(family, settings, expected):
    state = lay_out(state_of(build(family, **settings)), Mesh(tp=2))
    assert tp_plan(state) == ATTENTION | OUTER | expected


@pytest.mark.parametrize("intermediate_size", [12, 20, 24])
def test_cutting_and_converting_commute(intermediate_size):
    """The family's plan for the converted model is what the SPMD rules make of the source's."""
    for family, name in [
        ("Qwen2", "fuse"),
        ("Mixtral", "mixtral-unstack"),
        ("Llama", "llama-to-paddlenlp"),
    ]:
        source = state_of(build(family, intermediate_size=intermediate_size))
        mesh = Mesh(tp=2)
        cut_first = apply_rules(lay_out(source, mesh), example(name))["model"]
        cut_last = lay_out(apply_rules(source, example(name)), mesh)["model"]
        assert {n: t.layout for n, t in cut_first.items()} == {
            n: t.layout for n, t in cut_last.items()
        }


def test_an_interleaved_weight_is_cut_as_one(rules):  # noqa: F811
    given = rules((ROOT / "examples/rules/fuse.toml").read_text().replace("# groups", "groups"))
    state = lay_out(apply_rules(state_of(build("Llama")), given, SIZES), Mesh(tp=2), given, SIZES)
    assert tp_plan(state)["self_attn.qkv_proj.weight"] == (0,)


def test_a_rules_file_comes_before_the_checkpoints_plan(rules):  # noqa: F811
    manual = re.findall(
        r"```toml\n(.*?)```", (ROOT / "docs/guides/converting.md").read_text(), re.S
    )
    source = lay_out(state_of(build("Llama", attention_bias=True)), Mesh(tp=2))
    given = rules(manual[1].replace("[32, 8, 8]", '["num_attention_heads", 2, 2]'))

    state = lay_out(apply_rules(source, example("fuse")), Mesh(tp=2), given, SIZES)

    assert tp_plan(state) == {
        "self_attn.qkv_proj.weight": (0, 24, 12, 12),
        "self_attn.qkv_proj.bias": (0, 24, 12, 12),
        "self_attn.o_proj.weight": (1,),
        "mlp.down_proj.weight": (1,),
    }


def test_a_saved_plan_outlives_a_mesh_with_no_tp(tmp_path):
    source = with_adam(w=(6, 12), bias=(6,))
    layout = Layout(Grid(("mp",), (3,), (0, 1, 2)), (Split(0, 1, (9, 3)),))
    source["model"]["w"] = replace(source["model"]["w"], layout=layout)
    write_checkpoint(lay_out(source, Mesh(sharding=5)), storage_path(str(tmp_path / "a")), 5)

    with CheckpointReader(storage_path(str(tmp_path / "a"))) as reader:
        state = lay_out(reader.state, Mesh(tp=2))
        assert plain(state) == plain(source)

    assert cuts(state["model"]["w"]) == [("tp", 1, 9, 3)]
    assert cuts(state["model"]["bias"]) == []


def test_only_parameters_and_their_moments_are_sharded():
    source = with_adam(w=(4, 2), scale=())
    source["model"] |= {
        "frozen": tensor(4),
        "mask": replace(tensor(4), is_buffer=True),
        "norm.running_mean": tensor(4),
        "positions": tensor(4, dtype="int64"),
    }
    source["optimizer"]["state"]["w"]["row_var"] = tensor(4, 1)
    source |= {"losses": tensor(4), "own": ByRank({0: tensor(4)}), "list": [tensor(4), 1]}

    state = lay_out(source, Mesh(dp=2, sharding=2, sp=2))

    assert state["own"] is source["own"]
    laid_out = {
        key[-1]: value for key, value in discovery.tensors(state) if not {"own", "scale"} & set(key)
    }
    sharded = {name for name, value in laid_out.items() if cuts(value) == [("sharding", 0)]}
    assert sharded == {"w", "frozen", "exp_avg", "exp_avg_sq", "master_weight"}
    assert all(holders(value) == list(range(8)) for value in laid_out.values())
    assert cuts(state["model"]["scale"]) == []


def test_the_moments_of_a_numbered_optimizer_are_sharded():
    held = {0: {"step": tensor(), "exp_avg": tensor(4)}}
    state = lay_out({"state": held, "param_groups": [{"params": [0]}]}, Mesh(sharding=2))
    assert [cuts(value) for value in state["state"][0].values()] == [[], [("sharding", 0)]]


@pytest.mark.parametrize("tied", [False, True])
def test_stages_get_runs_of_layers(tied):
    source = trained(build("Llama", num_hidden_layers=11, tie_word_embeddings=tied))
    source["model"] = dict(sorted(source["model"].items()))
    mesh = Mesh(dp=2, pp=3, tp=2)

    state = lay_out(source, mesh)

    def stages(name):
        ranks = holders(state["model"][name])
        found = sorted({mesh.coordinates(rank)["pp"] for rank in ranks})
        assert len(ranks) == 4 * len(found)
        return found

    layers = [stages(f"model.layers.{n}.input_layernorm.weight") for n in range(11)]
    assert layers == [[0]] * 4 + [[1]] * 4 + [[2]] * 3
    assert stages("model.norm.weight") == [2]
    ends = [stages("model.embed_tokens.weight"), stages("lm_head.weight")]
    assert ends == ([[0, 2], [0, 2]] if tied else [[0], [2]])
    assert (state["model"]["lm_head.weight"] is state["model"]["model.embed_tokens.weight"]) == tied
    for name, held in state["optimizer"]["state"].items():
        assert held["momentum_buffer"].layout == state["model"][name].layout


@pytest.mark.parametrize(
    "mesh",
    [
        Mesh(dp=4, ep=2),
        Mesh(dp=2, pp=2, sharding=2, tp=2, ep=4),
        Mesh(pp=2, sharding=6, sp=2, ep=2),
        Mesh(dp=2, sharding=6, ep=4),
    ],
    ids=str,
)
def test_experts_go_to_their_ep_coordinate_stacked_or_not(mesh):
    source = state_of(build("Mixtral", num_local_experts=8))
    stacked = lay_out(source, mesh)["model"][f"{LAYER}mlp.experts.down_proj"]
    each = lay_out(apply_rules(source, example("mixtral-unstack")), mesh)["model"]
    share = 8 // mesh.ep
    for expert in range(8):
        places = {rank: mesh.coordinates(rank) for rank in range(mesh.world_size)}
        expected = [r for r, at in places.items() if (at["pp"], at["ep"]) == (0, expert // share)]
        assert holders(each[f"{LAYER}block_sparse_moe.experts.{expert}.w2.weight"]) == expected
        shards = {rank: stacked.layout.shard(stacked.shape, rank) for rank in holders(stacked)}
        boxes = [(rank, piece.box) for rank, shard in shards.items() for piece in shard.pieces]
        having = {rank for rank, box in boxes if 0 <= expert - box.offsets[0] < box.shape[0]}
        assert having and having <= set(expected)
        assert having == set(expected) or ("sharding", 0) in cuts(stacked)


def test_every_axis_at_once_is_written_and_read_back(tmp_path):
    source = trained(build("Mixtral", num_local_experts=4, tie_word_embeddings=True))
    mesh = Mesh(dp=2, pp=2, sharding=4, tp=2, ep=2)
    write_checkpoint(lay_out(source, mesh), storage_path(str(tmp_path / "a")), mesh.world_size)
    with CheckpointReader(storage_path(str(tmp_path / "a"))) as reader:
        assert plain(reader.state) == plain(source)
        model = reader.state["model"]
    assert model["lm_head.weight"] is model["model.embed_tokens.weight"]
    assert cuts(model[f"{LAYER}mlp.experts.gate_up_proj"]) == [
        ("ep", 0),
        ("tp", 1, 20, 20),
        ("sharding", 0),
    ]


def test_an_empty_state_stays_empty():
    assert lay_out({"model": {}}, Mesh(dp=2, sharding=2)) == {"model": {}}


@pytest.mark.parametrize(
    ("family", "mesh", "message"),
    [
        ("Llama", Mesh(tp=4), "num_key_value_heads = 2. Use tp=1 or 2"),
        ("Llama", Mesh(pp=3), "2 numbered layers.*Use pp=2 or less"),
        ("Llama", Mesh(dp=2, ep=2), "needs experts.*Leave ep out"),
        ("Mixtral", Mesh(dp=3, ep=3), "the 8 experts of model.layers.0.mlp. Use ep=1, 2, 4 or 8"),
    ],
)
def test_a_mesh_that_does_not_fit_says_what_would(family, mesh, message):
    with pytest.raises(CheckpointError, match=message):
        lay_out(state_of(build(family)), mesh, None, SIZES)


def test_replicated_key_value_heads_need_not_divide(rules):  # noqa: F811
    given = rules('[[tp]]\ncut = "*.q_proj.weight"\ndim = 0')
    state = lay_out(state_of(build("Llama")), Mesh(tp=4), given, SIZES)
    assert tp_plan(state) == {"self_attn.q_proj.weight": (0,)}


def test_tp_with_no_plan_says_how_to_give_one():
    with pytest.raises(
        CheckpointError, match=r"(?s)names are not those of LLaMA.*--rules.*\[\[tp\]\]"
    ):
        lay_out(with_adam(w=(4, 4)), Mesh(tp=2))
    adapted = state_of(build("Llama"))
    adapted["model"][f"{LAYER}mlp.up_proj.lora_A.weight"] = tensor(2, 24)
    with pytest.raises(CheckpointError, match=r"has no model.layers.0.mlp.up_proj.lora_A"):
        lay_out(adapted, Mesh(tp=2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('cut = "x"\ndim = 0', "x matches no tensor"),
        ('cut = "*"\ndim = 2', "no dimension 2"),
        ('cut = "a"\ndim = 0\nratio = [2, 1]', "does not divide as 2:1"),
        ('cut = "a"\ndim = 0\n[[tp]]\nreplicate = "b"', "b is tied to a"),
    ],
)
def test_a_plan_that_does_not_fit_says_why(rules, text, message):  # noqa: F811
    weight = tensor(4, 4)
    with pytest.raises(CheckpointError, match=message):
        lay_out({"a": weight, "b": weight}, Mesh(tp=2), rules(f"[[tp]]\n{text}"))
