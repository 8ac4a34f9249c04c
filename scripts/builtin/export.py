"""Writes the two checkpoints, and what transformers generates from the quantised target."""

import json
import random
import tempfile
from pathlib import Path

import tokenizers
import torch
from safetensors.torch import load_file
from transformers import LagunaForCausalLM

from builtin.corpus import TEMPLATE, conversation
from builtin.drafter import DRAFTER
from builtin.target import SHAPE
from laguna.config import drafter_config, generation_config, target_config
from laguna.files import Record, Tensors, load_values, write_checkpoint, write_json
from laguna.quantise import IGNORE_SMALL, quantise_model
from laguna.tokenizer import EOS, write_tokenizer

W8A16: Record = dict(
    ignore=IGNORE_SMALL, groups=[dict(kind="int", bits=8, group=32, targets=["Linear"])]
)
# So small a model has a long tail of wrong tokens, which min_p cuts off.
SAMPLING = dict(temperature=0.8, top_p=1.0, min_p=0.1, top_k=20)
REFERENCE_COUNTS = {"code": 10, "tool": 3, "other": 2, "random": 1}
REFERENCE_TOKENS = 240


def write_target(
    out: Path, model: LagunaForCausalLM, tokenizer: tokenizers.Tokenizer
) -> LagunaForCausalLM:
    """Returns the model as it was stored."""
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)  # for the tensors' published names
        weights = {
            name: tensor.clone() if name.endswith("correction_bias") else tensor.bfloat16()
            for name, tensor in load_file(Path(folder, "model.safetensors")).items()
        }
    config = target_config(SHAPE)
    stored, values, quantization = quantise_model(weights, W8A16)
    write_checkpoint(out, {**config, "quantization_config": quantization}, stored)
    write_tokenizer(out, tokenizer)
    write_json(out / "generation_config.json", generation_config(**SAMPLING))
    (out / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")
    return load_values(config, values)


def write_drafter(out: Path, weights: Tensors) -> None:
    stored = {name: weight.bfloat16() for name, weight in weights.items()}
    write_checkpoint(out, drafter_config(SHAPE, DRAFTER), stored)


@torch.no_grad()
def write_reference(path: Path, model: LagunaForCausalLM, tokenizer: tokenizers.Tokenizer) -> None:
    """The first held-out conversations of each kind, whatever the model makes of them."""
    rng, left, lines = random.Random("reference"), dict(REFERENCE_COUNTS), []
    while any(left.values()):
        chat = conversation(rng, held_out=True)
        if not left[chat.kind]:
            continue
        left[chat.kind] -= 1
        prompt = tokenizer.encode(chat.prompt(), add_special_tokens=False).ids
        output = model.generate(
            torch.tensor([prompt]),
            do_sample=False,
            max_new_tokens=REFERENCE_TOKENS,
            eos_token_id=EOS,
        )
        greedy = output[0, len(prompt) :].tolist()
        case = dict(kind=chat.kind, request=chat.last.request, prompt=prompt, greedy=greedy)
        lines.append(json.dumps(case, separators=(",", ":")) + "\n")
    path.write_text("".join(lines))
