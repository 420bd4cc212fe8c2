"""Stand-ins for torch's blocks. A block also sees this module's own names, such as its imports."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import ClassVar

import datasets
import torch
from peft import LoraConfig, PeftModel, get_peft_model  # noqa: F401
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel  # noqa: F401
from torch.utils.tensorboard import SummaryWriter  # noqa: F401
from transformers import (  # noqa: F401
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralForCausalLM,
    Trainer,
    TrainingArguments,
)

import elastic
import elastic.frameworks.torch.preloaded
from tests.docs.stage import StandIns
from tests.integration.hugging_face.test_example import tiny
from tests.integration.torch_jobs import models

datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False


def build_model():
    return nn.Linear(4, 3)


def loss_fn(output, batch):
    return cross_entropy(output, batch[1])


class Classifier(StandIns):
    dataset = tuple((torch.full((4,), n / 10), n % 3) for n in range(10))
    data: ClassVar = {"dataset": dataset, "global_batch": 4, "micro_batch": 2}
    total = 2
    loss = 0.5

    @property
    def job(self):
        return elastic.init()

    @cached_property
    def model(self):
        return elastic.parallelize(build_model(), self.job.mesh)

    @cached_property
    def optimizer(self):
        return torch.optim.AdamW(self.model.parameters())

    @property
    def scheduler(self):
        return torch.optim.lr_scheduler.StepLR(self.optimizer, 1)

    @property
    def state(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def batch_for(self, step, rank):
        return torch.full((2, 4), float(step + rank))

    def loss_of(self, model, batch):
        return model(batch).square().mean()


class LanguageModel(Classifier):
    dataset = torch.arange(40).view(10, 4) % 8
    layers = 1

    @cached_property
    def config(self):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        return LlamaConfig(vocab_size=8, num_hidden_layers=self.layers, **sizes)

    @cached_property
    def model(self):
        return elastic.parallelize(LlamaForCausalLM(self.config), self.job.mesh)


class Evaluation(Classifier):
    texts = LanguageModel.dataset
    pairs = Classifier.dataset
    classifier = build_model()

    @property
    def language_model(self):
        return LanguageModel().model


class Phases(Classifier):
    steps = 1000

    def evaluate(self, model):
        self.job.evaluate(model, self.dataset, loss_fn, micro_batch=2)


class Resuming(Classifier):
    runs = 2


class PerRank(Classifier):
    @cached_property
    def path(self):
        elastic.init()
        elastic.checkpoint.save({"rng": elastic.PerRank(torch.get_rng_state())}, "saved")
        return "saved"


class Collectives(StandIns):
    root = 0
    tensor = torch.ones(2)
    inputs, outputs = [torch.ones(2), torch.ones(2)], [torch.ones(2), torch.ones(2)]

    @property
    def group(self):
        return elastic.init().mesh.group()

    @property
    def peer(self):
        return 1 - self.group.rank

    @property
    def reason(self):
        # Or the abort could end the other rank's last call.
        torch.distributed.barrier()
        return "the block is over"


class EightRanks(StandIns):
    mesh = None

    def before(self):
        os.environ.update(ELASTIC_MESH="dp=2,pp=2,tp=2", WORLD_SIZE="8")


class Plan(StandIns):
    mesh = "tp=2"

    def after(self, names):
        job = elastic.init()
        model = models.Own()
        model.norm = nn.LayerNorm(32)
        model.head.register_forward_pre_hook(lambda _, given: model.norm(*given))
        elastic.parallelize(model, job.mesh, plan=names["plan"])
        data = {"dataset": models.Sentences(), "global_batch": 4, "micro_batch": 2}
        for step in job.steps(1, collate=models.pad, **data):
            assert step.forward_backward(model, models.ordinary_loss) > 0


class Uncut(LanguageModel):
    mesh = "tp=2"

    @cached_property
    def model(self):
        return LlamaForCausalLM(self.config)


class Tuning(LanguageModel):
    dataset = tuple({"input_ids": row, "labels": row} for row in LanguageModel.dataset)
    config = LoraConfig(task_type="CAUSAL_LM", r=2)

    @property
    def base(self):
        return LlamaForCausalLM(LanguageModel().config)

    @property
    def args(self):
        return TrainingArguments("out", max_steps=2, per_device_train_batch_size=2, use_cpu=True)


class Adapter(Tuning):
    mesh = None

    def before(self):
        get_peft_model(self.base, self.config).save_pretrained("adapter")


class Corpus(LanguageModel):
    # A step has half a million tokens.
    mesh = None
    steps = 1
    layers = 0

    class Tokenizer:
        eos_token = "0"

        def __call__(self, text):
            return {"input_ids": list(map(int, text))}

    tokenizer = Tokenizer()

    def before(self):
        os.mkdir("corpus")
        for number in range(64):
            text = f"{number:o}" + "1234567" * 600
            Path(f"corpus/{number}.jsonl").write_text(json.dumps({"text": text}))


class Lines(Classifier):
    files = tuple(f"lines-{number}.txt" for number in range(8))

    def before(self):
        for name in self.files:
            Path(name).write_text("".join(f"{name} {line}\n" for line in range(200)))

    def after(self, names):
        assert [len(step.samples) for step in names["steps"]] == [32, 32]


# By a phrase of the block. The rest get a classifier.
_SPECIAL = {
    "LlamaForCausalLM(config)": LanguageModel,
    "job.full_state_dict(": LanguageModel,
    "job.evaluate(language_model": Evaluation,
    "job.phase(": Phases,
    "checkpoint.latest(": Resuming,
    "elastic.PerRank(": PerRank,
    "group.all_reduce(": Collectives,
    "MeshSpec.parse(": EightRanks,
    "plan = {": Plan,
    "plan=None": Uncut,
    "elastic.attach(": Tuning,
    "PeftModel.from_pretrained(": Adapter,
    "corpus/*.jsonl": Corpus,
    "def lines(": Lines,
}


def stand_ins_for(block):
    return next((kind for phrase, kind in _SPECIAL.items() if phrase in block.text), Classifier)()


def prepare_example(folder, argv):
    if "--model=tiny" in argv:
        tiny(Path(folder, "tiny"))
