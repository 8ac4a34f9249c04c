"""Builds a target's checkpoint, expected outputs and report."""

import copy
import random
from pathlib import Path

import torch
from torch import Tensor

from golden.probe import run_target, short, top2_gap
from golden.prompts import letter_tokenizer, pick_continuation, pick_prompt, settle_first_token
from golden.weights import Draw, target_weights
from laguna.config import generation_config, target_config
from laguna.files import (
    Record,
    Tensors,
    load_target,
    load_values,
    write_checkpoint,
    write_json,
    write_tensors,
)
from laguna.quantise import quantise_model
from laguna.tokenizer import write_tokenizer


def target_ablations(
    config: Record, weights: Tensors, ids: list[int], logits: Tensor
) -> dict[str, float]:
    """Largest logit change when one feature is wrong."""

    def rope(**change: float) -> Record:
        params = copy.deepcopy(config["rope_parameters"])
        params["full_attention"].update(change)
        return {"rope_parameters": params}

    full = config["rope_parameters"]["full_attention"]
    edits = {
        "attention_factor 1": rope(attention_factor=1.0),
        "yarn factor halved": rope(factor=full["factor"] / 2),
        "yarn factor 1": rope(factor=1.0),
        "beta_fast times 8": rope(beta_fast=full["beta_fast"] * 8),
        "other rotary width": rope(
            partial_rotary_factor=0.5 if full["partial_rotary_factor"] == 1 else 1.0
        ),
        "routed scale halved": {
            "moe_routed_scaling_factor": config["moe_routed_scaling_factor"] / 2
        },
    }
    if "sliding_attention" in config["layer_types"]:
        edits.update(
            {f"window {n:+d}": {"sliding_window": config["sliding_window"] + n} for n in (-1, 1)}
        )
    if config.get("moe_router_logit_softcapping"):
        edits["no softcap"] = {"moe_router_logit_softcapping": 0.0}
    fills = {
        "constant gate": ("g_proj", 0),
        "no correction bias": ("correction_bias", 0),
        "no shared expert": ("shared_expert.down", 0),
        "unit k_norm": ("k_norm", 1),
    }
    trials = {name: ({**config, **edit}, weights) for name, edit in edits.items()}
    trials.update(
        {
            name: (
                config,
                {k: torch.full_like(v, fill) if part in k else v for k, v in weights.items()},
            )
            for name, (part, fill) in fills.items()
        }
    )
    return {
        name: short((run_target(load_values(c, w), ids)["logits"] - logits).abs().max())
        for name, (c, w) in trials.items()
    }


def build_target(case: Record, root: Path, seed: int) -> tuple[Tensors, Tensors]:
    s, out = case["shape"], root / case["name"]
    label: str = case.get("weights") or case["name"]
    config, weights = target_config(s), target_weights(s, Draw(seed, label))
    settle_first_token(config, weights, Draw(seed, label))
    if "quant" in case:
        stored, weights, quant_config = quantise_model(weights, case["quant"])
        write_checkpoint(
            out, {**config, "quantization_config": quant_config}, stored, case.get("shards", 1)
        )
        model = load_values(config, weights)
    elif case.get("fused"):
        load_values(config, weights, torch.bfloat16).save_pretrained(
            out, save_original_format=False
        )
        model = load_target(out)
    else:
        write_checkpoint(out, config, weights, case.get("shards", 1))
        model = load_target(out)
    tok, pool = letter_tokenizer(s["vocab"])
    write_tokenizer(out, tok)
    sampling = generation_config(temperature=1.0, top_p=1.0, min_p=0.0, top_k=20)
    write_json(out / "generation_config.json", sampling)

    rng = random.Random(f"{seed}/{label}")
    prompt, greedy = pick_continuation(
        model, pick_prompt(model, pool, s["prompt"], 3e-3, rng), pool, rng
    )
    ids = prompt + greedy
    expected = run_target(model, ids)
    logits, peak = expected["logits"], expected.pop("shared_peak").max()
    # Decoding with a cache chose the tokens; one pass without a cache must agree.
    assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == greedy
    text = tok.decode(prompt[1:])
    assert tok.encode(text).ids == prompt
    expected.update(
        input_ids=torch.tensor(ids).int(),
        prompt_ids=torch.tensor(prompt).int(),
        greedy_ids=torch.tensor(greedy).int(),
        moe_layers=torch.arange(s["dense_layers"], len(s["layers"])).int(),
    )
    report = {
        "prompt_text": text,
        "greedy_ids": greedy,
        "logit_std": short(logits.std()),
        "min_route_margin": short(expected["route_margin"].min()),
        "min_greedy_margin": short(top2_gap(logits[len(prompt) - 1 : -1]).min()),
        "max_abs_hidden": short(expected["hidden_states"].abs().max()),
        "max_abs_shared_swiglu": short(peak),
        "logit_error_by_dtype": {},
    }
    for dtype in (torch.float64, torch.float16, torch.bfloat16):
        other = (
            run_target(copy.deepcopy(model).to(dtype), ids)
            if dtype == torch.float64
            else run_target(load_values(config, weights, dtype), ids)
        )
        rows = (other["logits"].double() - logits).abs().amax(-1)
        report["logit_error_by_dtype"][str(dtype).removeprefix("torch.")] = (
            {
                "max": short(rows.max()),
                "median_of_row_max": short(rows.median()),
                "changed_routings": int((other["experts"] != expected["experts"]).any(-1).sum()),
            }
            if rows.isfinite().all()
            else "not finite"
        )
    if "quant" not in case and not case.get("fused"):
        report["max_logit_change_when_wrong"] = target_ablations(config, weights, ids, logits)
    if "long_prompt" in case:
        long_ids = pick_prompt(model, pool, case["long_prompt"], 1e-4, rng)
        long = run_target(model, long_ids)
        rows = torch.tensor(
            sorted({*range(31, len(long_ids), 32), *range(len(long_ids) - 4, len(long_ids))})
        )
        expected.update(
            {
                "long.input_ids": torch.tensor(long_ids).int(),
                "long.positions": rows.int(),
                "long.logits": long["logits"][rows],
            }
        )
        report["long_min_route_margin"] = short(long["route_margin"].min())
    write_tensors(out / "expected.safetensors", expected)
    write_json(out / "report.json", report)
    return weights, expected
