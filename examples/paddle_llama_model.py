"""A LLaMA in plain Paddle, for one device, with PaddleNLP's names, shapes and way of calling."""

from dataclasses import dataclass

import paddle
from paddle import Tensor, nn
from paddle.nn import functional


@dataclass(frozen=True)
class LlamaConfig:
    vocab_size: int = 256
    hidden_size: int = 96
    intermediate_size: int = 256
    num_hidden_layers: int = 2
    num_attention_heads: int = 4
    num_key_value_heads: int = 2
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    initializer_range: float = 0.02
    tie_word_embeddings: bool = False
    # With any, each layer has a mixture of experts.
    num_experts: int = 0
    num_experts_per_tok: int = 2


def normal(config: LlamaConfig) -> paddle.ParamAttr:
    return paddle.ParamAttr(initializer=nn.initializer.Normal(std=config.initializer_range))


def linear(config: LlamaConfig, inputs: int, outputs: int) -> nn.Linear:
    return nn.Linear(inputs, outputs, normal(config), bias_attr=False)


class RMSNorm(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        ones = nn.initializer.Constant(1.0)
        self.weight = self.create_parameter([config.hidden_size], default_initializer=ones)
        self.eps = config.rms_norm_eps

    def forward(self, states: Tensor) -> Tensor:
        wide = states if states.dtype == paddle.float64 else states.astype("float32")
        scale = paddle.rsqrt((wide * wide).mean(-1, keepdim=True) + self.eps)
        return (wide * scale).astype(states.dtype) * self.weight


class Attend(nn.Layer):
    """All that looks at positions or across tokens. Shapes are [batch, tokens, heads, width]."""

    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.theta = config.rope_theta

    def forward(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        _, tokens, heads, width = query.shape
        rates = self.theta ** -(paddle.arange(0, width, 2, dtype="float32") / width)
        angles = paddle.outer(paddle.arange(tokens, dtype="float32"), rates).tile([1, 2])
        cos, sin = (
            table.astype(query.dtype).unsqueeze(1) for table in (angles.cos(), angles.sin())
        )

        def rotated(states: Tensor) -> Tensor:
            first, second = states.chunk(2, axis=-1)
            return states * cos + paddle.concat([-second, first], axis=-1) * sin

        key, value = (
            tensor.repeat_interleave(heads // key.shape[2], 2) for tensor in (rotated(key), value)
        )
        query, key, value = (
            tensor.transpose([0, 2, 1, 3]) for tensor in (rotated(query), key, value)
        )
        future = paddle.full([tokens, tokens], float("-inf"), query.dtype).triu(1)
        scores = query @ key.mT * width**-0.5 + future
        return (functional.softmax(scores) @ value).transpose([0, 2, 1, 3])


class Attention(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        hidden = config.hidden_size
        self.head_dim = hidden // config.num_attention_heads
        self.q_proj = linear(config, hidden, hidden)
        self.k_proj = linear(config, hidden, config.num_key_value_heads * self.head_dim)
        self.v_proj = linear(config, hidden, config.num_key_value_heads * self.head_dim)
        self.attend = Attend(config)
        self.o_proj = linear(config, hidden, hidden)

    def forward(self, states: Tensor) -> Tensor:
        projections = (self.q_proj, self.k_proj, self.v_proj)
        heads = (
            projection(states).reshape([0, 0, -1, self.head_dim]) for projection in projections
        )
        output: Tensor = self.o_proj(self.attend(*heads).flatten(2))
        return output


class MLP(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.gate_proj = linear(config, config.hidden_size, config.intermediate_size)
        self.up_proj = linear(config, config.hidden_size, config.intermediate_size)
        self.down_proj = linear(config, config.intermediate_size, config.hidden_size)

    def forward(self, states: Tensor) -> Tensor:
        hidden = functional.silu(self.gate_proj(states)) * self.up_proj(states)
        output: Tensor = self.down_proj(hidden)
        return output


class Experts(nn.LayerList):
    def forward(self, states: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Of shapes [tokens, width], [tokens, choices] and [tokens, choices]."""
        output = paddle.zeros_like(states)
        for number, expert in enumerate(self):
            if len(places := (chosen == number).nonzero()):
                rows = expert(states.gather(places[:, 0])) * weights.gather_nd(places).unsqueeze(1)
                output = output.index_add(places[:, 0], 0, rows)
        return output


class Mixture(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.choices = config.num_experts_per_tok
        self.gate = linear(config, config.hidden_size, config.num_experts)
        self.experts = Experts([MLP(config) for _ in range(config.num_experts)])

    def forward(self, states: Tensor) -> Tensor:
        rows = states.flatten(0, 1)
        scores, chosen = self.gate(rows).topk(self.choices)
        output: Tensor = self.experts(rows, chosen, functional.softmax(scores))
        return output.reshape(states.shape)


class DecoderLayer(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.self_attn = Attention(config)
        self.mlp = Mixture(config) if config.num_experts else MLP(config)
        self.input_layernorm = RMSNorm(config)
        self.post_attention_layernorm = RMSNorm(config)

    def forward(self, states: Tensor) -> Tensor:
        states = states + self.self_attn(self.input_layernorm(states))
        output: Tensor = states + self.mlp(self.post_attention_layernorm(states))
        return output


class LlamaModel(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        sizes = config.vocab_size, config.hidden_size
        self.embed_tokens = nn.Embedding(*sizes, weight_attr=normal(config))
        self.layers = nn.LayerList([DecoderLayer(config) for _ in range(config.num_hidden_layers)])
        self.norm = RMSNorm(config)

    def forward(self, input_ids: Tensor) -> Tensor:
        states = self.embed_tokens(input_ids)
        for layer in self.layers:
            states = layer(states)
        output: Tensor = self.norm(states)
        return output


class TiedHead(nn.Layer):
    def __init__(self, embedding: nn.Embedding) -> None:
        super().__init__()
        self.weight = embedding.weight

    def forward(self, states: Tensor) -> Tensor:
        logits: Tensor = states @ self.weight.T
        return logits


class Criterion(nn.Layer):
    def forward(self, logits: Tensor, labels: Tensor) -> Tensor:
        # Paddle's own mean would count the labels of -100 too.
        total = functional.cross_entropy(logits, labels, reduction="sum")
        return total / (labels != -100).sum().clip(min=1).astype(total.dtype)


class LlamaForCausalLM(nn.Layer):
    def __init__(self, config: LlamaConfig) -> None:
        super().__init__()
        self.config = config
        self.llama = LlamaModel(config)
        self.lm_head = (
            TiedHead(self.llama.embed_tokens)
            if config.tie_word_embeddings
            else linear(config, config.hidden_size, config.vocab_size)
        )
        self.criterion = Criterion()

    def forward(
        self, input_ids: Tensor, labels: Tensor | None = None
    ) -> Tensor | tuple[Tensor, Tensor]:
        """The logits, after the loss if there are labels: each position's next token, or -100."""
        logits: Tensor = self.lm_head(self.llama(input_ids))
        return logits if labels is None else (self.criterion(logits, labels), logits)
