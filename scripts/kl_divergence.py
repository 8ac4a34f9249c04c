#!/usr/bin/env python3
"""How far rounding for speed moves the predictions: ours by default, and llama.cpp's.

    scripts/kl_divergence.py [--model FILE.gguf] TEXT...
    scripts/kl_divergence.py --backend emulated-cuda --q8_0 --window 256 --windows 1 --check LICENSE

Each text is cut into windows. For every token, it takes the KL divergence of each contender's
distribution from that of `laguna-rt --precision exact` on the CPU. A window is one prompt, so this
measures prefill. llama.cpp runs on the CPU, and is installed as for bench-peers.
"""

import argparse
import json
import sys
from pathlib import Path

from peers import install, models

OURS = "laguna-rt"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    option = parser.add_argument
    option("texts", type=argparse.FileType(encoding="utf-8"), nargs="+")
    option(
        "--binary", default=install.ROOT / "target/release/laguna-rt", help="default: %(default)s"
    )
    option("--exact-binary", help="another build for the exact run; default: --binary")
    option(
        "--backend",
        choices=["cpu", "wgpu", "cuda", "emulated-cuda"],
        default="cpu",
        help="where laguna-rt runs `--precision fast`; default: %(default)s",
    )
    which = parser.add_mutually_exclusive_group().add_argument
    which("--model", type=Path, help=f"a GGUF; default: {models.GRANITE}, converted to Q4_K_M")
    which(
        "--q8_0",
        action="store_true",
        help="llama.cpp runs that Granite as Q8_0, and laguna-rt both that file and the original",
    )
    option("--window", type=int, default=1024, help="default: %(default)s tokens")
    option("--windows", type=int, default=3, help="the most of each text; default: %(default)s")
    option("--check", action="store_true", help=f"exit with 1 unless {OURS} has the lowest mean")
    args = parser.parse_args()
    if min(args.window, args.windows) < 1:
        parser.error("--window and --windows must be at least 1")
    return args


def job_of(args: argparse.Namespace) -> dict[str, object]:
    gguf = str(models.granite_q8_0() if args.q8_0 else args.model or models.granite())
    emulator = [str(install.ROOT / "scripts/emulated-cuda")] * args.backend.startswith("emulated")
    backend = ["--backend", args.backend.removeprefix("emulated-")]
    if args.backend.endswith("cuda"):
        backend += ["--device-ids", "0"]
    exact = [str(args.exact_binary or args.binary), "dump", "--backend", "cpu"]
    return {
        "gguf": gguf,
        "models": [gguf, models.GRANITE] if args.q8_0 else [gguf],
        "exact": [*exact, "--precision", "exact"],
        "fast": [*emulator, str(args.binary), "dump", *backend, "--precision", "fast"],
        "ours": OURS,
        "window": args.window,
        "windows": args.windows,
    }


def main() -> None:
    args, is_closest = parse_arguments(), True
    try:
        python, variables = install.bindings()
        worker, job = install.ROOT / "scripts/peers/divergence_worker.py", json.dumps(job_of(args))
        for text in args.texts:
            text.close()
            found = json.loads(install.execute(python, worker, job, text.name, **variables))
            print(f"{Path(text.name).name}: {found['tokens']} tokens")
            for model, contenders in found["models"].items():
                print(f"  from the exact run of {Path(model).name}")
                for name, (mean, tail) in contenders.items():
                    print(f"    {name:28} mean {mean:.3g}, 99th percentile {tail:.3g}")
                ours, _ = contenders.pop(OURS)
                is_closest &= all(ours < mean for mean, _ in contenders.values())
    except install.Failure as failure:
        sys.exit(str(failure))
    if args.check and not is_closest:
        sys.exit(f"{OURS} is not the closest to its exact run")


if __name__ == "__main__":
    main()
