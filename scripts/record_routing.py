#!/usr/bin/env python3
"""Records which experts a real model picks, on code and on chat, for `expert_replay`.

    scripts/record_routing.py target/release/laguna-rt routing.json
    cargo run -p laguna-tests --example expert_replay routing.json

The code is the start of some files of Python's library and of this repository. The chats are the
model's own replies. Texts of both kinds take turns, so the cache must follow the changes.
"""

import argparse
import json
import struct
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from local_server import LocalServer, serving

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROOT = Path(__file__).resolve().parent.parent
LIBRARY = Path(sysconfig.get_path("stdlib"))
FILES = [
    LIBRARY / "textwrap.py",
    ROOT / "compiler/src/passes/fuse.rs",
    LIBRARY / "json/decoder.py",
    ROOT / "cuda-backend/src/kernels/cu/router.cu",
    LIBRARY / "heapq.py",
    ROOT / "scripts/test",
    LIBRARY / "shutil.py",
    ROOT / "runtime/src/hub/client.rs",
]
FILE_TOKENS = 1500
TOPICS = [
    "how vaccines work",
    "a week's trip to Portugal",
    "the causes of the French Revolution",
    "how to prepare for a job interview",
    "merge sort, with code in Python",
    "the difference between TCP and UDP",
    "how to bake sourdough bread",
    "compound interest, with examples",
    "a story about a lighthouse keeper",
    "how to debug a memory leak in C",
    "the rules of chess",
    "a letter that asks a landlord for repairs",
    "SQL joins, with examples",
    "why the sky is blue",
    "a training plan for a first marathon",
    "the plot of Hamlet",
]
REPLY_TOKENS = 640


def chat(server: LocalServer, topic: str) -> list[int]:
    messages = [{"role": "user", "content": f"Write at length about {topic}."}]
    request = {"messages": messages, "max_tokens": REPLY_TOKENS, "temperature": 0.7, "seed": 0}
    messages.append(server.ask("/v1/chat/completions", request)["choices"][0]["message"])
    return server.ask("/tokenize", {"messages": messages})["tokens"]


def code(server: LocalServer, file: Path) -> list[int]:
    return server.ask("/tokenize", {"prompt": file.read_text()})["tokens"][:FILE_TOKENS]


def routing(binary: str, model: str, tokens: list[int]) -> list[list[list[int]]]:
    """For each token and sparse layer, its experts."""
    with tempfile.TemporaryDirectory() as folder:
        given, dump = Path(folder, "tokens.json"), Path(folder, "dump")
        given.write_text(json.dumps(tokens))
        flags = ["--backend", "cpu", "--max-num-seqs", "1", "--tokens", given, "--out", dump]
        subprocess.run([binary, "dump", model, *map(str, flags)], check=True, capture_output=True)
        with dump.open("rb") as file:
            (length,) = struct.unpack("<Q", file.read(8))
            tensor = json.loads(file.read(length))["experts"]
            layers, rows, top_k = tensor["shape"]
            file.seek(tensor["data_offsets"][0], 1)
            picks = list(struct.iter_unpack(f"<{top_k}i", file.read(4 * layers * rows * top_k)))
    return [[list(picks[layer * rows + row]) for layer in range(layers)] for row in range(rows)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("binary", help="a laguna-rt")
    parser.add_argument("out", type=argparse.FileType("x"), help="a new file")
    parser.add_argument("--model", default=MODEL)
    args = parser.parse_args()
    with serving(args.binary, args.model) as server, ThreadPoolExecutor(len(TOPICS)) as threads:
        chats = list(threads.map(lambda topic: chat(server, topic), TOPICS))
        files = [code(server, file) for file in FILES]
    texts = [text for turn in zip(files, chats[::2], chats[1::2], strict=True) for text in turn]
    print(f"{sum(map(len, files))} tokens of code, and {sum(map(len, chats))} of chat")
    json.dump([row for text in texts for row in routing(args.binary, args.model, text)], args.out)


if __name__ == "__main__":
    main()
