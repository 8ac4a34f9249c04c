"""Chooses prompts whose routing and greedy tokens stay far from ties."""

import random
import re
import string

import tokenizers
import torch
from transformers import LagunaForCausalLM

from golden.probe import Probe, run_target, top2_gap
from golden.weights import Draw
from laguna.files import Record, Tensors, load_values
from laguna.tokenizer import BOS, EOS, MASK, make_tokenizer

NEW_TOKENS = 32


def letter_tokenizer(vocab_size: int) -> tuple[tokenizers.Tokenizer, list[int]]:
    """Also returns the tokens of which any sequence survives decoding and encoding again."""
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    merges = [("\u0120", c) for c in string.ascii_letters]
    merges += [tuple(byte_level.pre_tokenize_str(chr(c))[0][0]) for c in range(0x430, 0x800)]
    tok = make_tokenizer(merges, vocab_size)
    stable = re.compile("\u0120?[A-Za-z]|[0-9.,:;()=+]")
    return tok, [i for i in range(vocab_size) if stable.fullmatch(tok.id_to_token(i))]


def settle_first_token(config: Record, weights: Tensors, draw: Draw) -> None:
    """BOS cannot be redrawn, so redraw the correction biases until it routes without a near-tie."""
    for attempt in range(200):
        if run_target(load_values(config, weights), [BOS])["route_margin"].min() > 5e-3:
            return
        for key in [k for k in weights if k.endswith("correction_bias")]:
            weights[key] = draw.normal(f"{key}/{attempt}", config["num_experts"], 0.15)
    raise RuntimeError("the first token stays near a tie; use another seed")


def pick_prompt(
    model: LagunaForCausalLM, pool: list[int], length: int, margin: float, rng: random.Random
) -> list[int]:
    """Redraw tokens until no routing decision is closer than `margin`."""
    ids = [BOS] + rng.choices(pool, k=length - 1)
    for _ in range(2000):
        close = (
            (run_target(model, ids)["route_margin"].amin(0)[1:] < margin)
            .nonzero()
            .flatten()
            .tolist()
        )
        if not close:
            return ids
        for position in close[: 1 + len(close) // 8]:
            ids[position + 1] = rng.choice(pool)
    raise RuntimeError("no prompt without near-ties; use another seed")


@torch.no_grad()
def pick_continuation(
    model: LagunaForCausalLM,
    prompt: list[int],
    pool: list[int],
    rng: random.Random,
    tries: int = 320,
) -> tuple[list[int], list[int]]:
    """Vary the prompt's last two tokens; keep the greedy run that is furthest from any tie."""
    tails = torch.tensor([rng.choices(pool, k=2) for _ in range(tries)])
    cache = model(torch.tensor([prompt[:-2]]), use_cache=True).past_key_values
    cache.batch_repeat_interleave(tries)
    step, made, score = tails, [], torch.full((tries,), 1e9)
    for n in range(NEW_TOKENS + 1):
        with Probe(model) as probe:
            logits = model(step, cache=cache, use_cache=True).logits[:, -1]
        route = torch.stack(probe.seen["route_margin"]).amin(0).view(tries, -1).amin(1)
        score = score.minimum(route)
        if n < NEW_TOKENS:
            score = score.minimum(top2_gap(logits) / 20)
            step = logits.argmax(-1, keepdim=True)
            made.append(step)
    runs = torch.cat(made, 1).tolist()
    usable = [
        i for i in range(tries) if not set(runs[i]) & {*EOS, MASK} and len(set(runs[i])) >= 20
    ]
    best = max(usable, key=lambda i: score[i])
    return prompt[:-2] + tails[best].tolist(), runs[best]
