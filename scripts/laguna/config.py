"""The `config.json` of a target and of a drafter, from short descriptions of their shapes."""

from laguna.files import Record
from laguna.tokenizer import BOS, EOS, MASK, PAD

LAYER_TYPE = {"F": "full_attention", "S": "sliding_attention"}


def target_config(s: Record) -> Record:
    n = len(s["layers"])
    gating = s.get("gating", "per-head")
    return {
        "architectures": ["LagunaForCausalLM"],
        "model_type": "laguna",
        "vocab_size": s["vocab"],
        "hidden_size": s["hidden"],
        "intermediate_size": s["dense_ff"],
        "num_hidden_layers": n,
        "num_attention_heads": s["heads"]["F"],
        "num_key_value_heads": s["kv_heads"],
        "head_dim": s["head_dim"],
        "max_position_embeddings": int(
            s["yarn"]["factor"] * s["yarn"]["original_max_position_embeddings"]
        ),
        "attention_bias": False,
        "attention_dropout": 0.0,
        "rms_norm_eps": s.get("eps", 1e-6),
        "num_experts": s["experts"],
        "num_experts_per_tok": s["top_k"],
        "moe_intermediate_size": s["expert_ff"],
        "shared_expert_intermediate_size": s["shared_ff"],
        "norm_topk_prob": True,
        "router_aux_loss_coef": 0.0,
        "decoder_sparse_step": 1,
        "mlp_only_layers": list(range(s["dense_layers"])),
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": PAD,
        "tie_word_embeddings": False,
        "use_cache": True,
        "torch_dtype": "bfloat16",
        "gating": gating,
        "sliding_window": s["window"],
        "rope_parameters": {
            "full_attention": {
                "rope_theta": s.get("theta", 500000.0),
                "rope_type": "yarn",
                **s["yarn"],
            },
            "sliding_attention": {
                "rope_type": "default",
                "rope_theta": s.get("sliding_theta", 10000.0),
                "partial_rotary_factor": 1.0,
            },
        },
        "layer_types": [LAYER_TYPE[c] for c in s["layers"]],
        "moe_apply_router_weight_on_input": False,
        "mlp_layer_types": ["dense" if i < s["dense_layers"] else "sparse" for i in range(n)],
        "gating_types": [gating.replace("-", "_")] * n,
        "moe_routed_scaling_factor": s.get("routed_scale", 2.5),
        "num_attention_heads_per_layer": [s["heads"][c] for c in s["layers"]],
        **({"moe_router_logit_softcapping": s["softcap"]} if "softcap" in s else {}),
    }


def drafter_config(s: Record, d: Record) -> Record:
    n = len(d["taps"])
    return {
        "attention_bias": False,
        "head_dim": s["head_dim"],
        "hidden_act": "silu",
        "hidden_size": s["hidden"],
        "intermediate_size": d["ff"],
        "max_position_embeddings": 262144,
        "model_type": "laguna",
        "num_attention_heads": d["heads"],
        "num_hidden_layers": n,
        "num_key_value_heads": d["kv_heads"],
        "rms_norm_eps": 1e-6,
        "rope_theta": d["theta"],
        "sliding_window": d["window"],
        "vocab_size": s["vocab"],
        "layer_types": ["sliding_attention"] * n,
        **({"sliding_windows": [d["window"]] * n} if d.get("window_list") else {}),
        "gating": "per-head",
        "architectures": ["DFlashLagunaForCausalLM"],
        "draft_vocab_size": s["vocab"],
        "torch_dtype": "bfloat16",
        "eagle_aux_hidden_state_layer_ids": [t + 1 for t in d["taps"]],
        "dflash_config": {
            "block_size": d["block"],
            "mask_token_id": MASK,
            "num_target_layers": len(s["layers"]),
            "target_layer_ids": d["taps"],
            "causal": True,
        },
        "num_experts": 0,
    }


def generation_config(**sampling: float) -> Record:
    tokens = {"bos_token_id": BOS, "do_sample": True, "eos_token_id": EOS, "pad_token_id": PAD}
    return {**tokens, **sampling}
