#!/usr/bin/env python3
"""Record transformers' greedy tokens for a real model that tests/python serves.

    pip install torch transformers
    scripts/make_reference.py smollm2 > tests/data/smollm2-greedy.json
    scripts/make_reference.py granite > tests/data/granite-greedy.json

The result is committed so that the tests need neither package.
"""

import argparse
import json
import re
from typing import Any

import torch
import transformers

MODELS = {
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}
NEW_TOKENS = 32

# A string is a completion's prompt, and a list is a chat.
PROMPTS: list[str | list[dict[str, str]]] = [
    "The three largest rivers of Europe are",
    'def fibonacci(n):\n    """Return the n-th Fibonacci number."""\n',
    [{"role": "user", "content": "Explain why the sky is blue, café-chat style. 🌤"}],
]
# Without one, Granite's template writes today's date.
GRANITE_SYSTEM = {"role": "system", "content": "You are a helpful assistant."}
ROUTED_PROMPT = "for i in  range(10):"


def record(model: Any, tokenizer: Any, prompt: str | list[dict[str, str]]) -> dict[str, Any]:
    """Take the likeliest token NEW_TOKENS times, in float32, passing over end tokens."""
    request: dict[str, Any]
    if isinstance(prompt, str):
        request, prompt_ids = {"prompt": prompt}, tokenizer(prompt)["input_ids"]
    else:
        encoded = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)
        request, prompt_ids = {"messages": prompt}, encoded["input_ids"]

    greedy_ids: list[int] = []
    margins: list[float] = []
    for _ in range(NEW_TOKENS):
        with torch.no_grad():
            best = model(torch.tensor([prompt_ids + greedy_ids])).logits[0, -1].topk(2)
        greedy_ids.append(int(best.indices[0]))
        margins.append(float(best.values[0] - best.values[1]))
    return {
        **request,
        "prompt_ids": prompt_ids,
        "greedy_ids": greedy_ids,
        "text": tokenizer.decode(greedy_ids, skip_special_tokens=True),
        # How far the closest choice was from a tie, in logits.
        "min_margin": round(min(margins), 4),
    }


def record_routing(model: Any, tokenizer: Any) -> dict[str, Any]:
    """For each layer and token of a short prompt, its experts in ascending order."""
    ids, top_k = tokenizer(ROUTED_PROMPT)["input_ids"], model.config.num_experts_per_tok
    ranked: list[Any] = []

    def note(router: Any, inputs: Any) -> None:
        ranked.append((inputs[0].reshape(len(ids), -1) @ router.weight.T).topk(top_k + 1))

    for layer in model.model.layers:
        layer.block_sparse_moe.router.register_forward_pre_hook(note)
    with torch.no_grad():
        model(torch.tensor([ids]))
    margins = (float((layer.values[:, -2] - layer.values[:, -1]).min()) for layer in ranked)
    return {
        "prompt_ids": ids,
        "experts": [layer.indices[:, :top_k].sort().values.flatten().tolist() for layer in ranked],
        "min_margin": round(min(margins), 5),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", choices=MODELS)
    choice = parser.parse_args().model
    name, system = MODELS[choice], [GRANITE_SYSTEM] if choice == "granite" else []
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    prompts = [prompt if isinstance(prompt, str) else system + prompt for prompt in PROMPTS]
    cases = [record(model, tokenizer, prompt) for prompt in prompts]
    reference = {"model": name, "transformers": transformers.__version__, "cases": cases}
    if choice == "granite":
        reference["routing"] = record_routing(model, tokenizer)
    # A list of numbers takes one line.
    text = json.dumps(reference, indent=1)
    print(re.sub(r"\[[\d,\s]+\]", lambda numbers: json.dumps(json.loads(numbers[0])), text))


if __name__ == "__main__":
    main()
