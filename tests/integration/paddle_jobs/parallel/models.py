"""Small models and data, with sizes that the mesh does not divide wherever that is allowed."""

import numpy as np
import paddle
from paddle import nn
from paddle.distributed.fleet.utils import recompute
from paddle.nn import functional

from examples.paddle_llama_model import LlamaConfig, LlamaForCausalLM

VOCABULARY = 61
WIDTH = 32
IGNORED = -100
SIZES = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "intermediate_size": 48}


def llama(**settings):
    return LlamaForCausalLM(LlamaConfig(**SIZES | {"initializer_range": 0.1} | settings))


def of_paddlenlp(name="Llama", **settings):
    from paddlenlp import transformers

    sizes = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(
        **SIZES, **sizes, initializer_range=0.1, max_position_embeddings=32
    )
    # Its constructor forgets some settings.
    config.update(settings)
    model = getattr(transformers, f"{name}ForCausalLM")(config)
    if config.recompute:
        model.recompute_enable()
    assert hasattr(model.base_model.layers[0].mlp, "up_proj") != config.fuse_attention_ffn
    return model


class Sentences:
    """Of 5 to 11 words. Every seventh has nothing to predict."""

    def __len__(self):
        return 200

    def __getitem__(self, index):
        random = np.random.default_rng(index)
        return random.integers(1, VOCABULARY, random.integers(5, 12)), index % 7 != 0


def pad(samples):
    words = np.zeros((len(samples), max(len(tokens) for tokens, _ in samples)), np.int64)
    labels = np.full_like(words, IGNORED)
    for row, (sentence, counts) in enumerate(samples):
        words[row, : len(sentence)] = sentence
        labels[row, : len(sentence) - 1] = sentence[1:] if counts else IGNORED
    return {"input_ids": paddle.to_tensor(words), "labels": paddle.to_tensor(labels)}


def tokens(batch):
    return int((batch["labels"] != IGNORED).sum())


def ordinary_loss(output, batch):
    logits = output[0] if isinstance(output, tuple) else output
    return functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())


class StackedExperts(nn.Layer):
    def __init__(self):
        super().__init__()
        normal = nn.initializer.Normal(std=0.1)
        self.weight = self.create_parameter([4, WIDTH, WIDTH], default_initializer=normal)

    def forward(self, states, chosen, weights):
        matrices = self.weight.gather(chosen.flatten()).reshape([*chosen.shape, WIDTH, WIDTH])
        return (paddle.matmul(states[:, None, None], matrices)[:, :, 0] * weights[..., None]).sum(1)


class Attention(nn.Layer):
    def __init__(self, dropout):
        super().__init__()
        self.num_heads = 4
        self.inner_dropout = nn.Dropout(dropout)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.out = nn.Linear(WIDTH, WIDTH)
        self.query_norm = nn.LayerNorm(WIDTH // 4)

    def forward(self, states):
        heads = self.qkv(states).reshape([0, 0, 3, self.num_heads, -1])
        query, key, value = heads.transpose([2, 0, 3, 1, 4]).unbind()
        scores = paddle.matmul(self.query_norm(query), key, transpose_y=True) / 3
        odds = functional.softmax(scores + paddle.full_like(scores, -1e9).triu(1))
        mixed = paddle.matmul(odds, value).transpose([0, 2, 1, 3]).flatten(2)
        return self.out(self.inner_dropout(mixed))


class Block(nn.Layer):
    def __init__(self, dropout):
        super().__init__()
        self.attention = Attention(dropout)
        self.outer_dropout = nn.Dropout(dropout)
        self.router = nn.Linear(WIDTH, 4)
        self.experts = StackedExperts()

    def forward(self, states, gain):
        states = states + gain * self.outer_dropout(self.attention(states))
        scores, chosen = self.router(rows := states.flatten(0, 1)).topk(2)
        return states + self.experts(rows, chosen, functional.softmax(scores)).reshape(states.shape)


class Own(nn.Layer):
    """With biases, a fused weight, a padding word, and a parameter that every stage uses."""

    def __init__(self, layers=3, dropout=0.0, reentrant=None, repeats=1):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH, padding_idx=40)
        self.reentrant = reentrant
        self.blocks = nn.LayerList([Block(dropout) for _ in range(layers)] * repeats)
        self.gain = self.create_parameter([1], default_initializer=nn.initializer.Constant(0.8))
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.criterion = nn.CrossEntropyLoss()

    def forward(self, input_ids, labels=None):
        states = self.words(input_ids)
        for block in self.blocks:
            if self.reentrant is None:
                states = block(states, self.gain)
            else:
                states = recompute(block, states, self.gain * 1, use_reentrant=self.reentrant)
        logits = self.head(self.norm(states))
        return logits if labels is None else (self.criterion(logits, labels), logits)


OWN_PLAN = {
    "words": "embedding",
    "blocks.*": "layer",
    "blocks.*.attention": "attention",
    "blocks.*.attention.qkv": "column:3",
    "blocks.*.attention.query_norm": "headwise",
    "blocks.*.attention.out": "row",
    "blocks.*.experts": "experts",
    "norm": "last",
    "head": "head",
    "criterion": "loss",
}
