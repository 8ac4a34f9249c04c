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
import re
import shutil
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
MODEL = ROOT / "tests/data/golden/w4a16-asym"
CONVERSATION_TOKENS = 200_000
TIMED_STEPS = 256
REPEATS = 5


@dataclass
class Server:
    pid: int
    address: str

    def open(self, path: str, request: dict[str, Any]) -> http.client.HTTPResponse:
        connection = http.client.HTTPConnection(self.address)
        connection.request("POST", path, json.dumps(request), {"connection": "close"})
        reply = connection.getresponse()
        if reply.status != 200:
            raise SystemExit(f"{path}: {reply.read().decode()}")
        return reply

    def stream(self, prompt_tokens: int, max_tokens: int) -> http.client.HTTPResponse:
        prompt = [70 + position % 251 for position in range(prompt_tokens)]
        request = {"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": True}
        return self.open("/v1/completions", request | {"stream": True, "return_token_ids": True})

    def host_times(self) -> dict[Path, int]:
        """The CPU time of each thread but the device's, in nanoseconds."""
        threads = Path(f"/proc/{self.pid}/task").iterdir()
        ours = [it for it in threads if re.match("engine|tokio", (it / "comm").read_text())]
        # The device's threads are started by the engine's, and have its name.
        engines = [it for it in ours if (it / "comm").read_text() == "engine\n"]
        device = sorted(engines, key=lambda it: int(it.name))[1:]
        ours = [it for it in ours if it not in device]
        return {it: int((it / "schedstat").read_text().split()[0]) for it in ours}

    def host_seconds_since(self, before: dict[Path, int]) -> float:
        return sum(now - before.get(it, 0) for it, now in self.host_times().items()) / 1e9


@contextlib.contextmanager
def serving(binary: str, vocabulary: Path | None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        model, log = shutil.copytree(MODEL, Path(folder) / "model"), Path(folder) / "log"
        if vocabulary:
            tokenizer = json.loads((model / "tokenizer.json").read_bytes())
            tokenizer["model"] = json.loads(vocabulary.read_bytes())["model"]
            (model / "tokenizer.json").write_text(json.dumps(tokenizer))
        flags = ["--backend", "cpu", "--port", "0", "--max-model-len", "262144"]
        with log.open("w") as out:
            process = subprocess.Popen([binary, "serve", model, *flags], stderr=out)
        try:
            while not (ready := re.search(r"ready: .* at http://(\S+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.1)
            yield Server(process.pid, ready[1])
        finally:
            process.kill()
            process.wait()


def conversation(server: Server) -> dict[str, Any]:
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
        tokens += json.load(server.open("/tokenize", {"messages": turn}))["count"]
        if tokens > 1.01 * CONVERSATION_TOKENS:
            break
    return {"messages": messages, "tools": tools}


def time_tokenising(server: Server) -> None:
    request = conversation(server)

    def count() -> tuple[int, float, float]:
        started, before = time.monotonic(), server.host_times()
        reply = server.open("/tokenize", request).read()
        wall = time.monotonic() - started
        return json.loads(reply)["count"], wall, server.host_seconds_since(before)

    tokens, wall, cpu = map(statistics.median, zip(*(count() for _ in range(REPEATS)), strict=True))
    size = f"{tokens:.0f} tokens in {len(request['messages'])} messages"
    print(f"render and tokenise {size}: {wall:.2f} s, {cpu:.2f} s of CPU")

    for what, work in [("alone", lambda: time.sleep(wall)), ("meanwhile", count)]:
        with server.stream(16, 100_000) as stream:
            arrivals = [time.monotonic()]
            worker = threading.Thread(target=work)
            worker.start()
            while worker.is_alive() and stream.readline():
                arrivals.append(time.monotonic())
        gap = max(later - earlier for earlier, later in itertools.pairwise(arrivals))
        print(f"longest gap in a stream, {what}: {gap * 1e3:.0f} ms")


def time_steps(server: Server, context: int) -> None:
    with server.stream(context, TIMED_STEPS + 1) as stream:
        while not stream.readline().startswith(b"data:"):
            pass
        before = server.host_times()
        stream.read()
    each = server.host_seconds_since(before) / TIMED_STEPS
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
    with serving(arguments.binary, arguments.vocabulary) as server:
        time_tokenising(server)
        for context in arguments.contexts:
            time_steps(server, context)


if __name__ == "__main__":
    main()
