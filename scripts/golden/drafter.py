"""Builds a drafter's checkpoint, expected outputs and report."""

import random
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from golden.probe import short, top2_gap
from golden.references import mlx_drafter, vllm_drafter
from golden.weights import Draw, drafter_weights
from laguna.config import drafter_config
from laguna.drafter import drafter_logits
from laguna.files import Record, Tensors, write_checkpoint, write_json, write_tensors
from laguna.tokenizer import MASK


def fit_drafter(
    weights: Tensors,
    d: Record,
    inputs: tuple[Tensor, Tensor, Tensor, Tensor],
    anchors: Tensor,
    rng: random.Random,
) -> Tensors:
    """Teach the drafter the greedy continuation, with one planted mistake per anchor."""
    embed, _, _, ids = inputs
    block, plan, at = d["block"], {}, int(anchors[0])
    for n in d["accept"]:
        plan[at], at = n, at + n + 1
    labels = torch.full((len(anchors), block), -100)
    for row, anchor in zip(labels, anchors.tolist(), strict=True):
        good = plan.get(anchor, rng.randrange(9))
        # One more correct token follows the mistake: a verifier must not accept it.
        truth = ids[anchor + 1 : anchor + min(block, good + 3)]
        row[1 : 1 + len(truth)] = truth
        if good < len(truth):
            row[good + 1] = 70 + (truth[good] + rng.randrange(1, 200) - 70) % (len(embed) - 70)
    w = {k: v.float().requires_grad_(v.ndim == 2) for k, v in weights.items()}
    optimiser = torch.optim.Adam([v for v in w.values() if v.requires_grad], lr=3e-3)
    for _ in range(400):
        logits, wanted = drafter_logits(w, d, *inputs, anchors)[labels >= 0], labels[labels >= 0]
        if (logits.argmax(-1) == wanted).all() and top2_gap(logits).min() > 0.5:
            return {k: v.detach().bfloat16() for k, v in w.items()}
        optimiser.zero_grad()
        F.cross_entropy(logits, wanted).backward()
        optimiser.step()
    raise RuntimeError("the drafter did not fit; use another seed")


def build_drafter(case: Record, root: Path, seed: int, target: Tensors, expected: Tensors) -> None:
    s, d = case["shape"], case["drafter"]
    out, block, window = root / d["name"], d["block"], d["window"]
    embed, head = target["model.embed_tokens.weight"].float(), target["lm_head.weight"].float()
    ids, states, start = expected["input_ids"].long(), expected["hidden_states"], s["prompt"]
    inputs, anchors = (embed, head, states, ids), torch.arange(start, len(ids) - 1)
    weights = fit_drafter(
        drafter_weights(s, d, Draw(seed, d["name"])),
        d,
        inputs,
        anchors,
        random.Random(f"{seed}/{d['name']}"),
    )
    write_checkpoint(out, drafter_config(s, d), weights)

    vllm, mlx = vllm_drafter(out, embed, head), mlx_drafter(out, embed, head)
    captures = torch.cat([states[t + 1] for t in d["taps"]], -1)

    def at(n: int) -> tuple[Tensor, Tensor]:
        return captures[:n], F.pad(ids[n : n + 1], (0, block - 1), value=MASK)

    lengths = sorted(
        {
            1,
            7,
            window - block,
            window - block + 1,
            window - 1,
            window,
            window + 1,
            start,
            start + 19,
        }
    )
    lengths = [n for n in lengths if n > 0]
    logits = torch.stack([vllm(*at(n))[0] for n in lengths])
    second, fixed, shipped = (
        torch.stack([mlx(*at(n), *edits) for n in lengths])
        for edits in ((True, True), (True, False), (False, False))
    )
    spec = torch.stack([vllm(*at(n))[0][1:] for n in anchors.tolist()])
    drafts = spec.argmax(-1)
    result = {
        "input_ids": ids.int(),
        "context_lengths": torch.tensor(lengths).int(),
        "logits": logits,
        "block_ids": torch.stack([at(n)[1] for n in lengths]).int(),
        "context": vllm(captures, at(0)[1])[1],
        "spec.anchors": anchors.int(),
        "spec.draft_ids": drafts.int(),
        "spec.margin": top2_gap(spec),
    }
    report = {
        "target": case["name"],
        "context_lengths": lengths,
        "logit_std": short(logits.std()),
        "accepted": {},
    }
    for k in (block - 1, 7, 3):
        anchor, trace = start, []
        while anchor < len(ids) - 1:
            truth = ids[anchor + 1 : anchor + 1 + k]
            trace.append(int((drafts[anchor - start, : len(truth)] == truth).cumprod(0).sum()))
            anchor += trace[-1] + 1
        result[f"spec.accepted_k{k}"], report["accepted"][f"k={k}"] = (
            torch.tensor(trace).int(),
            trace,
        )
    assert report["accepted"][f"k={block - 1}"] == d["accept"]

    def distance(other: Tensor) -> float:
        return short((other - logits).abs().max())

    def own(wrong: str = "") -> float:
        return distance(
            drafter_logits(
                {k: v.float() for k, v in weights.items()}, d, *inputs, torch.tensor(lengths), wrong
            )
        )

    report["max_logit_difference_from"] = {
        "mlx-vlm with context norm and moving window": distance(second),
        "the fitting model": own(),
        "mlx-vlm with context norm only": distance(fixed),
        "mlx-vlm as shipped": distance(shipped),
    }
    assert distance(second) < 1e-3 and own() < 1e-3, report
    report["max_logit_change_when_wrong"] = {
        wrong: own(wrong)
        for wrong in (
            "captures one layer early",
            "no capture norms",
            "context skips input norm",
            "window +1",
            "block not causal",
            "block positions +1",
            "theta / 50",
        )
    }
    write_tensors(out / "expected.safetensors", result)
    write_json(out / "report.json", report)
