"""Quantises weights with the compressed-tensors library, which defines the stored form."""

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.utils.match import match_name
from torch import Tensor

from laguna.files import Record, Tensors

ROTATED_INPUTS = "q_proj k_proj v_proj gate_proj up_proj mlp.gate g_proj lm_head".split()
# The matrices that stay in BF16 when all else is quantised.
IGNORE_SMALL = ["lm_head", r"re:.*\.mlp\.gate$", r"re:.*\.g_proj$"]


def quant_scheme(g: Record) -> QuantizationScheme:
    if g["kind"] == "int":
        fmt, act = "pack-quantized", None
        args = QuantizationArgs(
            num_bits=g["bits"],
            type="int",
            symmetric=g.get("symmetric", True),
            strategy="group" if g.get("group") else "channel",
            group_size=g.get("group"),
        )
    elif g["kind"] == "fp8":
        fmt = "float-quantized"
        args = QuantizationArgs(
            num_bits=8, type="float", strategy="block", block_structure=[128, 128]
        )
        act = QuantizationArgs(
            num_bits=8, type="float", strategy="group", group_size=128, dynamic=True
        )
    else:
        fmt = "nvfp4-pack-quantized"
        common = dict(
            num_bits=4,
            type="float",
            strategy="tensor_group",
            group_size=16,
            scale_dtype=torch.float8_e4m3fn,
        )
        args, act = QuantizationArgs(**common), QuantizationArgs(**common, dynamic="local")
    return QuantizationScheme(
        targets=g.get("targets", ["Linear"]), weights=args, input_activations=act, format=fmt
    )


def quantise(weight: Tensor, g: Record) -> tuple[Tensors, Tensor]:
    """Return the tensors the library stores for one matrix, and its reading of them."""
    scheme = quant_scheme(g)
    args, codec = scheme.weights, BaseCompressor.get_value_from_registry(scheme.format)
    rows, cols = weight.shape
    state = {"weight": weight.float()}
    if g["kind"] == "fp8":
        padded = F.pad(weight, (0, -cols % 128, 0, -rows % 128))
        cells = padded.unflatten(0, (-1, 128)).unflatten(2, (-1, 128)).transpose(1, 2).flatten(2)
    else:
        cells = weight.view(rows, -1, args.group_size or cols)
    if g["kind"] == "nvfp4":
        cells = cells.float()
        state["weight_global_scale"] = generate_gparam(cells.min(), cells.max()).reshape(())
    scale, zero = calculate_qparams(
        cells.amin(-1), cells.amax(-1), args, state.get("weight_global_scale")
    )
    state["weight_scale"] = scale.float()
    if not args.symmetric:
        state["weight_zero_point"] = zero
    stored = codec.compress(state, scheme)
    if g["kind"] == "nvfp4":
        # The compressor's own decompress() rounds to BF16; its two steps in float32 do not.
        from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
        from compressed_tensors.quantization.lifecycle.forward import dequantize

        codes = unpack_fp4_from_uint8(stored["weight_packed"], rows, cols, dtype=torch.float32)
        value = dequantize(
            x_q=codes,
            scale=stored["weight_scale"].float(),
            args=args,
            global_scale=stored["weight_global_scale"],
            dtype=torch.float32,
        )
        stored["input_global_scale"] = torch.tensor(448.0)
    else:
        value = codec.decompress(stored, scheme)["weight"]
        stored["weight_scale"] = scale
        assert scale.dtype == torch.bfloat16
    assert value.dtype == torch.float32
    return stored, value


def quantise_model(weights: Tensors, q: Record) -> tuple[Tensors, Tensors, Record]:
    stored, values = {}, {}
    for key, tensor in weights.items():
        module = key.removesuffix(".weight")
        group = None
        if (
            tensor.ndim == 2
            and "embed_tokens" not in key
            and not any(match_name(module, p) for p in q["ignore"])
        ):
            group = next(
                (
                    g
                    for g in q["groups"]
                    if any(t == "Linear" or match_name(module, t) for t in g["targets"])
                ),
                None,
            )
        if group is None:
            stored[key] = values[key] = tensor
        else:
            parts, values[key] = quantise(tensor, group)
            stored.update(
                {
                    f"{module}.{k}": v
                    for k, v in parts.items()
                    if not (q.get("no_shape") and k == "weight_shape")
                }
            )
        if q.get("kv_scales") and module.endswith(("k_proj", "v_proj")):
            stored[module.replace("_proj", "_scale")] = torch.tensor([0.03125]).bfloat16()
    schemes = [quant_scheme(g).model_dump(mode="json") for g in q["groups"]]
    hadamard = {
        "config_groups": {
            "R1": {
                "apply": [
                    {
                        "ignore": [],
                        "inverse": False,
                        "location": "weight_output",
                        "targets": [f"re:.*{m}$" for m in ("embed_tokens", "o_proj", "down_proj")],
                    },
                    {
                        "ignore": [],
                        "inverse": True,
                        "location": "weight_input",
                        "targets": [f"re:.*{m}$" for m in ROTATED_INPUTS],
                    },
                ],
                "head_dim": 128,
                "precision": "torch.float64",
                "randomize": False,
                "requires_grad": False,
                "type": "hadamard",
            }
        }
    }
    kv = QuantizationArgs(num_bits=8, type="float", strategy="tensor").model_dump(mode="json")
    return (
        stored,
        values,
        {
            "config_groups": {f"group_{i}": s for i, s in enumerate(schemes)},
            "format": schemes[0]["format"],
            "global_compression_ratio": None,
            "ignore": q["ignore"],
            "kv_cache_scheme": kv if q.get("kv_scales") else None,
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "sparsity_config": {},
            "transform_config": hadamard if q.get("hadamard") else {},
        },
    )
