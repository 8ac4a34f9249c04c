"""Trains the drafter to predict the next 15 tokens of the corpus from the target's states."""

import math
import random
from pathlib import Path

import tokenizers
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import LagunaForCausalLM

from builtin.encoding import Sample
from builtin.optimiser import train
from builtin.target import SHAPE, run_batch
from laguna.drafter import drafter_logits, drafter_shapes
from laguna.files import Record, Tensors

DRAFTER: Record = dict(
    taps=[2, 5], heads=4, kv_heads=2, ff=256, window=128, theta=10000.0, block=16
)
TOKENS_PER_STEP = 900
BLOCKS_PER_CONVERSATION = 14
ADAM_RATES = {"norm": 0.006, "g_proj": 0.002}
# A draft counts only if all before it are accepted, so later ones weigh less.
DRAFT_WEIGHTS = 0.88 ** torch.arange(DRAFTER["block"] - 1)


def new_weights() -> Tensors:
    torch.manual_seed(2)
    norms, matrices = drafter_shapes(SHAPE, DRAFTER)
    weights = {name: torch.ones(size) for name, size in norms.items()}
    weights |= {
        name: torch.randn(size) * 0.5 / math.sqrt(size[1]) for name, size in matrices.items()
    }
    return {f"{name}.weight": weight.requires_grad_() for name, weight in weights.items()}


def draw_blocks(rng: random.Random, sample: Sample) -> tuple[Tensor, Tensor, Tensor]:
    """Anchors within replies, the tokens after each, and those tokens' weights in the loss."""
    candidates = (sample.generated[:-1] & sample.generated[1:]).nonzero()[:, 0].tolist()
    anchors = torch.tensor(rng.sample(candidates, min(len(candidates), BLOCKS_PER_CONVERSATION)))
    drafted = anchors[:, None] + torch.arange(1, DRAFTER["block"])
    ids, generated = (F.pad(part, (0, DRAFTER["block"]))[drafted] for part in sample[:2])
    return anchors, ids, generated.cumprod(1) * DRAFT_WEIGHTS


def train_drafter(
    target: LagunaForCausalLM, tokenizer: tokenizers.Tokenizer, steps: int, work: Path
) -> Tensors:
    weights, body = new_weights(), target.requires_grad_(False).model
    embed, head = body.embed_tokens.weight, target.lm_head.weight
    states: list[Tensor] = []
    hooks = [
        module.register_forward_hook(lambda _module, _inputs, output: states.append(output[0]))
        for module in (body.embed_tokens, *body.layers)
    ]

    def backward(step: int, _share: float) -> float:
        rng, total = random.Random(f"drafter/{step}"), 0.0
        states.clear()
        samples, _ = run_batch(target, tokenizer, rng, TOKENS_PER_STEP)
        each = torch.stack(states).split([len(sample.ids) for sample in samples], 1)
        for sample, own_states in zip(samples, each, strict=True):
            anchors, wanted, counts = draw_blocks(rng, sample)
            logits = drafter_logits(weights, DRAFTER, embed, head, own_states, sample.ids, anchors)
            # The anchor's own row drafts nothing.
            wanted, counts = F.pad(wanted, (1, 0)).flatten(), F.pad(counts, (1, 0)).flatten()
            losses = F.cross_entropy(logits.flatten(0, 1), wanted, reduction="none")
            loss = losses @ counts / counts.sum() / len(samples)
            loss.backward()
            total += loss.item()
        return total

    train(weights, ADAM_RATES, steps, backward, work / "drafter.pt")
    for hook in hooks:
        hook.remove()
    return weights
