"""Single matrices in further storage formats, and the real models' rotary tables."""

from pathlib import Path

import torch
from transformers import LagunaConfig

from golden.cases import S_YARN, SMALL, XS_YARN
from golden.weights import Draw
from laguna.config import LAYER_TYPE, target_config
from laguna.files import Record, write_tensors
from laguna.quantise import quantise


def build_vectors(case: Record, root: Path, seed: int) -> None:
    from transformers.models.laguna.modeling_laguna import LagunaRotaryEmbedding

    out, draw, tensors = root / case["name"], Draw(seed, case["name"]), {}
    out.mkdir()
    for name, shape, g in (
        ("int4_asym_g32", (12, 96), dict(kind="int", bits=4, group=32, symmetric=False)),
        ("int8_asym_g32", (10, 96), dict(kind="int", bits=8, group=32, symmetric=False)),
        ("int8_channel", (12, 96), dict(kind="int", bits=8)),
        ("int4_g128", (12, 256), dict(kind="int", bits=4, group=128)),
        ("fp8_block", (136, 256), dict(kind="fp8")),
        ("nvfp4", (12, 96), dict(kind="nvfp4")),
    ):
        ramp = torch.linspace(0.2, 2, shape[0])[:, None] * torch.linspace(2, 0.2, shape[1])
        stored, value = quantise((draw.normal(name, shape, 0.05) * ramp).bfloat16(), g)
        tensors.update({f"{name}.{k}": v for k, v in {**stored, "dequantised": value}.items()})
    positions = torch.tensor([0, 1, 511, 512, 8191, 8192, 65537, 262143, 1048575])
    tensors["rope.positions"] = positions.int()
    for name, yarn, kind in (
        ("xs_full", XS_YARN, "F"),
        ("s_full", S_YARN, "F"),
        ("sliding", S_YARN, "S"),
    ):
        rotary = LagunaRotaryEmbedding(
            LagunaConfig(**target_config({**SMALL, "head_dim": 128, "yarn": yarn}))
        )
        inv_freq = getattr(rotary, LAYER_TYPE[kind] + "_inv_freq")
        cos, sin = (
            t[0, :, : len(inv_freq)]
            for t in rotary(torch.zeros(1), positions[None], LAYER_TYPE[kind])
        )
        tensors.update(
            {f"rope.{name}.inv_freq": inv_freq, f"rope.{name}.cos": cos, f"rope.{name}.sin": sin}
        )
    write_tensors(out / "expected.safetensors", tensors)
