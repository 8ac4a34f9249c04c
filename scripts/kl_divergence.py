#!/usr/bin/env python3
"""How far rounding for speed moves the predictions: ours by default, and llama.cpp's.

    scripts/kl_divergence.py [--model FILE.gguf] TEXT...

Each text is cut into windows. For every token, it takes the KL divergence of each contender's
distribution from that of `laguna-rt --precision exact` on the same file, all on the CPU.
llama.cpp is installed as for bench-peers.
"""

import argparse
import json
import sys
from pathlib import Path

from peers import install, models


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    option = parser.add_argument
    option("texts", type=argparse.FileType(encoding="utf-8"), nargs="+")
    option(
        "--binary", default=install.ROOT / "target/release/laguna-rt", help="default: %(default)s"
    )
    option("--model", type=Path, help=f"a GGUF; default: {models.GRANITE}, converted to Q4_K_M")
    option("--window", type=int, default=1024, help="default: %(default)s tokens")
    option("--windows", type=int, default=3, help="the most of each text; default: %(default)s")
    args = parser.parse_args()
    if min(args.window, args.windows) < 1:
        parser.error("--window and --windows must be at least 1")
    try:
        python, variables = install.bindings()
        job = {"model": str(args.model or models.granite()), "binary": str(args.binary)}
        job |= {"window": args.window, "windows": args.windows}
        worker = install.ROOT / "scripts/peers/divergence_worker.py"
        for text in args.texts:
            text.close()
            found = install.execute(python, worker, json.dumps(job), text.name, **variables)
            print(f"{Path(text.name).name}: {found}", end="")
    except install.Failure as failure:
        sys.exit(str(failure))


if __name__ == "__main__":
    main()
