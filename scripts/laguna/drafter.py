"""The DFlash drafter in plain torch, for training. It produces no expected value of a test."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from laguna.files import Record, Tensors
from laguna.tokenizer import MASK


def drafter_shapes(s: Record, d: Record) -> tuple[dict[str, int], dict[str, tuple[int, int]]]:
    """The sizes of the norms and of the matrices, by module name."""
    h, hd, n = s["hidden"], s["head_dim"], len(d["taps"])
    norms = {"hidden_norm": h, "norm": h, **{f"aux_hidden_norms.{i}": h for i in range(n)}}
    matrices = {"fc": (h, n * h)}
    for p in (f"layers.{i}." for i in range(n)):
        norms.update(
            {
                p + "input_layernorm": h,
                p + "post_attention_layernorm": h,
                p + "self_attn.q_norm": hd,
                p + "self_attn.k_norm": hd,
            }
        )
        matrices.update(
            {
                p + "self_attn.qkv_proj": ((d["heads"] + 2 * d["kv_heads"]) * hd, h),
                p + "self_attn.g_proj": (d["heads"], h),
                p + "self_attn.o_proj": (h, d["heads"] * hd),
                p + "mlp.gate_proj": (d["ff"], h),
                p + "mlp.up_proj": (d["ff"], h),
                p + "mlp.down_proj": (h, d["ff"]),
            }
        )
    return norms, matrices


def drafter_logits(
    w: Tensors,
    d: Record,
    embed: Tensor,
    head: Tensor,
    states: Tensor,
    ids: Tensor,
    anchors: Tensor,
    wrong: str = "",
) -> Tensor:
    """Logits [anchor, row of the block, token] for the blocks at `anchors` of one sequence.

    `states` is [layer, position, channel]: the target's embeddings, then each layer's output.
    `wrong` names a mistake to make on purpose, to measure whether test data would reveal it.
    """
    hd, block = w["layers.0.self_attn.q_norm.weight"].numel(), d["block"]
    group = d["heads"] // d["kv_heads"]

    def norm(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], w[name + ".weight"], 1e-6)

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ w[name + ".weight"].T

    def rope(x: Tensor, positions: Tensor) -> Tensor:
        theta = d["theta"] / 50 if wrong == "theta / 50" else d["theta"]
        angle = positions[..., None, None] * theta ** (-torch.arange(0, hd, 2) / hd)
        a, b = x.chunk(2, -1)
        return torch.cat([a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()], -1)

    taps = [states[t + (wrong != "captures one layer early")] for t in d["taps"]]
    if wrong != "no capture norms":
        taps = [norm(t, f"aux_hidden_norms.{i}") for i, t in enumerate(taps)]
    context = norm(linear(torch.cat(taps, -1), "fc"), "hidden_norm")
    past, here = torch.arange(len(ids)), anchors[:, None] + torch.arange(block)
    window = d["window"] + (wrong == "window +1")
    see_past = (past < anchors[:, None, None]) & (past > here[..., None] - window)
    see_block = (here[:, None] <= here[..., None]) | (wrong == "block not causal")
    visible = torch.cat([see_past, see_block & (here[:, None] > here[..., None] - window)], -1)
    here = here + (wrong == "block positions +1")
    x = embed[F.pad(ids[anchors, None], (0, block - 1), value=MASK)]
    for p in (f"layers.{i}." for i in range(len(taps))):
        u = norm(x, p + "input_layernorm")
        c = context if wrong == "context skips input norm" else norm(context, p + "input_layernorm")
        wq, wk, wv = w[p + "self_attn.qkv_proj.weight"].split(
            [d["heads"] * hd] + [d["kv_heads"] * hd] * 2
        )
        q, k, v, ck, cv = (
            (a @ m.T).unflatten(-1, (-1, hd))
            for a, m in ((u, wq), (u, wk), (u, wv), (c, wk), (c, wv))
        )
        q = rope(norm(q, p + "self_attn.q_norm"), here).unflatten(2, (-1, group))
        k, ck = (
            rope(norm(k, p + "self_attn.k_norm"), here),
            rope(norm(ck, p + "self_attn.k_norm"), past),
        )
        scores = torch.cat(
            [torch.einsum("aqhgd,khd->ahgqk", q, ck), torch.einsum("aqhgd,akhd->ahgqk", q, k)], -1
        )
        on_past, on_block = (
            (scores / math.sqrt(hd))
            .masked_fill(~visible[:, None, None], -math.inf)
            .softmax(-1)
            .split([len(ids), block], -1)
        )
        o = torch.einsum("ahgqk,khd->aqhgd", on_past, cv) + torch.einsum(
            "ahgqk,akhd->aqhgd", on_block, v
        )
        o = o.flatten(2, 3) * F.softplus(linear(u, p + "self_attn.g_proj"))[..., None]
        x = x + linear(o.flatten(2), p + "self_attn.o_proj")
        u = norm(x, p + "post_attention_layernorm")
        x = x + linear(
            F.silu(linear(u, p + "mlp.gate_proj")) * linear(u, p + "mlp.up_proj"),
            p + "mlp.down_proj",
        )
    return norm(x, "norm") @ head.T
