"""For the peers' own Python: prints a prefill and a decode rate for each line of input."""

import json
import sys
import time

from llama_cpp import Llama


def rate(model: Llama, batches: list[list[int]]) -> float:
    model.reset()
    started = time.perf_counter()
    for batch in batches:
        model.eval(batch)
    return sum(map(len, batches)) / (time.perf_counter() - started)


def main() -> None:
    job = json.loads(sys.argv[1])
    model = Llama(**job["options"], verbose=False)
    for _ in sys.stdin:
        steps = [[token] for token in job["prompt"][: job["decode_tokens"]]]
        print(json.dumps([rate(model, [job["prompt"]]), rate(model, steps)]), flush=True)


if __name__ == "__main__":
    main()
