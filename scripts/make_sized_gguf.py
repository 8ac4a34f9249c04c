#!/usr/bin/env python3
"""Write a Laguna XS 2.1 GGUF of the real dimensions and Q4_K_M's types, with random weights.

    pip install gguf numpy
    scripts/make_sized_gguf.py OUT.gguf [LAYERS]    # 8 layers are 3.9 GB, and all 40 are 20 GB

Both laguna-rt and llama.cpp load it, so it compares their speed on the shapes that users run. Its
text is noise.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

TOKENIZER = Path(__file__).resolve().parents[1] / "tests/data/golden/s-bf16/tokenizer.json"
LAYERS, VOCAB, HIDDEN, DENSE, EXPERTS, WIDTH, KV_HEADS, HEAD = (
    40,
    100352,
    2048,
    8192,
    256,
    512,
    8,
    128,
)


class Tensor(NamedTuple):
    name: str
    shape: tuple[int, ...]
    kind: Type


def blocks(random: Any, tensor: Tensor, spread: float) -> Any:
    """Random codes under scales that centre the weights and give them about this spread."""
    size = gguf.GGML_QUANT_SIZES[tensor.kind][1]
    count = math.prod(tensor.shape) // 256
    data = np.frombuffer(random.bytes(count * size), np.uint8).reshape(count, size).copy()
    if tensor.kind == Type.Q4_K:
        step = spread / 4.6 / 32
        data[:, :4] = np.array([step, 7.5 * step], np.float16).view(np.uint8)
        data[:, 4:16] = [0xA0] * 8 + [0] * 4  # Every six-bit scale and minimum is 32.
    else:
        data[:, 192:208] = 32
        data[:, 208:] = np.array([spread / 18.5 / 32], np.float16).view(np.uint8)
    return data.reshape(*tensor.shape[:-1], -1)


def values(random: Any, tensor: Tensor) -> Any:
    # A large embedding keeps tokens apart, so that they choose different experts.
    spread = 4.0 if tensor.name.startswith("token_embd") else tensor.shape[-1] ** -0.5
    if tensor.kind != Type.F32:
        return blocks(random, tensor, spread)
    if len(tensor.shape) == 2:
        return random.normal(0, spread, tensor.shape).astype(np.float32)
    return np.full(tensor.shape, 0 if tensor.name.endswith("bias") else 1, np.float32)


def tensors(heads: list[int]) -> list[Tensor]:
    listed = [
        Tensor("token_embd.weight", (VOCAB, HIDDEN), Type.Q4_K),
        Tensor("output.weight", (VOCAB, HIDDEN), Type.Q6_K),
        Tensor("output_norm.weight", (HIDDEN,), Type.F32),
    ]
    for layer, count in enumerate(heads):
        wide = Type.Q6_K if layer % 2 else Type.Q4_K
        parts: dict[str, tuple[tuple[int, ...], Type]] = {
            "attn_norm": ((HIDDEN,), Type.F32),
            "ffn_norm": ((HIDDEN,), Type.F32),
            "attn_q_norm": ((HEAD,), Type.F32),
            "attn_k_norm": ((HEAD,), Type.F32),
            "attn_q": ((count * HEAD, HIDDEN), Type.Q4_K),
            "attn_k": ((KV_HEADS * HEAD, HIDDEN), Type.Q4_K),
            "attn_v": ((KV_HEADS * HEAD, HIDDEN), wide),
            "attn_gate": ((count, HIDDEN), Type.Q4_K),
            "attn_output": ((HIDDEN, count * HEAD), Type.Q4_K),
        }
        sparse = [("_exps", (EXPERTS,), WIDTH), ("_shexp", (), WIDTH)]
        for suffix, stack, width in sparse if layer else [("", (), DENSE)]:
            parts[f"ffn_gate{suffix}"] = ((*stack, width, HIDDEN), Type.Q4_K)
            parts[f"ffn_up{suffix}"] = ((*stack, width, HIDDEN), Type.Q4_K)
            parts[f"ffn_down{suffix}"] = ((*stack, HIDDEN, width), wide)
        if layer:
            parts["ffn_gate_inp"] = ((EXPERTS, HIDDEN), Type.F32)
            listed.append(Tensor(f"blk.{layer}.exp_probs_b.bias", (EXPERTS,), Type.F32))
        listed += [Tensor(f"blk.{layer}.{name}.weight", *rest) for name, rest in parts.items()]
    return listed


def model_keys(heads: list[int]) -> dict[str, Any]:
    return {
        "block_count": len(heads),
        "context_length": 1 << 18,
        "vocab_size": VOCAB,
        "embedding_length": HIDDEN,
        "feed_forward_length": DENSE,
        "leading_dense_block_count": 1,
        "attention.head_count": heads,
        "attention.head_count_kv": KV_HEADS,
        "attention.key_length": HEAD,
        "attention.value_length": HEAD,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 512,
        "expert_count": EXPERTS,
        "expert_used_count": 8,
        "expert_feed_forward_length": WIDTH,
        "expert_shared_feed_forward_length": WIDTH,
        "expert_gating_func": 2,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
        "rope.freq_base": 500_000.0,
        "rope.freq_base_swa": 10_000.0,
        "rope.dimension_count": HEAD // 2,
        "rope.dimension_count_swa": HEAD,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 8192,
        "rope.scaling.yarn_beta_fast": 64.0,
        "rope.scaling.yarn_beta_slow": 1.0,
    }


def tokenizer_keys() -> dict[str, Any]:
    """The tests' small vocabulary, filled up with words."""
    small = json.loads(TOKENIZER.read_text(encoding="utf-8"))
    tokens, kinds = [f"Ġw{index}" for index in range(VOCAB)], [gguf.TokenType.NORMAL] * VOCAB
    for text, index in small["model"]["vocab"].items():
        tokens[index] = text
    for added in small["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]], kinds[added["id"]] = added["content"], kind
    return {
        "model": "gpt2",
        "pre": "laguna",
        "tokens": tokens,
        "token_type": list(map(int, kinds)),
        "merges": [" ".join(pair) for pair in small["model"]["merges"]],
        "bos_token_id": 2,
        "eos_token_id": 2,
        "eot_token_id": 24,
        "mask_token_id": 12,
        "add_bos_token": True,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("layers", type=int, nargs="?", default=8, help="default: %(default)s")
    args = parser.parse_args()
    if not 1 <= args.layers <= LAYERS:
        parser.error(f"layers must be from 1 to {LAYERS}")
    heads = [64 if layer % 4 else 48 for layer in range(args.layers)]

    writer = gguf.GGUFWriter(args.out, "laguna")
    for prefix, keys in [("laguna", model_keys(heads)), ("tokenizer.ggml", tokenizer_keys())]:
        for key, value in keys.items():
            is_count = type(value) is int
            kind = gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            writer.add_key_value(f"{prefix}.{key}", value, kind)
    listed, random = tensors(heads), np.random.default_rng(0)
    for name, shape, kind in listed:
        stored = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in listed:
        writer.write_tensor_data(values(random, tensor))
    writer.close()


if __name__ == "__main__":
    main()
