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


def our_logits(dump: list[str], model: str, tokens: list[int]) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        given, out = Path(folder, "tokens.json"), Path(folder, "out.safetensors")
        given.write_text(json.dumps(tokens))
        files = ["--tokens", str(given), "--out", str(out)]
        subprocess.run([*dump, model, "--max-num-seqs", "1", *files], check=True, stdout=sys.stderr)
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
            job["gguf"], n_ctx=window, logits_all=True, flash_attn=flash, verbose=False
        )
        for flash in [False, True]
    }
    tokens = peers["llama.cpp"].tokenize(text)[: window * job["windows"]]
    found: dict[str, dict[str, list[float]]] = {model: defaultdict(list) for model in job["models"]}
    for start in range(0, len(tokens), window):
        own = tokens[start : start + window]
        for peer in peers.values():
            peer.reset()
            peer.eval(own)
        for model, values in found.items():
            exact = our_logits(job["exact"], model, own)
            values[job["ours"]] += map(divergence, exact, our_logits(job["fast"], model, own))
            for name, peer in peers.items():
                values[name] += map(divergence, exact, peer.scores)
    figures = {
        model: {name: [np.mean(own), np.quantile(own, 0.99)] for name, own in values.items()}
        for model, values in found.items()
    }
    print(json.dumps({"tokens": len(tokens), "models": figures}))


if __name__ == "__main__":
    main()
