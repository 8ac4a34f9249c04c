"""Trains the target: transformers' Laguna, with faster experts and attention for a CPU."""

import math
import random
from pathlib import Path
from types import MethodType
from typing import Any

import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, LagunaConfig, LagunaForCausalLM

from builtin.corpus import conversation
from builtin.encoding import Sample, copying_drill, encode
from builtin.optimiser import train
from laguna.config import target_config
from laguna.files import Record

SHAPE: Record = dict(
    vocab=2048,
    hidden=128,
    head_dim=32,
    kv_heads=2,
    heads=dict(F=2, S=4),
    layers="SSFSSF",
    dense_layers=1,
    dense_ff=192,
    experts=32,
    top_k=4,
    expert_ff=32,
    shared_ff=32,
    window=128,
    yarn=dict(
        factor=16.0,
        original_max_position_embeddings=8192,
        beta_slow=1.0,
        beta_fast=32.0,
        partial_rotary_factor=0.5,
    ),
)
TOKENS_PER_STEP = 1800
ADAM_RATES = {
    "embed_tokens": 0.015,
    "norm": 0.006,
    "g_proj": 0.002,
    "mlp.gate.": 0.001,
    "mlp.experts": 0.002,
}
DRILL_STEPS = 200
HEAD_SCALE = 0.125
BALANCING_RATE = 0.01


def sorted_experts(experts: torch.nn.Module, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    """Replaces transformers' loop, whose backward pass fills a whole gradient per expert."""
    order = chosen.flatten().argsort(stable=True)
    rows = order // chosen.shape[1]
    experts.load = chosen.flatten().bincount(minlength=experts.num_experts)

    def multiply(inputs: Tensor, matrices: Tensor) -> Tensor:
        parts = inputs.split(experts.load.tolist())
        return torch.cat([F.linear(*pair) for pair in zip(parts, matrices.unbind(), strict=True)])

    gate, up = multiply(x.index_select(0, rows), experts.gate_up_proj).chunk(2, -1)
    product = F.silu(gate) * up * weights.flatten()[order, None]
    return torch.zeros_like(x).index_add_(0, rows, multiply(product, experts.down_proj))


def packed_attention(
    _: torch.nn.Module, q: Tensor, k: Tensor, v: Tensor, masks: list[Tensor], **options: Any
) -> tuple[Tensor, None]:
    """Attention for conversations laid end to end, with a mask each, so that none is padded."""
    parts = (t.split([len(mask) for mask in masks], 2) for t in (q, k, v))
    outputs = [
        F.scaled_dot_product_attention(*part, scale=options["scaling"], enable_gqa=True)
        for part in zip(*parts, masks, strict=True)
    ]
    return torch.cat([output.transpose(1, 2) for output in outputs], 1), None


def new_model() -> LagunaForCausalLM:
    torch.manual_seed(1)
    AttentionInterface.register("packed", packed_attention)
    config = LagunaConfig(**target_config(SHAPE), attn_implementation="packed")
    model = LagunaForCausalLM(config).float()
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            weight.data.normal_(std=0.4)
        elif weight.ndim > 1:
            quiet = any(part in name for part in ("o_proj", "down_proj"))
            weight.data.normal_(std=(0.1 if quiet else 0.7) / math.sqrt(weight.shape[-1]))
    for layer in model.model.layers[SHAPE["dense_layers"] :]:
        layer.mlp.experts.forward = MethodType(sorted_experts, layer.mlp.experts)
    return model


def geometry(rng: random.Random, sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    """Positions, and the additive masks of full and of sliding layers.

    Agents send system prompts far longer than a CPU can train on. So half of them are stretched:
    their first part is moved up to 30,000 positions away, and counts in the softmax as if it
    filled that gap.
    """
    positions, repeats = torch.arange(len(sample.ids)), torch.zeros(len(sample.ids))
    far = sample.system[: len(sample.system) * 2 // 3]
    if far and rng.random() < 0.5:
        gap = int(30 * 1000 ** rng.random())
        positions[far.stop :] += gap
        repeats[far.start : far.stop] = math.log(1 + gap / len(far))
    age = positions[:, None] - positions
    full = torch.where(age >= 0, repeats, -math.inf)
    return positions, full, torch.where((age >= 0) & (age < SHAPE["window"]), 0.0, -math.inf)


def run_batch(
    model: LagunaForCausalLM,
    tokenizer: tokenizers.Tokenizer,
    rng: random.Random,
    tokens: int,
    drill_share: float = 0.0,
) -> tuple[list[Sample], Tensor]:
    """Fresh samples of at least `tokens` in all, and their final states, end to end."""
    samples = []
    while tokens > 0:
        is_drill = rng.random() < drill_share
        samples.append(
            copying_drill(tokenizer, rng) if is_drill else encode(tokenizer, conversation(rng))
        )
        tokens -= len(samples[-1].ids)
    positions, full, sliding = zip(*(geometry(rng, sample) for sample in samples), strict=True)
    output = model.model(
        torch.cat([sample.ids for sample in samples])[None],
        attention_mask={"full_attention": full, "sliding_attention": sliding},
        position_ids=torch.cat(positions)[None],
        use_cache=False,
    )
    return samples, output.last_hidden_state[0]


def train_target(tokenizer: tokenizers.Tokenizer, steps: int, work: Path) -> LagunaForCausalLM:
    model = new_model()
    # Training ties the head to the embedding, so that copying one token teaches copying all.
    model.lm_head.requires_grad_(False)
    embedding = model.model.embed_tokens.weight

    def backward(step: int, share: float) -> float:
        rng = random.Random(f"target/{step}")
        drill_share = 1.0 if step < DRILL_STEPS else 0.25 * share
        samples, hidden = run_batch(model, tokenizer, rng, TOKENS_PER_STEP, drill_share)
        ids = torch.cat([sample.ids for sample in samples])
        wanted = torch.cat([sample.generated for sample in samples]).nonzero()[:, 0]
        logits = F.linear(hidden.index_select(0, wanted - 1), embedding * HEAD_SCALE)
        loss = F.cross_entropy(logits, ids[wanted])
        loss.backward()
        # The correction bias balances the experts, without a term in the loss.
        for layer in model.model.layers[SHAPE["dense_layers"] :]:
            load = layer.mlp.experts.load.float()
            shortfall = (1 - load / load.mean()).clamp(min=-1)
            layer.mlp.gate.e_score_correction_bias.data += BALANCING_RATE * share * shortfall
        return loss.item()

    train(dict(model.named_parameters()), ADAM_RATES, steps, backward, work / "target.pt")
    model.lm_head.weight.data = embedding.detach() * HEAD_SCALE
    return model
