#!/usr/bin/env python3
"""Measures the host's share of serving long contexts. It needs Linux, for its CPU times.

It serves a golden checkpoint on the CPU device, whose kernels run on threads of their own, so the
time of the engine's and the server's threads is what any device would leave to the host.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import shutil
import statistics
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from local_server import LocalServer, serving, thread_seconds

ROOT = Path(__file__).resolve().parents[1]
MODEL = ROOT / "tests/data/golden/w4a16-asym"
CONVERSATION_TOKENS = 200_000
TIMED_STEPS = 256
REPEATS = 5


def stream_from(
    server: LocalServer, prompt_tokens: int, max_tokens: int
) -> contextlib.AbstractContextManager[http.client.HTTPResponse]:
    prompt = [70 + position % 251 for position in range(prompt_tokens)]
    request = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
    return server.open("/v1/completions", request | {"stream": True, "return_token_ids": True})


def host_times(server: LocalServer) -> dict[Path, float]:
    """The CPU time of each thread but the device's."""
    threads = set(Path(f"/proc/{server.pid}/task").iterdir()) - set(server.device_threads())
    return {thread: thread_seconds(thread) for thread in threads}


def host_seconds_since(server: LocalServer, before: dict[Path, float]) -> float:
    return sum(now - before.get(thread, 0) for thread, now in host_times(server).items())


@contextlib.contextmanager
def serving_with(binary: str, vocabulary: Path | None) -> Iterator[LocalServer]:
    with tempfile.TemporaryDirectory() as folder:
        model = shutil.copytree(MODEL, Path(folder) / "model")
        if vocabulary:
            tokenizer = json.loads((model / "tokenizer.json").read_bytes())
            tokenizer["model"] = json.loads(vocabulary.read_bytes())["model"]
            (model / "tokenizer.json").write_text(json.dumps(tokenizer))
        # Without drafts, each token is one step.
        flags = ["--max-model-len", "262144", "--num-speculative-tokens", "0"]
        with serving(binary, model, *flags) as server:
            yield server


def conversation(server: LocalServer) -> dict[str, Any]:
    """An agent that reads this repository's sources, one call for each piece of a file."""
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"function": {"name": f"read{index}", "parameters": schema}} for index in range(20)]
    messages: list[dict[str, Any]] = [{"role": "user", "content": "Review this project."}]
    tokens = 0
    for path in itertools.cycle(sorted(ROOT.glob("*/src/**/*.rs"))):
        call = {"function": {"name": "read0", "arguments": json.dumps({"path": path.name})}}
        turn: list[dict[str, Any]] = [
            {"role": "assistant", "reasoning": f"Next is {path.name}.", "tool_calls": [call]},
            {"role": "tool", "content": path.read_text()[:4000]},
        ]
        messages += turn
        tokens += server.ask("/tokenize", {"messages": turn})["count"]
        if tokens > 1.01 * CONVERSATION_TOKENS:
            break
    return {"messages": messages, "tools": tools}


def time_tokenising(server: LocalServer) -> None:
    request = conversation(server)

    def count() -> tuple[int, float, float]:
        started, before = time.monotonic(), host_times(server)
        reply = server.ask("/tokenize", request)
        wall = time.monotonic() - started
        return reply["count"], wall, host_seconds_since(server, before)

    tokens, wall, cpu = map(statistics.median, zip(*(count() for _ in range(REPEATS)), strict=True))
    size = f"{tokens:.0f} tokens in {len(request['messages'])} messages"
    print(f"render and tokenise {size}: {wall:.2f} s, {cpu:.2f} s of CPU")

    for what, work in [("alone", lambda: time.sleep(wall)), ("meanwhile", count)]:
        with stream_from(server, 16, 100_000) as stream:
            arrivals = [time.monotonic()]
            worker = threading.Thread(target=work)
            worker.start()
            while worker.is_alive() and stream.readline():
                arrivals.append(time.monotonic())
        gap = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
        print(f"longest gap in a stream, {what}: {gap * 1e3:.0f} ms")


def time_steps(server: LocalServer, context: int) -> None:
    with stream_from(server, context, TIMED_STEPS + 1) as stream:
        if not any(line.startswith(b"data:") for line in stream):
            raise SystemExit(f"a context of {context} got the status {stream.status}")
        before = host_times(server)
        stream.read()
    each = host_seconds_since(server, before) / TIMED_STEPS
    print(f"host CPU for a decode step at a context of {context}: {each * 1e3:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the laguna-rt to measure")
    parser.add_argument(
        "--vocabulary",
        type=Path,
        help="a byte-level tokenizer.json whose tokens replace the golden ones, which are bytes",
    )
    parser.add_argument("--contexts", type=int, nargs="*", default=[1024, 8192, 32768])
    arguments = parser.parse_args()
    with serving_with(arguments.binary, arguments.vocabulary) as server:
        time_tokenising(server)
        for context in arguments.contexts:
            time_steps(server, context)


if __name__ == "__main__":
    main()
