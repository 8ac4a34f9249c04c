#!/usr/bin/env python3
"""Count how often a running `laguna-rt serve` answers held-out requests rightly.

    scripts/evaluate_builtin.py http://127.0.0.1:8000

It samples with the server's defaults. Code is right if it is exactly one of the corpus's versions
of that function, with the name and constant that were asked for. A tool call must be exact too.
It needs the packages that train_builtin.py names.
"""

import argparse
import json
import random
from collections import Counter
from urllib.request import Request, urlopen

from builtin.corpus import conversation


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--show-wrong", action="store_true")
    args = parser.parse_args()
    rng = random.Random("evaluation")
    asked, right = Counter[str](), Counter[str]()
    for seed in range(args.requests):
        chat = conversation(rng, held_out=True)
        body = json.dumps({"prompt": chat.prompt(), "max_tokens": 300, "seed": seed}).encode()
        with urlopen(Request(f"{args.url}/v1/completions", body)) as response:
            (choice,) = json.load(response)["choices"]
        is_right = any(text in choice["text"] for text in chat.last.right)
        is_right &= choice["finish_reason"] == "stop"
        asked[chat.kind] += 1
        right[chat.kind] += is_right
        if args.show_wrong and not is_right:
            print(f"{chat.last.request}\n{choice['text']}\n")
    for kind, count in asked.most_common():
        print(f"{kind}: {right[kind]} of {count}")


if __name__ == "__main__":
    main()
