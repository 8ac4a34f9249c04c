"""Random weights for targets and drafters."""

import math
import zlib

import numpy as np
import torch
from torch import Tensor

from laguna.drafter import drafter_shapes
from laguna.files import Record, Tensors


class Draw:
    """Random BF16 tensors, each seeded by its own name."""

    def __init__(self, seed: int, label: str) -> None:
        self.prefix = f"{seed}/{label}/"

    def rng(self, name: str) -> np.random.Generator:
        return np.random.default_rng(zlib.crc32((self.prefix + name).encode()))

    def normal(self, name: str, shape: int | tuple[int, int], std: float) -> Tensor:
        return torch.from_numpy(self.rng(name).standard_normal(shape) * std).float()

    def matrix(self, name: str, rows: int, cols: int, gain: float = 1.0) -> Tensor:
        return self.normal(name, (rows, cols), gain / math.sqrt(cols)).bfloat16()

    def norm(self, name: str, size: int, low: float = 0.5) -> Tensor:
        return torch.from_numpy(self.rng(name).uniform(low, low + 1, size)).bfloat16()


def target_weights(s: Record, draw: Draw) -> Tensors:
    h, d, w = s["hidden"], s["head_dim"], {}

    def linear(name: str, rows: int, cols: int, gain: float = 1.0) -> None:
        w[name + ".weight"] = draw.matrix(name, rows, cols, gain)

    def mlp(prefix: str, width: int, gain: float) -> None:
        linear(prefix + ".gate_proj", width, h, gain)
        linear(prefix + ".up_proj", width, h, gain)
        linear(prefix + ".down_proj", h, width)

    linear("model.embed_tokens", s["vocab"], h, math.sqrt(h))
    for i, kind in enumerate(s["layers"]):
        p, heads = f"model.layers.{i}", s["heads"][kind]
        for name in ("input_layernorm", "post_attention_layernorm"):
            w[f"{p}.{name}.weight"] = draw.norm(f"{p}.{name}", h)
        for name in ("q_norm", "k_norm"):
            w[f"{p}.self_attn.{name}.weight"] = draw.norm(f"{p}.{name}", d, 0.7)
        linear(p + ".self_attn.q_proj", heads * d, h)
        linear(p + ".self_attn.k_proj", s["kv_heads"] * d, h)
        linear(p + ".self_attn.v_proj", s["kv_heads"] * d, h)
        linear(
            p + ".self_attn.g_proj", heads * (d if s.get("gating") == "per-element" else 1), h, 1.5
        )
        linear(p + ".self_attn.o_proj", h, heads * d)
        gain = s.get("last_mlp_gain", 1.0) if i == len(s["layers"]) - 1 else 1.0
        if i < s["dense_layers"]:
            mlp(p + ".mlp", s["dense_ff"], gain)
            continue
        linear(p + ".mlp.gate", s["experts"], h, 1.5)
        w[p + ".mlp.experts.e_score_correction_bias"] = draw.normal(p + ".bias", s["experts"], 0.15)
        mlp(p + ".mlp.shared_expert", s["shared_ff"], gain)
        for e in range(s["experts"]):
            mlp(f"{p}.mlp.experts.{e}", s["expert_ff"], gain)
    w["model.norm.weight"] = draw.norm("model.norm", h)
    linear("lm_head", s["vocab"], h, 2.0)
    return w


def drafter_weights(s: Record, d: Record, draw: Draw) -> Tensors:
    norms, matrices = drafter_shapes(s, d)
    return {
        **{k + ".weight": draw.norm(k, v, 0.7) for k, v in norms.items()},
        **{k + ".weight": draw.matrix(k, *v) for k, v in matrices.items()},
    }
