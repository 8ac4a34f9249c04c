#!/usr/bin/env python3
"""Measures look-up drafts on a model that has no drafter: what they gain, and what they waste.

The model copies a file from its prompt, and then writes prose. Each request runs with look-up
drafts and without them, in turns, on the CPU.
"""

import argparse
import statistics
import sys
from dataclasses import dataclass, field
from pathlib import Path

from local_server import Json, LocalServer, serving

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILE = Path(__file__).with_name("local_server.py")
TOPICS = [
    "Write a story about a lighthouse keeper.",
    "Explain why the seasons change.",
    "Write a letter to a friend who has moved abroad.",
    "What should I see on a first visit to Rome?",
    "Describe how bread is made.",
    "Why did cities grow up beside rivers?",
]
ROUNDS = 3


@dataclass
class Totals:
    tokens: int = 0
    drafted: int = 0
    accepted: int = 0
    speed_ups: list[float] = field(default_factory=list)

    def add(self, server: LocalServer, path: str, request: Json) -> None:
        request = request | {"return_token_ids": True}
        plain = server.ask(path, request | {"num_speculative_tokens": 0})
        drafting = server.ask(path, request)
        if plain["choices"][0]["token_ids"] != drafting["choices"][0]["token_ids"]:
            raise SystemExit(f"drafting changed the tokens of {request}")
        timings = drafting["timings"]
        self.tokens += timings["predicted_n"]
        self.drafted += timings["draft_n"]
        self.accepted += timings["draft_n_accepted"]
        self.speed_ups.append(plain["timings"]["predicted_ms"] / timings["predicted_ms"])

    def report(self, name: str) -> tuple[float, float, float]:
        """The share of tokens that were drafts, the share of rows added, and the speed-up."""
        taken, wasted = self.accepted / self.tokens, (self.drafted - self.accepted) / self.tokens
        speed_up = statistics.median(self.speed_ups)
        print(
            f"{name}: {self.tokens} tokens, {taken:.1%} from drafts; refused drafts add "
            f"{wasted:.1%} to the rows; {speed_up:.2f} times as fast"
        )
        return taken, wasted, speed_up


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the laguna-rt to measure")
    parser.add_argument("--model", default=MODEL)
    arguments = parser.parse_args()
    text = FILE.read_text()
    # The first line shows so small a model what is wanted.
    prompt = f"# File: a.py\n{text}\n# File: copy_of_a.py\n{text.splitlines(True)[0]}"
    # Without the cache, both runs of a request put its prompt through the same kernels.
    with serving(arguments.binary, arguments.model, "--no-enable-prefix-caching") as server:
        copying = Totals()
        for _ in range(ROUNDS):
            request: Json = {"prompt": prompt, "temperature": 0, "max_tokens": 512}
            copying.add(server, "/v1/completions", request)
        taken, _, speed_up = copying.report("copying")
        is_good = taken >= 0.5 and speed_up >= 1.5
        for temperature in [0, 0.7]:
            prose = Totals()
            for seed, topic in enumerate(TOPICS):
                request = {"messages": [{"role": "user", "content": topic}], "max_tokens": 256}
                request |= {"temperature": temperature, "seed": seed}
                prose.add(server, "/v1/chat/completions", request)
            is_good &= prose.report(f"prose at temperature {temperature}")[1] < 0.03
    sys.exit(not is_good)


if __name__ == "__main__":
    main()
