"""For the peers' own Python: answers each line of input with the figures that it names."""

import json
import sys
import time
from statistics import median
from typing import Any

from llama_cpp import Llama

BATCHES = 7


def rate(model: Llama, batches: list[list[int]]) -> float:
    started = time.perf_counter()
    for batch in batches:
        model.eval(batch)
    return sum(map(len, batches)) / (time.perf_counter() - started)


def rates(model: Llama, job: dict[str, Any]) -> list[float]:
    model.reset()
    prefill = rate(model, [job["prompt"]])
    if not job["decodes_after_prompt"]:
        model.reset()
    return [prefill, rate(model, [[token] for token in job["prompt"][: job["decode_tokens"]]])]


def batch_seconds(model: Llama, job: dict[str, Any]) -> float:
    """A step of several rows, each with logits, which `eval` would compute only for the last."""
    prompt, rows, seconds = job["prompt"], job["batch_rows"], []
    if model.n_tokens < len(prompt):
        model.reset()
        model.eval(prompt)
    for batch in range(BATCHES):
        model._ctx.kv_cache_seq_rm(-1, len(prompt), -1)
        model._batch.set_batch(prompt[batch * rows :][:rows], len(prompt), logits_all=True)
        started = time.perf_counter()
        model._ctx.decode(model._batch)
        seconds.append(time.perf_counter() - started)
    return median(seconds)


def main() -> None:
    job, started = json.loads(sys.argv[1]), time.perf_counter()
    model = Llama(**job["options"], verbose=False)
    load_seconds = time.perf_counter() - started
    measures = {"rates": rates, "batch": batch_seconds}
    for line in sys.stdin:
        measure = measures.get(line.strip())
        print(json.dumps(measure(model, job) if measure else load_seconds), flush=True)


if __name__ == "__main__":
    main()
