"""For the peers' own Python, which has NumPy and llama.cpp: the work of kl_divergence.py."""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from llama_cpp import Llama


def our_logits(job: dict[str, Any], tokens: list[int], precision: str) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        given, out = Path(folder, "tokens.json"), Path(folder, "out.safetensors")
        given.write_text(json.dumps(tokens))
        command = [job["binary"], "dump", job["model"], "--backend", "cpu"]
        subprocess.run(
            [*command, "--precision", precision, "--tokens", given, "--out", out], check=True
        )
        stored = out.read_bytes()
    data_at = 8 + int.from_bytes(stored[:8], "little")
    start, end = json.loads(stored[8:data_at])["logits"]["data_offsets"]
    return np.frombuffer(stored[data_at + start : data_at + end], "<f4").reshape(len(tokens), -1)


def log_softmax(logits: Any) -> Any:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def divergence(exact: Any, rounded: Any) -> float:
    exact, rounded = log_softmax(exact), log_softmax(rounded)
    return float(np.exp(exact) @ (exact - rounded))


def main() -> None:
    job, text = json.loads(sys.argv[1]), Path(sys.argv[2]).read_bytes()
    window = job["window"]
    peers = {
        "llama.cpp" + ", flash attention" * flash: Llama(
            job["model"], n_ctx=window, logits_all=True, flash_attn=flash, verbose=False
        )
        for flash in [False, True]
    }
    tokens = peers["llama.cpp"].tokenize(text)[: window * job["windows"]]
    found: dict[str, list[float]] = defaultdict(list)
    for start in range(0, len(tokens), window):
        own = tokens[start : start + window]
        exact = our_logits(job, own, "exact")
        found["laguna-rt"] += map(divergence, exact, our_logits(job, own, "fast"))
        for name, peer in peers.items():
            peer.reset()
            peer.eval(own)
            found[name] += map(divergence, exact, peer.scores)
    print(f"{len(tokens)} tokens")
    for name, values in found.items():
        mean, tail = np.mean(values), np.quantile(values, 0.99)
        print(f"  {name:28} mean {mean:.5f}, 99th percentile {tail:.4f}")


if __name__ == "__main__":
    main()
