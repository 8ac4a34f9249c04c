#!/usr/bin/env python3
"""Build a tiny Granite mixture of experts with random weights, and what transformers computes.

pip install torch transformers
scripts/make_granite_golden.py tests/data/golden/granite
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file

PROMPT_TOKENS, NEW_TOKENS = 40, 32
# Seeds are tried until no choice of an expert or a token is closer than these, in logits.
ROUTE_MARGIN, TOKEN_MARGIN = 5e-3, 2e-2

# The multipliers are the real model's, but for attention's, which is as far from the usual.
CONFIG = transformers.GraniteMoeConfig(
    vocab_size=387,
    hidden_size=64,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_local_experts=6,
    num_experts_per_tok=3,
    max_position_embeddings=1024,
    rope_theta=1_500_000.0,
    tie_word_embeddings=True,
    embedding_multiplier=12.0,
    attention_multiplier=0.03,
    residual_multiplier=0.22,
    logits_scaling=6.0,
)


def random_model() -> Any:
    """In float32, with weights that bfloat16 holds. Each layer outweighs the embedding."""
    model = transformers.GraniteMoeForCausalLM(CONFIG).eval()
    spreads = {"embed_tokens": 1.5, "q_proj": 0.5, "k_proj": 0.5, "o_proj": 20.0, "down_proj": 40.0}
    for name, weight in model.named_parameters():
        spread = next((spread for part, spread in spreads.items() if part in name), 0.15)
        values = (
            1 + 0.2 * torch.randn_like(weight)
            if weight.ndim == 1
            else spread * torch.randn_like(weight)
        )
        weight.copy_(values.bfloat16())
    return model


def expected_of(model: Any) -> dict[str, Any] | None:
    """None if a choice is too close."""
    ids = torch.randint(CONFIG.vocab_size, (1, PROMPT_TOKENS))
    for _ in range(NEW_TOKENS):
        ids = torch.cat([ids, model(ids).logits[:, -1:].argmax(-1)], dim=1)

    states: list[Any] = []
    scores: list[Any] = []
    for layer in model.model.layers:
        layer.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))
        layer.block_sparse_moe.router.register_forward_pre_hook(
            lambda router, inputs: scores.append(inputs[0].flatten(end_dim=-2) @ router.weight.T)
        )
    model.model.norm.register_forward_pre_hook(lambda _, inputs: states.append(inputs[0][0]))
    logits = model(ids).logits[0]

    ranked = torch.stack(scores).topk(CONFIG.num_experts_per_tok + 1)
    best = logits[PROMPT_TOKENS - 1 :].topk(2).values
    route_margin = (ranked.values[..., -2] - ranked.values[..., -1]).min()
    if route_margin < ROUTE_MARGIN or (best[:, 0] - best[:, 1]).min() < TOKEN_MARGIN:
        return None
    return {
        "input_ids": ids[0].int(),
        "prompt_ids": ids[0, :PROMPT_TOKENS].int(),
        "greedy_ids": ids[0, PROMPT_TOKENS:].int(),
        "logits": logits,
        "hidden_states": torch.stack(states),
        "experts": ranked.indices[..., :-1].sort().values.int(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    out = parser.parse_args().out
    torch.set_grad_enabled(False)
    for seed in range(100):
        torch.manual_seed(seed)
        model = random_model()
        if expected := expected_of(model):
            model.bfloat16().save_pretrained(out)
            save_file(expected, out / "expected.safetensors")
            return print(f"seed {seed}: {expected['greedy_ids'].tolist()}")
    raise SystemExit("every seed has a near tie")


if __name__ == "__main__":
    main()
