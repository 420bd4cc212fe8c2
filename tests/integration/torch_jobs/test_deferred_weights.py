"""Weights that a load replaces are never drawn, and any earlier use still gets their values."""

import os
import threading

import pytest
import torch
from torch import nn

from elastic.frameworks.torch.parallel.init import SeededInit
from tests.integration.torch_jobs.deferred_weights import USES

FSDP = {"shard_parameters": True}


@pytest.fixture
def ask(ranks_for):
    def ask(name, mesh, *arguments, **options):
        ranks = ranks_for(mesh)
        ranks.run("from tests.integration.torch_jobs import deferred_weights")
        ranks.run("import gc; gc.collect()")
        return ranks.ask(f"deferred_weights.{name}({mesh!r}, *{arguments}, **{options})")

    return ask


@pytest.mark.parametrize("use", USES)
def test_a_use_sees_the_initial_values(ask, use):
    assert ask("after_use", "tp=2", use, True) == ask("after_use", "tp=2", use, False)


@pytest.mark.parametrize(
    "use, options", [("evaluate", FSDP), ("step", FSDP), ("step", {}), ("generators", {})]
)
def test_so_it_does_with_sharding(ask, use, options):
    expected = ask("after_use", "sharding=2", use, False, **options)

    assert ask("after_use", "sharding=2", use, True, **options) == expected


@pytest.mark.parametrize(
    "mesh, options",
    [("tp=2", {}), ("sharding=2", {"sharded": True}), ("sharding=2", {"sharded": True, **FSDP})],
)
def test_what_is_loaded_is_never_drawn(ask, mesh, options):
    assert ask("loaded", mesh, **options) == [[[], True, True, []]] * 2


@pytest.mark.long
@pytest.mark.parametrize("use", ["broadcast", "sum", "DDP"])
def test_a_native_collective_sends_the_initial_values_and_keeps_its_result(ranks_for, use):
    ranks = ranks_for("dp=2", "gloo")
    ranks.run("from tests.integration.torch_jobs import deferred_weights")
    expected = ranks.ask(f"deferred_weights.after_use('dp=2', {use!r}, False)")

    assert ranks.ask(f"deferred_weights.after_use('dp=2', {use!r}, True)") == expected


def test_what_a_load_leaves_out_is_drawn_at_its_first_use(ask):
    assert ask("loaded", "tp=2", part=slice(1)) == [[[], False, True, ["second"]]] * 2


def test_a_weight_whose_read_has_failed_gets_its_initial_values(ask):
    assert ask("after_a_failed_read", "tp=2") == [True, True]


def test_a_model_that_is_never_used_is_collected_and_never_drawn(ask):
    assert ask("drawn_once_deleted", "tp=2") == [[], []]


@pytest.mark.long
@pytest.mark.parametrize("defers", [False, True])
def test_lora_on_a_meta_model_begins_as_the_files_model(ask, defers):
    for distance, largest_of_a, largest_of_b in ask("lora_on_a_file", "dp=2", defers):
        assert distance < 1e-6
        # PEFT's own bound, which the model's initializer would exceed.
        assert 0 < largest_of_a <= 32**-0.5
        assert largest_of_b == 0


def test_a_large_weight_is_drawn_alike_on_any_number_of_threads(monkeypatch):
    threads = set()
    make_generator = torch.Generator

    def weight_on(cores):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
        with torch.device("meta"):
            table = nn.Embedding(1024, 1024)
        seeded = SeededInit(table, seed=0)
        return seeded._initialized("", 0)["weight"].detach()

    def noting_the_thread(device):
        threads.add(threading.current_thread())
        return make_generator(device)

    monkeypatch.setattr(torch, "Generator", noting_the_thread)
    weight = weight_on(4)

    assert threads and threading.current_thread() not in threads
    assert weight.equal(weight_on(1))
    assert weight.std() == pytest.approx(1, abs=0.01)
    assert len(weight[:, 0].unique()) == 1024, "two blocks have the same numbers"
