#!/usr/bin/env python3
"""Checks that what a client can ask for costs in proportion, and that too much is refused quickly.

For each limit of docs/reference/http.md it measures a usual size and ten times that, each on a
fresh server on loopback. It fails if the CPU time or the peak memory above idle grows more than 15
times. The CPU time leaves out the device's threads, because attention is quadratic by nature. Then
it goes past the limit, with the server's memory capped. It needs Linux.
"""

import argparse
import contextlib
import http.client
import itertools
import json
import re
import resource
import select
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODEL = Path(__file__).resolve().parents[1] / "tests/data/golden/w4a16-asym"
MIB = 1 << 20
MAX_RATIO = 15
# A case is repeated until it has taken this much CPU time.
MEASURABLE_SECONDS = 0.5
# Less than this is the allocator's noise, and counts as this.
MEASURABLE_BYTES = 2 * MIB
QUICK_SECONDS = 5
# Above the idle server's. It counts mapped memory, which includes the threads' stacks.
MEMORY_CAP = 768 * MIB
DESCRIPTORS = 1024
PATIENCE_SECONDS = 120

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# The model's tokens are bytes. These are `a`, and 0xa1, which can only continue a character.
LETTER, CONTINUATION = 134, 164
LOOP = "{% for _ in range(rounds) %}{% for _ in range(1000) %}{% endfor %}{% endfor %}Hi"

Json = dict[str, Any]
# Makes each schema new, so that no cache of grammars can answer.
serial = itertools.count()


@dataclass
class Server:
    pid: int
    port: int

    def status(self, path: str, request: Json | None = None, cookie: str = "") -> int:
        """Sends all of a request before it looks for the reply, as most clients do."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_SECONDS)
        with contextlib.closing(connection):
            method, body = ("GET", None) if request is None else ("POST", json.dumps(request))
            connection.request(method, path, body, {"cookie": cookie})
            reply = connection.getresponse()
            reply.read()
            return reply.status

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)

    def cpu_seconds(self) -> float:
        # The clock of the whole process also counts the threads that have ended.
        whole = time.clock_gettime(~self.pid << 3 | 2)
        return whole - sum(int(it.read_text().split()[0]) for it in self.device_times()) / 1e9

    def device_times(self) -> list[Path]:
        """The device's threads are started by the engine's, and have its name."""
        engines = []
        for thread in sorted(Path(f"/proc/{self.pid}/task").iterdir(), key=lambda it: int(it.name)):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if (thread / "comm").read_text() == "engine\n":
                    engines.append(thread / "schedstat")
        return engines[1:]

    def memory(self, name: str) -> int:
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(f"{name}:")[1].split()[0]) << 10

    def reset_peak(self) -> None:
        Path(f"/proc/{self.pid}/clear_refs").write_text("5")

    def settle(self) -> None:
        """Waits until it has dealt with what it was sent."""
        before = -1.0
        while (now := self.cpu_seconds()) - before > 0.001:
            before = now
            time.sleep(0.02)


@contextlib.contextmanager
def serving(binary: str, template: str | None) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        log, flags = Path(folder) / "log", ["--backend", "cpu", "--port", "0"]
        flags += ["--max-model-len", "262144", "--max-num-seqs", "4"]
        if template:
            (Path(folder) / "template").write_text(template)
            flags += ["--chat-template", f"{folder}/template"]
        with log.open("w") as out:
            process = subprocess.Popen(
                [binary, "serve", MODEL, *flags],
                stderr=out,
                env={},
                preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS,) * 2),
            )
        try:
            while not (ready := re.search(r"ready: .*:(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise SystemExit(log.read_text())
                time.sleep(0.02)
            yield Server(process.pid, int(ready[1]))
        finally:
            process.kill()
            process.wait()


# Does something of a size to a server, and gives the status that came of it.
Load = Callable[[Server, int], int]


def post(path: str, request: Callable[[int], Json]) -> Load:
    return lambda server, size: server.status(path, request(size))


def complete(changes: Callable[[int], Json]) -> Load:
    request = {"prompt": [LETTER], "max_tokens": 16, "ignore_eos": True, "seed": 1}
    return post(COMPLETIONS, lambda size: request | changes(size))


def said(**fields: Any) -> Json:
    return {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, **fields}


def history(messages: int) -> Json:
    call = {"id": "a", "function": {"name": "read", "arguments": '{"path": "src/main.rs"}'}}
    turn = [
        {"role": "assistant", "reasoning": "Next is main.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "fn main() {}\n" * 4},
    ]
    return {"messages": said()["messages"] + turn * (messages // 2)}


def schema(properties: int) -> Json:
    members = {f"p{next(serial)}": {"enum": ["a", "b"]} for _ in range(properties)}
    return {"type": "object", "properties": members}


def with_tools(count: int, **fields: Any) -> Json:
    tools = [{"function": {"name": f"f{index}", "parameters": schema(1)}} for index in range(count)]
    return said(tools=tools, **fields)


def with_format(properties: int) -> Json:
    described = {"name": "answer", "schema": schema(properties)}
    return {"response_format": {"type": "json_schema", "json_schema": described}, "max_tokens": 1}


def with_nesting(levels: int) -> Json:
    nested: Json = {}
    for _ in range(levels):
        nested = {"items": nested}
    return said(tools=[{"function": {"name": "f", "parameters": nested}}])


def with_stops(size: int) -> Json:
    """1,000 strings of so many bytes, and so many tokens. Half of them all but match throughout."""
    almost = [f"{index:04}".rjust(size, "a") for index in range(500)]
    stops = almost + [stop[::-1] for stop in almost]
    return {"stop": stops, "max_tokens": size, "logit_bias": {LETTER: 100}}


def stall_bodies(server: Server, size: int) -> int:
    """40 bodies that each lack their last byte. Gives the first refusal, if a small one passes."""
    head = f"POST {CHAT} HTTP/1.1\r\ncontent-length: {size + 1}\r\n\r\n".encode()
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(server.connect()) for _ in range(40)]
        for it in sockets:
            it.sendall(head)
            for sent in range(0, size, MIB):
                if not select.select([it], [], [], 0)[0]:
                    it.sendall(bytes(min(MIB, size - sent)))
        server.settle()
        if server.status("/tokenize", {"prompt": "a"}) != 200:
            raise OSError("a small request was refused")
        refused = select.select(sockets, [], [], 0)[0]
        return int(refused[0].recv(12).split()[1]) if refused else 200


def idle_sockets(server: Server, count: int) -> int:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(server.connect())
        return server.status("/health")


@dataclass
class Row:
    name: str
    load: Load
    usual: int
    # A size past the limit, if there is one, and the status that it must get.
    past: int | None
    refusal: int = 400
    template: str | None = None


ROWS = [
    Row("body", complete(lambda n: {"user": "x" * n}), 2 * MIB, 65 * MIB, 413),
    Row("text", post("/tokenize", lambda n: {"prompt": "a word" * (n // 6)}), 24_000, 30 * MIB),
    Row("json-values", post("/detokenize", lambda n: {"tokens": [LETTER] * n}), 80_000, 3 << 20),
    Row("json-depth", post("/tokenize", with_nesting), 12, 200),
    Row("messages", post("/tokenize", history), 400, 30_000),
    Row(
        "template-steps",
        post("/tokenize", lambda n: said(chat_template_kwargs={"rounds": n // 1000})),
        100_000,
        100_000_000,
        template=LOOP,
    ),
    Row("tools", post("/tokenize", with_tools), 400, 30_000),
    Row("forced-tools", post(CHAT, lambda n: with_tools(n, tool_choice="required")), 10, 30_000),
    Row("schema", complete(with_format), 50, 100_000),
    Row("choices", complete(lambda n: {"n": n}), 16, 1_000_000),
    Row("stop-strings", complete(with_stops), 100, 10_000),
    Row(
        "continuation-bytes",
        complete(lambda n: {"max_tokens": n, "logit_bias": {CONTINUATION: 100}}),
        1000,
        None,
    ),
    Row(
        "stop-token-ids",
        complete(lambda n: {"stop_token_ids": [7] * n, "logit_bias": {LETTER: 100}}),
        100,
        1_000_000,
    ),
    Row("logit-bias", complete(lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}), 38, 100_000),
    Row("logprobs", complete(lambda n: {"n": n, "max_tokens": 100, "logprobs": 20}), 4, 1024),
    Row(
        "echoed-logprobs",
        complete(lambda n: {"prompt": [LETTER] * n, "echo": True, "logprobs": 20}),
        400,
        200_000,
    ),
    Row("stalled-bodies", stall_bodies, 800 << 10, 60 * MIB, 503),
    # Past this limit it is the idle sockets that go, and the next client is served.
    Row("idle-sockets", idle_sockets, 70, DESCRIPTORS + 6, 200),
    Row("headers", lambda server, n: server.status("/health", cookie="x" * n), 6000, MIB, 431),
]


def measure(binary: str, row: Row, size: int) -> tuple[float, int]:
    """The CPU seconds of one run, and the peak of memory above idle in bytes."""
    with serving(binary, row.template) as server:
        # What is built on first use belongs to neither size.
        row.load(server, row.usual // 10)
        server.settle()
        server.reset_peak()
        idle, started, runs, peak = server.memory("VmRSS"), server.cpu_seconds(), 0, 0
        while runs == 0 or server.cpu_seconds() - started < MEASURABLE_SECONDS:
            if (status := row.load(server, size)) != 200:
                raise OSError(f"size {size} got a {status}")
            runs += 1
            # Of one run, since later ones fill other threads' arenas.
            peak = peak or max(server.memory("VmHWM") - idle, MEASURABLE_BYTES)
        server.settle()
        return (server.cpu_seconds() - started) / runs, peak


def go_past(binary: str, row: Row, size: int) -> tuple[int, float]:
    """The status, and the seconds that it took. The server must go on afterwards."""
    with serving(binary, row.template) as server:
        cap = server.memory("VmData") + MEMORY_CAP
        resource.prlimit(server.pid, resource.RLIMIT_DATA, (cap, cap))
        started = time.monotonic()
        status, took = row.load(server, size), time.monotonic() - started
        if complete(lambda _: {})(server, 0) != 200:
            raise OSError("the next request failed")
        return status, took


def check(binary: str, row: Row) -> Iterator[tuple[str, bool]]:
    """The cells of a row of the table, each with whether it passes."""
    (cpu, peak), (more_cpu, more_peak) = (measure(binary, row, row.usual * it) for it in (1, 10))
    for usual, more in [(cpu * 1e3, more_cpu * 1e3), (peak / MIB, more_peak / MIB)]:
        yield f"{usual:8.2f} {more:8.2f} {more / usual:5.1f}", more / usual <= MAX_RATIO
    if row.past is None:
        yield f"{'no limit':>24}", True
        return
    status, took = go_past(binary, row, row.past)
    yield f"{row.past:10} {status:6} {took:6.2f}", status == row.refusal and took <= QUICK_SECONDS


def main() -> None:
    names = [row.name for row in ROWS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the laguna-rt to measure")
    parser.add_argument("rows", nargs="*", help=f"some of {', '.join(names)} [default: all]")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(names):
        parser.error(f"there is no row {', '.join(sorted(unknown))}")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))

    costs = "  ".join(f"{unit:>8} {'at 10x':>8} ratio" for unit in ["CPU ms", "MiB"])
    print(f"{'':18} {'usual':>8}  {costs}  {'past':>10} status      s")
    failed = []
    for row in (row for row in ROWS if row.name in (arguments.rows or names)):
        cells = []
        try:
            for cell in check(str(Path(arguments.binary).resolve()), row):
                cells.append(cell)
        except (OSError, http.client.HTTPException) as error:
            cells.append((str(error), False))
        passes = all(is_good for _, is_good in cells)
        failed += [] if passes else [row.name]
        text = "  ".join(text for text, _ in cells)
        print(f"{row.name:18} {row.usual:8}  {text}  {'ok' if passes else 'FAILS'}", flush=True)
    if failed:
        raise SystemExit(f"failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
