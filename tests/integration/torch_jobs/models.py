"""Small models and their data, the same in every process."""

import torch
from torch import nn
from torch.nn import functional

# Odd, so that tp and FSDP2 cut it unevenly.
VOCABULARY = 61
FAMILIES = {
    "llama": ("Llama", {"tie_word_embeddings": True, "pad_token_id": 40}),
    "qwen2": ("Qwen2", {}),
    "qwen3": ("Qwen3", {"head_dim": 8}),
    "mistral": ("Mistral", {"sliding_window": 4}),
    "mixtral": ("Mixtral", {"num_local_experts": 4}),
    "qwen2_moe": ("Qwen2Moe", {"num_experts": 4, "shared_expert_intermediate_size": 16}),
    "qwen3_moe": ("Qwen3Moe", {"num_experts": 4, "head_dim": 8}),
}
OWN_PLAN = {
    "words": "embedding",
    "blocks.*": "layer",
    "blocks.*.qkv": "column:3",
    "blocks.*.attend": "attention",
    "blocks.*.out": "row",
    "blocks.*.experts": "experts",
    "head": "head",
}


def language_model(family, **settings):
    # Late, since jobs that train only `Own` start much faster without it.
    import transformers

    name, own = FAMILIES[family]
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
    if "moe" in family:
        sizes["moe_intermediate_size"] = 16
    if "moe" in family or family == "mixtral":
        sizes |= {"num_experts_per_tok": 2, "output_router_logits": True}
        sizes["router_aux_loss_coef"] = 0.1
    config = getattr(transformers, f"{name}Config")(vocab_size=VOCABULARY, **sizes | own | settings)
    return getattr(transformers, f"{name}ForCausalLM")(config)


class Sentences:
    """Of many lengths, and some with nothing to predict."""

    def __len__(self):
        return 45

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        words = (
            torch.randint(3, (7 + index % 7,), generator=generator).cumsum(0) + index
        ) % VOCABULARY
        return words, index % 5 > 0


def pad(samples):
    words = nn.utils.rnn.pad_sequence(
        [tokens for tokens, _ in samples], batch_first=True, padding_value=-1
    )
    counts = (words >= 0) & torch.tensor([counts for _, counts in samples])[:, None]
    labels = words.masked_fill(~counts, -100)
    return {
        "input_ids": words.clamp(min=0),
        "attention_mask": (words >= 0).long(),
        "labels": labels,
    }


def tokens(batch):
    return (batch["labels"][:, 1:] != -100).sum()


def ordinary_loss(output, batch):
    logits = getattr(output, "logits", output)[:, :-1].flatten(0, 1)
    total = functional.cross_entropy(logits, batch["labels"][:, 1:].flatten(), reduction="sum")
    router_loss = getattr(output, "aux_loss", None)
    return total / tokens(batch) + (0 if router_loss is None else router_loss)


class Attend(nn.Module):
    def forward(self, query, key, value):
        return functional.scaled_dot_product_attention(query, key, value, is_causal=True)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(4, 32, 32))
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.normal_(self.weight, std=0.1)

    def forward(self, states, chosen, weights):
        # Not contiguous.
        return torch.einsum("tkio,ti,tk->ot", self.weight[chosen], states, weights).t()


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm = nn.LayerNorm(32)
        self.qkv = nn.Linear(32, 96, bias=False)
        self.attend = Attend()
        self.inner_dropout = nn.Dropout(dropout)
        self.outer_dropout = nn.Dropout(dropout)
        self.out = nn.Linear(32, 32)
        self.router = nn.Linear(32, 2)
        self.experts = Experts()

    def forward(self, states):
        parts = self.qkv(self.norm(states)).chunk(3, -1)
        mixed = self.attend(*(part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in parts))
        mixed = self.inner_dropout(mixed.transpose(1, 2).flatten(2))
        states = states + self.outer_dropout(self.out(mixed))
        # Only the first two experts ever get tokens, so with ep=2 one rank gets none.
        rows = states.flatten(0, 1).t().contiguous().t()
        weights, chosen = self.router(rows).softmax(-1).topk(1)
        return states + self.experts(rows, chosen, weights).reshape(states.shape)


class Own(nn.Module):
    """A user's own, with a frozen, an unused and an unplanned parameter."""

    def __init__(self, dropout=0.0, layers=3):
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, 32)
        self.places = nn.Embedding(16, 32)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(layers))
        self.unused = nn.Linear(3, 3)
        self.head = nn.Linear(32, VOCABULARY)
        self.blocks[0].norm.bias.requires_grad_(False)

    def forward(self, input_ids, attention_mask=None):
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        states = self.words(input_ids) + self.places(places)
        for block in self.blocks:
            states = block(states)
        return self.head(states)
