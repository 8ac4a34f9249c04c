"""The shapes and storage formats of the golden checkpoints."""

from laguna.files import Record
from laguna.quantise import IGNORE_SMALL

# The quantisation selectors of poolside's own releases.
IGNORE_BUT_EXPERTS = (
    ["lm_head"]
    + [f"model.layers.0.mlp.{p}_proj" for p in ("gate", "up", "down")]
    + [rf"re:.*\.self_attn\.{p}_proj$" for p in "qkvog"]
    + [r"re:.*\.mlp\.gate$"]
)
IGNORE_SHARED = [rf"re:.*\.mlp\.shared_expert\.{p}_proj$" for p in ("gate", "up", "down")]
ANY_MLP = r"(w[1-3]|gate_proj|up_proj|down_proj)$"

XS_YARN = dict(
    factor=32.0,
    original_max_position_embeddings=8192,
    beta_slow=1.0,
    beta_fast=64.0,
    attention_factor=1.3465735902799727,
    partial_rotary_factor=0.5,
)
S_YARN = dict(
    factor=128.0,
    original_max_position_embeddings=8192,
    beta_slow=1.0,
    beta_fast=32.0,
    attention_factor=1.4852030263919618,
    partial_rotary_factor=0.5,
)
SMALL: Record = dict(
    vocab=384,
    hidden=128,
    head_dim=32,
    kv_heads=2,
    heads=dict(F=4, S=6),
    layers="FS",
    dense_layers=1,
    dense_ff=128,
    experts=16,
    top_k=4,
    expert_ff=128,
    shared_ff=128,
    window=16,
    prompt=40,
    yarn=XS_YARN,
)

# Cases with the same `weights` label start from the same BF16 tensors.
CASES: list[Record] = [
    dict(
        name="xs-bf16",
        shards=3,
        long_prompt=600,
        shape=dict(
            vocab=384,
            hidden=128,
            head_dim=128,
            kv_heads=2,
            heads=dict(F=12, S=16),
            layers="FSSSF",
            dense_layers=1,
            dense_ff=256,
            experts=24,
            top_k=8,
            expert_ff=32,
            shared_ff=64,
            window=16,
            prompt=64,
            yarn=XS_YARN,
        ),
        drafter=dict(
            name="xs-dflash",
            taps=[0, 2, 4],
            heads=8,
            kv_heads=2,
            ff=160,
            window=32,
            theta=500000.0,
            block=16,
            accept=[3, 0, 15, 1, 7],
        ),
    ),
    *[
        dict(
            weights="s",
            shape=dict(
                vocab=384,
                hidden=64,
                head_dim=32,
                kv_heads=8,
                heads=dict(F=48, S=72),
                layers="FSSF",
                dense_layers=1,
                dense_ff=256,
                experts=16,
                top_k=10,
                expert_ff=256,
                shared_ff=256,
                window=16,
                prompt=64,
                yarn=S_YARN,
            ),
            **rest,
        )
        for rest in (
            dict(
                name="s-bf16",
                long_prompt=600,
                drafter=dict(
                    name="s-dflash",
                    taps=[1, 3],
                    heads=72,
                    kv_heads=8,
                    ff=256,
                    window=32,
                    theta=500000.0,
                    block=16,
                    accept=[0, 15, 2, 5, 4],
                    window_list=True,
                ),
            ),
            dict(
                name="s-w8a16",
                shards=2,
                quant=dict(
                    ignore=IGNORE_SMALL,
                    groups=[dict(kind="int", bits=8, group=32, targets=["Linear"])],
                ),
            ),
            dict(
                name="s-w4a16",
                quant=dict(
                    ignore=IGNORE_SMALL,
                    groups=[dict(kind="int", bits=4, group=32, targets=["Linear"])],
                ),
            ),
        )
    ],
    dict(
        name="mixed-int4",
        shape={**SMALL, "layers": "FSS", "yarn": {**XS_YARN, "attention_factor": 1.2}},
        quant=dict(
            ignore=IGNORE_BUT_EXPERTS + IGNORE_SHARED,
            no_shape=True,
            kv_scales=True,
            hadamard=True,
            groups=[
                dict(kind="int", bits=4, group=128, targets=[r"re:.*layers\.1\..*" + ANY_MLP]),
                dict(kind="int", bits=8, group=128, targets=[r"re:.*layers\.[2-9]\..*" + ANY_MLP]),
            ],
        ),
    ),
    dict(
        name="w4a16-asym",
        shape={**SMALL, "hidden": 64, "expert_ff": 64, "shared_ff": 64},
        quant=dict(
            ignore=IGNORE_BUT_EXPERTS + IGNORE_SHARED,
            groups=[dict(kind="int", bits=4, group=32, symmetric=False, targets=["Linear"])],
        ),
    ),
    dict(
        name="fp8-block",
        shape={**SMALL, "expert_ff": 256, "shared_ff": 256},
        quant=dict(
            ignore=IGNORE_BUT_EXPERTS,
            kv_scales=True,
            groups=[dict(kind="fp8", targets=["re:.*" + ANY_MLP])],
        ),
    ),
    dict(
        name="nvfp4",
        shape={**SMALL, "hidden": 64, "expert_ff": 64, "shared_ff": 64},
        quant=dict(
            ignore=IGNORE_BUT_EXPERTS + IGNORE_SHARED,
            kv_scales=True,
            groups=[dict(kind="nvfp4", targets=["re:.*" + ANY_MLP])],
        ),
    ),
    dict(
        name="wide-router",
        shape={
            **SMALL,
            "hidden": 32,
            "layers": "FFF",
            "dense_layers": 2,
            "experts": 256,
            "top_k": 16,
            "expert_ff": 32,
            "shared_ff": 32,
            "gating": "per-element",
            "softcap": 4.0,
            "routed_scale": 1.0,
            "yarn": dict(
                factor=64.0,
                original_max_position_embeddings=4096,
                beta_slow=1.0,
                beta_fast=64.0,
                partial_rotary_factor=1.0,
            ),
        },
    ),
    dict(
        name="f16-overflow",
        shape={**SMALL, "hidden": 64, "expert_ff": 32, "shared_ff": 32, "last_mlp_gain": 256.0},
    ),
    dict(
        name="resaved", fused=True, shape={**SMALL, "hidden": 64, "expert_ff": 32, "shared_ff": 32}
    ),
    dict(name="vectors", vectors=True),
]
