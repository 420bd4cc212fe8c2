"""A draw's model in torch: an embedding, residual layers of [batch, tokens, width], and a head."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tests.differential.draws import Draw
from tests.differential.program import (
    EXPERTS,
    HEAD_WIDTH,
    HEADS,
    HIDDEN,
    PADDING,
    VOCABULARY,
    WIDTH,
    BackwardFault,
    layer_names,
    takes_branch,
)


class Mlp(nn.Module):
    def __init__(self, draw: Draw, fault: BackwardFault | None) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH) if draw.has("layer_norm") else nn.Identity()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.activation = nn.Softmax(-1) if draw.has("wrong_across_features") else nn.Tanh()
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.is_checkpointed = draw.has("checkpointing")
        self.fault = fault

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        if self.is_checkpointed:
            return states + checkpoint(self.change, states, use_reentrant=False)
        return states + self.change(states)

    def change(self, states: Tensor) -> Tensor:
        hidden = self.activation(self.up(self.norm(states)))
        if self.fault and hidden.requires_grad:
            hidden.register_hook(self.fault)
        return self.down(hidden)


class Slope(nn.Module):
    """Adds the derivative of an energy, as a model of forces does."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    @torch.enable_grad()
    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        if not states.requires_grad:
            states = states.detach().requires_grad_()
        energy = self.down(self.up(states).tanh()).tanh().sum()
        (slope,) = torch.autograd.grad(energy, states, create_graph=True)
        return states + slope


class OverChannels(nn.Module):
    """Applies a module that takes [batch, width, tokens]."""

    def __init__(self, name: str, module: nn.Module) -> None:
        super().__init__()
        self.add_module(name, module)

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        (module,) = self.children()
        return states + module(states.transpose(1, 2)).transpose(1, 2).tanh()


class Conv2d(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(WIDTH, WIDTH, (1, 3), padding=(0, 1))

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        image = states.transpose(1, 2).unflatten(2, (2, -1))
        return states + self.conv(image).flatten(2).transpose(1, 2).tanh()


class Recurrent(nn.Module):
    def __init__(self, cells: nn.RNNBase) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        output, _ = self.cells(states)
        return states + output


class Attend(nn.Module):
    """Written out, since torch's fused kernel has no second derivative."""

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return (query @ key.transpose(2, 3)).softmax(-1) @ value


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * HEADS * HEAD_WIDTH)
        self.attend = Attend()
        self.out = nn.Linear(HEADS * HEAD_WIDTH, WIDTH)

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        parts = self.qkv(states).chunk(3, -1)
        heads = [part.unflatten(-1, (-1, HEAD_WIDTH)).transpose(1, 2) for part in parts]
        return states + self.out(self.attend(*heads).transpose(1, 2).flatten(2))


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(EXPERTS, WIDTH, WIDTH))

    def forward(self, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return torch.einsum("tkio,ti,tk->to", self.weight[chosen], states, weights)


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = Experts()

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        rows = states.flatten(0, 1)
        weights, chosen = self.router(rows).softmax(-1).topk(2)
        return states + self.experts(rows, chosen, weights).reshape(states.shape)


class Branch(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        if takes_branch(words):
            return states + self.linear(states).tanh()
        return states * 0.5


def _conv1d() -> nn.Module:
    return OverChannels("conv", nn.Conv1d(WIDTH, WIDTH, 3, padding=1, groups=2))


_LAYERS: dict[str, Callable[[], nn.Module]] = {
    "conv1d": _conv1d,
    "wrong_across_tokens": _conv1d,
    "conv2d": Conv2d,
    "lstm": lambda: Recurrent(nn.LSTM(WIDTH, WIDTH // 2, batch_first=True, bidirectional=True)),
    "gru": lambda: Recurrent(nn.GRU(WIDTH, WIDTH, batch_first=True)),
    "batch_norm": lambda: OverChannels("norm", nn.BatchNorm1d(WIDTH)),
    "group_norm": lambda: OverChannels("norm", nn.GroupNorm(2, WIDTH)),
    "attention": Attention,
    "experts": Mixture,
    "branch": Branch,
    "slope": Slope,
}


class Model(nn.Module):
    def __init__(self, draw: Draw, fault: BackwardFault) -> None:
        super().__init__()
        self.words = nn.Embedding(
            VOCABULARY,
            WIDTH,
            padding_idx=PADDING if draw.has("padding_idx") else None,
            max_norm=0.625 if draw.has("max_norm") else None,
            sparse=draw.has("sparse"),
        )
        self.scale = nn.Parameter(torch.ones(())) if draw.has("scalar") else 1.0
        self.blocks = nn.ModuleDict()
        for name in layer_names(draw):
            can_fail = name == "last" and draw.has("retry", "retry_on_one_rank")
            mlp = partial(Mlp, draw, fault if can_fail else None)
            self.blocks[name] = _LAYERS.get(name, mlp)()
        if draw.has("unused"):
            self.unused = nn.Linear(3, 2)
        self.norm = nn.LayerNorm(WIDTH) if draw.has("layer_norm") else nn.Identity()
        self.head = nn.Linear(WIDTH, VOCABULARY)
        if draw.has("tied_head"):
            self.head.weight = self.words.weight
        if draw.has("tied_layers"):
            self.blocks["last"].up.weight = self.blocks["first"].up.weight
        self.has_skip = draw.has("wrong_skip")

    def forward(self, words: Tensor, noise: Tensor) -> Tensor:
        embedded = self.words(words) * self.scale + noise
        states = embedded
        for block in self.blocks.values():
            states = block(states, words)
        if self.has_skip:
            states = states + embedded
        return self.head(self.norm(states))
