"""A draw's model in Paddle: an embedding, residual layers of [batch, tokens, width], and a head."""

from collections.abc import Callable
from functools import partial

import paddle
from paddle import Tensor, nn
from paddle.nn import functional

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


class Mlp(nn.Layer):
    def __init__(self, draw: Draw, fault: BackwardFault | None) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH) if draw.has("layer_norm") else nn.Identity()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.activation = nn.Softmax(-1) if draw.has("wrong_across_features") else nn.Tanh()
        self.down = nn.Linear(HIDDEN, WIDTH)
        self.fault = fault

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        hidden = self.activation(self.up(self.norm(states)))
        if self.fault and not hidden.stop_gradient:
            hidden.register_hook(self.fault)
        return states + self.down(hidden)


class Slope(nn.Layer):
    """Adds the derivative of an energy, as a model of forces does."""

    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN)
        self.down = nn.Linear(HIDDEN, WIDTH)

    @paddle.enable_grad()
    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        if states.stop_gradient:
            states = states.detach()
            states.stop_gradient = False
        energy = self.down(self.up(states).tanh()).tanh().sum()
        (slope,) = paddle.grad(energy, states, create_graph=True)
        return states + slope


class OverChannels(nn.Layer):
    """Applies a layer that takes [batch, width, tokens]."""

    def __init__(self, name: str, layer: nn.Layer) -> None:
        super().__init__()
        self.add_sublayer(name, layer)

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        (layer,) = self.children()
        return states + layer(states.transpose([0, 2, 1])).transpose([0, 2, 1]).tanh()


class Conv2d(nn.Layer):
    def __init__(self, is_channels_last: bool) -> None:
        super().__init__()
        order = "NHWC" if is_channels_last else "NCHW"
        self.conv = nn.Conv2D(WIDTH, WIDTH, (1, 3), padding=(0, 1), data_format=order)
        self.is_channels_last = is_channels_last

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        image = states.reshape([len(states), 2, -1, WIDTH])
        if self.is_channels_last:
            output = self.conv(image)
        else:
            output = self.conv(image.transpose([0, 3, 1, 2])).transpose([0, 2, 3, 1])
        return states + output.reshape(states.shape).tanh()


class Recurrent(nn.Layer):
    def __init__(self, cells: nn.Layer) -> None:
        super().__init__()
        self.cells = cells

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        output, _ = self.cells(states)
        return states + output


class Attention(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * HEADS * HEAD_WIDTH)
        self.out = nn.Linear(HEADS * HEAD_WIDTH, WIDTH)

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        parts = self.qkv(states).chunk(3, -1)
        heads = [part.reshape([0, 0, -1, HEAD_WIDTH]).transpose([0, 2, 1, 3]) for part in parts]
        query, key, value = heads
        mixed = functional.softmax(paddle.matmul(query, key, transpose_y=True)) @ value
        return states + self.out(mixed.transpose([0, 2, 1, 3]).flatten(2))


class Experts(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.weight = self.create_parameter([EXPERTS, WIDTH, WIDTH])

    def forward(self, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        # [tokens, k, width in, width out]
        matrices = paddle.gather(self.weight, chosen.flatten()).reshape(
            [*chosen.shape, WIDTH, WIDTH]
        )
        outputs = (matrices * states.unsqueeze([1, 3])).sum(2)
        return (outputs * weights.unsqueeze(2)).sum(1)


class Mixture(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = Experts()

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        rows = states.flatten(0, 1)
        weights, chosen = functional.softmax(self.router(rows)).topk(2)
        return states + self.experts(rows, chosen, weights).reshape(states.shape)


class Branch(nn.Layer):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, states: Tensor, words: Tensor) -> Tensor:
        if takes_branch(words):
            return states + self.linear(states).tanh()
        return states * 0.5


class TiedHead(nn.Layer):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight
        self.bias = self.create_parameter([VOCABULARY], is_bias=True)

    def forward(self, states: Tensor) -> Tensor:
        return paddle.matmul(states, self.weight, transpose_y=True) + self.bias


def _conv1d() -> nn.Layer:
    return OverChannels("conv", nn.Conv1D(WIDTH, WIDTH, 3, padding=1, groups=2))


_LAYERS: dict[str, Callable[[], nn.Layer]] = {
    "conv1d": _conv1d,
    "wrong_across_tokens": _conv1d,
    "lstm": lambda: Recurrent(nn.LSTM(WIDTH, WIDTH // 2, direction="bidirect")),
    "gru": lambda: Recurrent(nn.GRU(WIDTH, WIDTH)),
    "batch_norm": lambda: OverChannels("norm", nn.BatchNorm1D(WIDTH)),
    "group_norm": lambda: OverChannels("norm", nn.GroupNorm(2, WIDTH)),
    "attention": Attention,
    "experts": Mixture,
    "branch": Branch,
    "slope": Slope,
}


class Model(nn.Layer):
    def __init__(self, draw: Draw, fault: BackwardFault) -> None:
        super().__init__()
        self.words = nn.Embedding(
            VOCABULARY,
            WIDTH,
            padding_idx=PADDING if draw.has("padding_idx") else None,
            sparse=draw.has("sparse"),
        )
        self.scale = self.create_parameter([]) if draw.has("scalar") else 1.0
        self.blocks = nn.LayerDict()
        layers = _LAYERS | {"conv2d": partial(Conv2d, draw.has("channels_last"))}
        for name in layer_names(draw):
            can_fail = name == "last" and draw.has("retry", "retry_on_one_rank")
            mlp = partial(Mlp, draw, fault if can_fail else None)
            self.blocks[name] = layers.get(name, mlp)()
        if draw.has("unused"):
            self.unused = nn.Linear(3, 2)
        self.norm = nn.LayerNorm(WIDTH) if draw.has("layer_norm") else nn.Identity()
        is_tied = draw.has("tied_head")
        self.head = TiedHead(self.words.weight) if is_tied else nn.Linear(WIDTH, VOCABULARY)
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
