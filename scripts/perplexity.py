#!/usr/bin/env python3
"""The perplexity of a running `laguna-rt serve` on text files.

    scripts/perplexity.py http://127.0.0.1:8000 FILE...

Each file is cut into windows, and every token but a window's first is scored.
"""

import argparse
import json
import math
from pathlib import Path
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import Request, urlopen


def ask(url: str, request: dict[str, Any]) -> Any:
    try:
        with urlopen(Request(url, json.dumps(request).encode())) as response:
            return json.load(response)
    except HTTPError as error:
        raise SystemExit(f"{url}: {error.read().decode()}") from None
    except URLError as error:
        raise SystemExit(f"{url}: {error.reason}") from None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url")
    parser.add_argument("files", type=argparse.FileType(encoding="utf-8"), nargs="+")
    parser.add_argument("--window", type=int, default=1024, help="default: %(default)s tokens")
    args = parser.parse_args()
    if args.window < 2:
        parser.error("--window must be at least 2")
    for file in args.files:
        tokens = ask(f"{args.url}/tokenize", {"prompt": file.read()})["tokens"]
        logprobs: list[float] = []
        for start in range(0, len(tokens) - 1, args.window):
            window = tokens[start : start + args.window]
            request = {"prompt": window, "max_tokens": 0, "echo": True, "logprobs": 0}
            (choice,) = ask(f"{args.url}/v1/completions", request)["choices"]
            logprobs += choice["logprobs"]["token_logprobs"][1:]
        if not logprobs:
            raise SystemExit(f"{file.name} has fewer than two tokens")
        perplexity = math.exp(-math.fsum(logprobs) / len(logprobs))
        print(f"{Path(file.name).name}: {perplexity:.4f} over {len(logprobs)} tokens")


if __name__ == "__main__":
    main()
