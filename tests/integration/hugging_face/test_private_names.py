"""The private names of transformers, Accelerate and PEFT that we use, and the versions we take."""

import importlib
import runpy
import sys

import pytest
from transformers import Trainer

import elastic
from elastic.frameworks.hugging_face import _compat
from tests.integration.hugging_face.tuning import llama, lora, trainer_of
from tests.support import private_names

pytestmark = pytest.mark.full_stack
MIXIN = "elastic.frameworks.hugging_face.training.trainer"


@pytest.mark.parametrize("name", _compat.PROBES)
def test_the_installed_release_has(name):
    _compat.PROBES[name]()


def test_only_compat_uses_private_names():
    assert private_names.outside_compat("hugging_face") == []


def test_each_has_a_probe():
    assert private_names.without_probe("hugging_face", _compat.PROBES) == []


def test_only_compat_overrides_private_methods_and_each_has_a_probe():
    def overridden(kind):
        private = (name for name in vars(kind) if name.startswith("_") and name[1] != "_")
        return {f"transformers.Trainer.{name}" for name in private if "_elastic" not in name}

    assert overridden(importlib.import_module(MIXIN).ElasticTrainerMixin) == set()
    assert overridden(_compat.PrivateHooks) <= _compat.PROBES.keys()


def test_we_know_whether_this_release_has_accelerate_divide_the_loss(tmp_path):
    trainer = trainer_of(llama(), tmp_path, attach=False, gradient_accumulation_steps=5)

    divisor = trainer.accelerator.gradient_accumulation_steps

    assert divisor == (5 if _compat.accelerator_divides_loss() else 1)


@pytest.fixture
def refusal(tmp_path, monkeypatch):
    """What `attach` says if the modules behind its check cannot be imported."""
    # Which `attach` replaces.
    monkeypatch.setattr("sys.excepthook", None)
    trainer = trainer_of(lora(), tmp_path, attach=False)
    monkeypatch.setitem(sys.modules, MIXIN, None)

    def attach():
        with pytest.raises(elastic.TrainingError) as raised:
            elastic.attach(trainer, global_batch=4)
        return str(raised.value)

    return attach


@pytest.mark.parametrize(
    ("package", "old", "needed"),
    [("transformers", "4.46.3", "4.57"), ("accelerate", "1.2.1", "1.10"), ("peft", "0.9", "0.17")],
)
def test_a_release_that_is_too_old_gets_one_line(refusal, monkeypatch, package, old, needed):
    monkeypatch.setattr(sys.modules[package], "__version__", old)

    assert refusal().startswith(f"elastic.attach needs {package} {needed} or later, and {old} is")


def test_a_release_that_lacks_a_name_gets_one_line(refusal, monkeypatch):
    monkeypatch.delattr(Trainer, "_maybe_log_save_evaluate")

    assert refusal().startswith(
        "elastic.attach needs transformers.Trainer._maybe_log_save_evaluate"
    )


def test_a_newer_one_that_has_them_all_is_tried(monkeypatch):
    for package in ("accelerate", "peft"):
        monkeypatch.setattr(sys.modules[package], "__version__", "99.0")

    assert _compat.problem_with_attaching(with_peft=True) is None


def test_an_old_peft_does_not_matter_to_a_model_without_adapters(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.excepthook", None)
    trainer = trainer_of(llama(), tmp_path, attach=False)
    monkeypatch.setattr("peft.__version__", "0.9")

    with pytest.raises(elastic.TrainingError, match="needs global_batch="):
        elastic.attach(trainer)


def test_the_fork_server_survives_a_release_that_is_too_old(monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.46.3")
    monkeypatch.setitem(sys.modules, MIXIN, None)

    runpy.run_module("elastic.frameworks.hugging_face.preloaded", run_name="preloaded")
