#!/usr/bin/env python3
"""Train the built-in toy model and its drafter on one CPU core, on text that is made up here.

    scripts/train_builtin.py --work DIR

It replaces runtime/builtin/ and tests/data/builtin-greedy.jsonl.
docs/internals/builtin-model.md describes the result. Seeds and step counts are fixed, but another
CPU may round differently.

Requirements (Python 3.11):

    pip install torch==2.16.0 transformers==5.27.1 compressed-tensors==0.21.0 \
        safetensors==0.8.0 tokenizers==0.23.3 numpy==2.4.6 accelerate==1.16.0
"""

import argparse
from pathlib import Path

import torch

from builtin.drafter import train_drafter
from builtin.encoding import train_tokenizer
from builtin.export import write_drafter, write_reference, write_target
from builtin.target import SHAPE, train_target

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--work", type=Path, required=True, help="for the state from which a stopped run goes on"
    )
    parser.add_argument("--target-steps", type=int, default=3400)
    parser.add_argument("--drafter-steps", type=int, default=2400)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # sharp softmaxes make many, and they are slow
    args.work.mkdir(parents=True, exist_ok=True)

    tokenizer = train_tokenizer(SHAPE["vocab"])
    target = train_target(tokenizer, args.target_steps, args.work)
    stored = write_target(ROOT / "runtime/builtin/target", target, tokenizer)
    write_reference(ROOT / "tests/data/builtin-greedy.jsonl", stored, tokenizer)
    drafter = train_drafter(target, tokenizer, args.drafter_steps, args.work)
    write_drafter(ROOT / "runtime/builtin/drafter", drafter)


if __name__ == "__main__":
    main()
