"""Other people's implementations of the drafter, which give the expected values."""

import copy
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor


class DenseAttention(torch.nn.Module):
    """Stands in for vLLM's paged attention kernel: causal, and windowed per query."""

    def __init__(
        self,
        heads: int,
        size: int,
        scale: float,
        num_kv_heads: int,
        per_layer_sliding_window: int,
        **_: object,
    ) -> None:
        super().__init__()
        self.size, self.scale, self.window = size, scale, per_layer_sliding_window
        self.kv_cache, self.impl = None, SimpleNamespace(do_kv_cache_update=self.store)

    def store(self, _layer: object, k: Tensor, v: Tensor, *_: object) -> None:
        self.context = k, v

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (t.unflatten(-1, (-1, self.size)) for t in (q, k, v))
        k, v = torch.cat([self.context[0], k]), torch.cat([self.context[1], v])
        age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
        out = F.scaled_dot_product_attention(
            *(t.transpose(0, 1)[None] for t in (q, k, v)),
            scale=self.scale,
            attn_mask=(age >= 0) & (age < self.window),
            enable_gqa=True,
        )
        return out[0].transpose(0, 1).flatten(1)


def vllm_drafter(
    path: Path, embed: Tensor, head: Tensor
) -> Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]:
    """vLLM's DFlashLagunaForCausalLM with three compiled kernels replaced by torch code."""
    from vllm import _custom_ops as ops
    from vllm import distributed
    from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding
    from vllm.model_executor.models import laguna, laguna_dflash
    from vllm.platforms import current_platform

    def rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
        out.copy_(
            torch.stack(
                [F.rms_norm(a, a.shape[-1:], b, eps) for a, b in zip(x, weight, strict=True)]
            )
        )

    def rotary_embedding(
        positions: Tensor, x: Tensor, _: object, size: int, table: Tensor, neox: bool
    ) -> None:
        x.copy_(
            RotaryEmbedding.forward_static(positions, x, None, size, table.shape[-1], table, neox)[
                0
            ]
        )

    laguna.Attention, ops.rms_norm, ops.rotary_embedding = (
        DenseAttention,
        rms_norm,
        rotary_embedding,
    )
    laguna_dflash.get_draft_quant_config = lambda _: None
    c = json.loads((path / "config.json").read_text())
    hf = SimpleNamespace(
        **c,
        mlp_layer_types=["dense"] * c["num_hidden_layers"],
        rope_parameters={"rope_type": "default", "rope_theta": c["rope_theta"]},
    )
    # No engine is started, so the platform's engine set-up, which wants Triton, is left out.
    type(current_platform).check_and_update_config = classmethod(lambda *_: None)
    engine = VllmConfig(compilation_config=CompilationConfig(mode=0, custom_ops=["none"]))
    with set_current_vllm_config(engine), tempfile.TemporaryDirectory() as tmp:
        if not distributed.model_parallel_is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{tmp}/group", 0, "gloo")
            distributed.initialize_model_parallel(1, 1)
        view = copy.copy(engine)
        view.speculative_config = SimpleNamespace(draft_model_config=SimpleNamespace(hf_config=hf))
        view.model_config = SimpleNamespace(
            dtype=torch.float32,
            get_hidden_size=lambda: c["hidden_size"],
            get_vocab_size=lambda: c["vocab_size"],
            get_total_num_hidden_layers=lambda: c["dflash_config"]["num_target_layers"],
        )
        model = laguna_dflash.DFlashLagunaForCausalLM(vllm_config=view)
        tensors = {
            **load_file(path / "model.safetensors"),
            "embed_tokens.weight": embed,
            "lm_head.weight": head,
        }
        assert (
            model.load_weights((k, v.float()) for k, v in tensors.items())
            >= dict(model.named_parameters()).keys()
        )
        model.process_weights_after_loading()
    for module in model.modules():
        module.cpu_linear = F.linear

    @torch.no_grad()
    def run(captures: Tensor, block: Tensor) -> tuple[Tensor, Tensor]:
        at = torch.arange(len(captures) + len(block))
        with set_current_vllm_config(engine):
            context = model.combine_hidden_states(captures)
            model.precompute_and_store_context_kv(context, at[: len(captures)], at[: len(captures)])
            return model.compute_logits(model(block, at[len(captures) :])), context

    return run


def mlx_drafter(
    path: Path, embed: Tensor, head: Tensor
) -> Callable[[Tensor, Tensor, bool, bool], Tensor]:
    """mlx-vlm's Laguna drafter, as shipped or with the two edits named in `run`."""
    import mlx.core as mx
    from mlx_vlm.models.cache import create_causal_mask
    from mlx_vlm.speculative.drafters.laguna_dflash import Model, ModelConfig, dflash

    model = Model(ModelConfig.from_dict(json.loads((path / "config.json").read_text())))
    model.load_weights(
        [(k, v.astype(mx.float32)) for k, v in mx.load(str(path / "model.safetensors")).items()]
    )
    embed, head, shipped_mask = (
        mx.array(embed.numpy()),
        mx.array(head.numpy()),
        dflash._causal_block_mask,
    )
    model.embed_tokens, model.lm_head = (lambda ids: embed[ids]), (lambda x: x @ head.T)
    layers = list(model.layers)

    def run(captures: Tensor, block: Tensor, context_norm: bool, moving_window: bool) -> Tensor:
        def with_norm(layer: Any) -> Callable[..., mx.array]:
            return lambda x, context, *rest: layer(x, layer.input_layernorm(context), *rest)

        model.layers = [with_norm(layer) for layer in layers] if context_norm else layers
        if moving_window:
            dflash._causal_block_mask = lambda n, past: create_causal_mask(
                n, past, model.config.sliding_window
            )
        logits = model(
            mx.array(block.numpy())[None], mx.array(captures.numpy())[None], model.make_cache()
        )
        dflash._causal_block_mask = shipped_mask
        return torch.from_numpy(np.array(logits[0]))

    return run
