"""The trained network: a Perceiver over a context's features, and a head that turns its output into LoRA factors."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, scaled_dot_product_attention, silu

# For one kind of target module: A as (..., layers, rank, inputs) and B as (..., layers, rank, outputs).
Factors = tuple[Tensor, Tensor]


@dataclass(frozen=True)
class Sizes:
    """Under the names of their settings."""

    latent_size: int
    n_latent_queries: int
    num_blocks: int
    attention_heads: int
    key_value_heads: int
    head_size: int


def lora_scale(rank: int) -> float:
    return 2 * rank**1.5


class Hypernetwork(nn.Module):
    def __init__(self, sizes: Sizes, features: int, layers: int, rank: int, shapes: list[tuple[int, int]]) -> None:
        """`shapes` are the inputs and outputs of each kind of target module."""
        super().__init__()
        width, self.grid = sizes.latent_size, (layers, len(shapes), rank)
        self.projection = _GatedMlp(features, width)
        self.reader = _Perceiver(sizes, sizes.n_latent_queries, sizes.num_blocks)
        self.writer = _Perceiver(sizes, layers * len(shapes) * rank, 1)
        self.norm_in, self.norm_out = nn.LayerNorm(width), nn.LayerNorm(width)
        self.up, self.down = _LayerwiseLinear(layers, width, 4 * width), _LayerwiseLinear(layers, 4 * width, width)
        self.heads: Any = nn.ModuleList(_FactorHead(layers, rank, width, *shape) for shape in shapes)

    def forward(self, features: Tensor, real: Tensor) -> list[Factors]:
        """From (contexts, tokens, features) and which tokens are real, each context's generated factors."""
        latents = self.reader(self.projection(features.to(self.norm_in.weight.dtype)), real)
        codes = self.writer(latents, None).unflatten(1, self.grid)  # (contexts, layers, kinds, rank, width)
        codes = normalize(codes + self.norm_out(self.down(silu(self.up(self.norm_in(codes))))), dim=-1)
        return [head(codes[:, :, kind]) for kind, head in enumerate(self.heads)]

    def with_shared(self, generated: list[Factors]) -> list[Factors]:
        """All contexts' factors, then the shared adapter's, as (layers, (contexts + 1) x rank, inputs or outputs)."""
        return [
            (
                torch.cat([a.transpose(0, 1).flatten(1, 2), head.shared_a], dim=1),
                torch.cat([b.transpose(0, 1).flatten(1, 2), head.shared_b], dim=1),
            )
            for (a, b), head in zip(generated, self.heads, strict=True)
        ]


def l1_terms(generated: list[Factors]) -> Tensor:
    """For each context, mean |A| + mean |B|, averaged over the kinds of module."""
    sizes = [a.float().abs().mean((1, 2, 3)) + b.float().abs().mean((1, 2, 3)) for a, b in generated]
    return torch.stack(sizes).mean(0)


class _Norm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.to(self.weight.dtype))


class _GatedMlp(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.gate, self.up = (nn.Linear(inputs, 4 * inputs, bias=False) for _ in range(2))
        self.down = nn.Linear(4 * inputs, outputs, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(silu(self.gate(x)) * self.up(x))


class _Block(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        width, self.head_size = sizes.latent_size, sizes.head_size
        self.query = nn.Linear(width, sizes.attention_heads * sizes.head_size, bias=False)
        self.key, self.value = (nn.Linear(width, sizes.key_value_heads * sizes.head_size, bias=False) for _ in range(2))
        self.output = nn.Linear(sizes.attention_heads * sizes.head_size, width, bias=False)
        self.mlp = _GatedMlp(width, width)
        self.norm_latents, self.norm_inputs, self.norm_attended = (_Norm(width) for _ in range(3))
        self.norm_before_mlp, self.norm_after_mlp = (_Norm(width) for _ in range(2))

    def forward(self, latents: Tensor, inputs: Tensor, real: Tensor | None) -> Tensor:
        inputs = self.norm_inputs(inputs)
        query, key, value = (
            projected.unflatten(-1, (-1, self.head_size)).transpose(1, 2)
            for projected in (self.query(self.norm_latents(latents)), self.key(inputs), self.value(inputs))
        )
        visible = None if real is None else real[:, None, None]
        attended = scaled_dot_product_attention(query, key, value, attn_mask=visible, enable_gqa=True)
        latents = latents + self.norm_attended(self.output(attended.transpose(1, 2).flatten(2)))
        return latents + self.norm_after_mlp(self.mlp(self.norm_before_mlp(latents)))


class _Perceiver(nn.Module):
    undecayed = ("queries",)

    def __init__(self, sizes: Sizes, queries: int, blocks: int) -> None:
        super().__init__()
        self.queries = nn.Parameter(torch.randn(queries, sizes.latent_size))
        self.blocks = nn.ModuleList(_Block(sizes) for _ in range(blocks))
        self.norm = _Norm(sizes.latent_size)

    def forward(self, inputs: Tensor, real: Tensor | None) -> Tensor:
        latents = self.queries.expand(len(inputs), -1, -1)
        for block in self.blocks:
            latents = block(latents, inputs, real)
        return self.norm(latents)


class _LayerwiseLinear(nn.Module):
    """Separate weights for each layer of the base model, drawn as nn.Linear draws its own."""

    undecayed = ("bias",)

    def __init__(self, layers: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(layers, inputs, outputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.bias = nn.Parameter(torch.zeros(layers, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("nlmri,lio->nlmro", x, self.weight) + self.bias[:, None, None]


class _FactorHead(nn.Module):
    """Both B factors start at zero, so that training starts from the base model."""

    undecayed = ("gain_a", "gain_b", "shared_a", "shared_b")

    def __init__(self, layers: int, rank: int, width: int, inputs: int, outputs: int) -> None:
        super().__init__()
        self.sides = [inputs, outputs]
        spread = 0.5 / (width + rank * (inputs + outputs)) ** 0.5
        self.weight = nn.Parameter(spread * torch.randn(layers, width, inputs + outputs))
        self.gain_a = nn.Parameter(torch.ones(layers, rank, 1))
        self.gain_b = nn.Parameter(torch.zeros(layers, rank, 1))
        self.shared_a = nn.Parameter(0.2 / (inputs * rank) ** 0.5 * torch.randn(layers, rank, inputs))
        self.shared_b = nn.Parameter(torch.zeros(layers, rank, outputs))

    def forward(self, codes: Tensor) -> Factors:
        a, b = torch.einsum("nlrd,ldo->nlro", codes, self.weight).split(self.sides, dim=-1)
        return a * self.gain_a, b * self.gain_b
