#!/usr/bin/env python3
"""Build tiny random-weight Laguna checkpoints and their expected outputs.

    scripts/make_golden.py --out DIR [--seed N] [--shapes FILE.json]

Expected values come from third-party code, run on the CPU in float32:
transformers for targets, compressed-tensors for packing and unpacking, and vLLM
for drafters, cross-checked against mlx-vlm. tests/data/golden/README.md describes
the output. --shapes replaces the table in golden/cases.py with a JSON list of the same form.

Requirements (Python 3.11, Linux x86-64, no GPU):

    pip install torch==2.16.0 transformers==5.27.1 compressed-tensors==0.21.0 \
        safetensors==0.8.0 tokenizers==0.23.3 numpy==2.4.6 accelerate==1.16.0 \
        "mlx[cpu]==0.32.5" "llguidance<1.8" msgspec cbor2 pyzmq cachetools blake3 \
        cloudpickle py-cpuinfo psutil einops pillow openai oss-harmony \
        prometheus_client aiohttp pybase64 uvloop requests fastapi jsonschema \
        partial-json-parser ijson orjson
    pip install --no-deps vllm==0.35.0 mlx-vlm==0.8.6 xgrammar==0.2.9 apache-tvm-ffi==0.1.11

Only vLLM's Python files are used, so its own torch pin does not matter.
Drafter weights are fitted by gradient descent and can differ in their last bits
between CPUs; the expected values always describe the weights written beside them.
"""

import argparse
import json
import os
import shutil
from pathlib import Path

# The libraries read these when they are imported.
os.environ.update(
    HF_HUB_OFFLINE="1",
    VLLM_TARGET_DEVICE="cpu",
    VLLM_NO_USAGE_STATS="1",
    VLLM_LOGGING_LEVEL="ERROR",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_HOST_IP="127.0.0.1",
)

import torch
import transformers

from golden.cases import CASES
from golden.drafter import build_drafter
from golden.target import build_target
from golden.vectors import build_vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--out", type=Path, required=True, help="each case replaces its own folder in here"
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--shapes", type=Path, help="JSON list of cases to build instead of the built-in ones"
    )
    parser.add_argument(
        "--only", nargs="+", metavar="CASE", help="build only these targets, with their drafters"
    )
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    args.out.mkdir(parents=True, exist_ok=True)
    for case in json.loads(args.shapes.read_text()) if args.shapes else CASES:
        if args.only and case["name"] not in args.only:
            continue
        for part in (case, case.get("drafter")):
            if part and (args.out / part["name"]).exists():
                shutil.rmtree(args.out / part["name"])
        if case.get("vectors"):
            build_vectors(case, args.out, args.seed)
        else:
            weights, expected = build_target(case, args.out, args.seed)
            if "drafter" in case:
                build_drafter(case, args.out, args.seed, weights, expected)
        print("built", case["name"], flush=True)


if __name__ == "__main__":
    main()
