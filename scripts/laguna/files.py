"""Writes checkpoints in the published layout, and loads them with transformers."""

import copy
import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import LagunaForCausalLM

# A JSON object: a config, a report, or the description of a shape.
Record = dict[str, Any]
Tensors = dict[str, Tensor]


def write_json(path: Path, value: Record) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def write_tensors(path: Path, tensors: Tensors) -> None:
    save_file(
        {k: v.detach().contiguous().clone() for k, v in tensors.items()},
        path,
        metadata={"format": "pt"},
    )


def write_checkpoint(out: Path, config: Record, tensors: Tensors, shards: int = 1) -> None:
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / "config.json", config)
    if shards == 1:
        return write_tensors(out / "model.safetensors", tensors)
    # Cut by size alone, so that a layer, or even one module's tensors, can span two files.
    total, done, files = sum(t.nbytes for t in tensors.values()), 0, {}
    for key, tensor in tensors.items():
        files[key] = f"model-{done * shards // total + 1:05d}-of-{shards:05d}.safetensors"
        done += tensor.nbytes
    for file in set(files.values()):
        write_tensors(out / file, {k: t for k, t in tensors.items() if files[k] == file})
    write_json(
        out / "model.safetensors.index.json",
        {"metadata": {"total_size": total}, "weight_map": dict(sorted(files.items()))},
    )


def load_target(path: Path | str, dtype: torch.dtype = torch.float32) -> LagunaForCausalLM:
    model, info = LagunaForCausalLM.from_pretrained(
        path,
        dtype=dtype,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(info.values()), info
    return model.eval()


def load_values(
    config: Record, weights: Tensors, dtype: torch.dtype = torch.float32
) -> LagunaForCausalLM:
    with tempfile.TemporaryDirectory() as tmp:
        write_checkpoint(Path(tmp), config, weights)
        return copy.deepcopy(load_target(tmp, dtype))
