"""Runs a target in transformers and records what happens inside it."""

import torch
from torch import Tensor
from transformers import LagunaForCausalLM

from laguna.files import Tensors


class Probe:
    """Record a model's intermediate values while it runs."""

    def __init__(self, model: LagunaForCausalLM) -> None:
        self.model = model
        self.seen: dict[str, list[Tensor]] = {}

    def note(self, key: str, value: Tensor) -> None:
        self.seen.setdefault(key, []).append(value.clone())

    def routed(self, router: torch.nn.Module, _: object, output: tuple[Tensor, ...]) -> None:
        logits, weights, chosen = output
        best = (logits.sigmoid() + router.e_score_correction_bias).topk(router.top_k + 1).values
        order = chosen.argsort(-1)
        self.note("route_margin", best[:, -2] - best[:, -1])
        self.note("experts", chosen.gather(-1, order).int())
        self.note("expert_weights", weights.gather(-1, order))

    def __enter__(self) -> "Probe":
        def output(module: torch.nn.Module, key: str) -> torch.utils.hooks.RemovableHandle:
            return module.register_forward_hook(lambda m, a, out: self.note(key, out[0]))

        body = self.model.model
        self.hooks = [output(body.embed_tokens, "hidden_states"), output(body.norm, "final_hidden")]
        for layer in body.layers:
            self.hooks += [
                output(layer, "hidden_states"),
                layer.post_attention_layernorm.register_forward_pre_hook(
                    lambda m, a: self.note("post_attention", a[0][0])
                ),
            ]
            if hasattr(layer.mlp, "gate"):
                self.hooks += [
                    layer.mlp.gate.register_forward_hook(self.routed),
                    layer.mlp.shared_experts.down_proj.register_forward_pre_hook(
                        lambda m, a: self.note("shared_peak", a[0].abs().max())
                    ),
                ]
        return self

    def __exit__(self, *_: object) -> None:
        for hook in self.hooks:
            hook.remove()


@torch.no_grad()
def run_target(model: LagunaForCausalLM, ids: list[int]) -> Tensors:
    with Probe(model) as probe:
        logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    seen = {k: torch.stack(v) for k, v in probe.seen.items()}
    return {**seen, "final_hidden": seen["final_hidden"][0], "logits": logits}


def top2_gap(logits: Tensor) -> Tensor:
    best = logits.topk(2).values
    return best[..., 0] - best[..., 1]


def short(x: Tensor) -> float:
    return float(f"{float(x):.3g}")
