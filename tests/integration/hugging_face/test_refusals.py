"""What an attached `Trainer` cannot do is refused by name, before any training."""

import pytest
import torch
from transformers import Trainer

import elastic
from tests.integration.hugging_face.outcomes import HERE, run_plain
from tests.integration.hugging_face.tuning import OPTIONS, llama, trainer_of


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(())


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        raise NotImplementedError


def refusal(trainer, **keywords):
    with pytest.raises(elastic.TrainingError) as raised:
        elastic.attach(trainer, **{"global_batch": 4, **keywords})
    return str(raised.value)


@pytest.fixture
def make(tmp_path, monkeypatch):
    # Which `attach` replaces.
    monkeypatch.setattr("sys.excepthook", None)
    return lambda model=None, **settings: trainer_of(model or llama(), tmp_path, False, **settings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"optim": "adamw_8bit"}, "optim='adamw_8bit'"),
        ({"optim": "galore_adamw_layerwise"}, "steps during backward"),
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"ignore_data_skip": True}, "ignore_data_skip"),
        ({"accelerator_config": {"split_batches": True}}, "split_batches"),
        ({"given": {"train_dataset": Stream()}, "max_steps": 1}, "an iterable train_dataset"),
        ({"kind": OwnLoader}, "OwnLoader, which has its own get_train_dataloader"),
    ],
)
def test_a_setting_is_named(make, settings, named):
    assert named in refusal(make(**settings))


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("past_index", 2),
        ("use_legacy_prediction_loop", True),
        ("half_precision_backend", "apex"),
        ("include_tokens_per_second", True),
        ("enable_jit_checkpoint", True),
        ("train_sampling_strategy", "batch_rebalance"),
    ],
)
@pytest.mark.full_stack
def test_a_setting_that_only_some_releases_have_is_named(make, option, value):
    if option not in OPTIONS:
        pytest.skip(f"this transformers has no {option}")
    trainer = make()
    setattr(trainer.args, option, value)

    assert f"does not support {option}" in refusal(trainer)


@pytest.mark.parametrize(("name", "named"), [("deepspeed", "DeepSpeed"), ("fsdp", "FSDP")])
def test_trainers_own_sharding_is_named(make, name, named):
    trainer = make()
    # Afterwards, since `TrainingArguments` would want the library or a GPU.
    setattr(trainer.args, name, "config.json")

    assert f"does not support {named}" in refusal(trainer)


@pytest.mark.filterwarnings("ignore")
def test_a_quantised_model_is_refused(make):
    model = torch.ao.quantization.quantize_dynamic(llama(), {torch.nn.Linear})

    assert "does not support quantised models" in refusal(make(model))


def test_bad_arguments_say_what_to_give(make):
    assert "global_batch=10)" in refusal(make(), global_batch=None)
    assert "no multiple of per_device_train_batch_size=2" in refusal(make(), global_batch=5)
    assert "global_batch" in refusal(make(), global_batch=0)
    assert "was given the class" in refusal(Trainer)


@pytest.mark.long
def test_a_refusal_ends_the_job_with_no_restart_and_no_traceback(cluster):
    script = cluster.write(
        "job.py", "import tuning\ntuning.trainer_of(tuning.llama(), 'out', True)"
    )

    node = cluster.launch("--nproc-per-node", 2, "--mesh", "sharding=2", script, env=HERE)

    assert node.wait() != 0
    assert "does not support the mesh" in node.stderr
    assert "Traceback" not in node.stderr and "generation 2" not in node.stderr


@pytest.mark.long
def test_a_callback_that_cuts_an_epoch_short_is_refused(cluster):
    script = """
        from tuning import TrainerCallback, llama, trainer_of

        class Cutting(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                control.should_epoch_stop = state.global_step == 7

        trainer_of(llama(), "out", True, given={"callbacks": [Cutting()]}).train()
    """

    node = run_plain(cluster, cluster.write("job.py", script), code=1)

    assert "does not support a callback that sets should_epoch_stop" in node.stderr


@pytest.mark.long
def test_a_dataset_that_grows_is_refused(cluster):
    script = """
        from tuning import TrainerCallback, llama, passages, trainer_of

        class Growing(TrainerCallback):
            def on_epoch_end(self, *_, **__):
                trainer.train_dataset.extend(passages(2))

        trainer = trainer_of(llama(), "out", True, samples=4, given={"callbacks": [Growing()]})
        trainer.train()
    """

    node = run_plain(cluster, cluster.write("job.py", script), code=1)

    assert "had 4 samples and now has 6" in node.stderr


@pytest.mark.long
def test_a_parameter_outside_the_model_is_refused(cluster):
    script = """
        from tuning import llama, torch, trainer_of

        model, temperature = llama(), torch.nn.Parameter(torch.ones(3))
        optimizer = torch.optim.SGD([*model.parameters(), temperature])
        trainer_of(model, "out", True, given={"optimizers": (optimizer, None)}).train()
    """

    node = run_plain(cluster, cluster.write("job.py", script), code=1)

    assert "a parameter of shape [3] that is not the model's" in node.stderr


@pytest.mark.long
def test_a_sampler_that_deals_out_the_data_itself_is_refused(cluster):
    script = """
        from torch.utils.data import DistributedSampler
        from tuning import Trainer, llama, trainer_of

        class Dealing(Trainer):
            def _get_train_sampler(self, dataset):
                return DistributedSampler(dataset)

        trainer_of(llama(), "out", True, kind=Dealing).train()
    """

    node = cluster.run("--nproc-per-node", 2, cluster.write("job.py", script), env=HERE, code=1)

    assert "a DistributedSampler, gives each rank a part" in node.stderr


@pytest.mark.long
def test_what_cannot_be_given_one_process_result_is_refused_on_two(cluster):
    script = """
        import torch.distributed as dist
        from torch.utils.data import DataLoader, DistributedSampler
        from tuning import Trainer, collate, llama, trainer_of
        import elastic

        class Reducing(Trainer):
            def compute_loss(self, model, inputs, **_):
                dist.all_reduce(inputs["attention_mask"].sum())

        class ReducingInLog(Trainer):
            steps = 0

            def training_step(self, *arguments):
                self.steps += 1
                return super().training_step(*arguments)

            def log(self, *arguments):
                dist.all_gather_object([None, None], self.steps)

        class Dealing(Trainer):
            def get_eval_dataloader(self, _):
                sampler = DistributedSampler(self.eval_dataset)
                return DataLoader(self.eval_dataset, sampler=sampler, collate_fn=collate)

        for kind in (Dealing, ReducingInLog, Reducing):
            try:
                trainer_of(llama(), "out", True, kind=kind, eval_strategy="epoch").train()
            except elastic.TrainingError as error:
                print(error)
    """

    node = cluster.run("--nproc-per-node", 2, cluster.write("job.py", script), env=HERE)

    assert "an evaluation loader with a DistributedSampler" in node.stdout
    assert "torch.distributed.all_gather_object in a subclass's log" in node.stdout
    assert "torch.distributed.all_reduce in a micro-batch's loss" in node.stdout
