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
import resource
import select
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from local_server import Json, LocalServer, serving, thread_seconds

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

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
# The model's tokens are bytes. These are `a`, and 0xa1, which can only continue a character.
LETTER, CONTINUATION = 134, 164
LOOP = "{% for _ in range(rounds) %}{% for _ in range(1000) %}{% endfor %}{% endfor %}Hi"

# Makes each schema new, so that no cache of grammars can answer.
serial = itertools.count()


def status_of(server: LocalServer, path: str, request: Json | None = None, cookie: str = "") -> int:
    with server.open(path, request, {"cookie": cookie}) as reply:
        reply.read()
        return reply.status


def cpu_seconds(server: LocalServer) -> float:
    # The clock of the whole process also counts the threads that have ended.
    whole = time.clock_gettime(~server.pid << 3 | 2)
    return whole - sum(map(thread_seconds, server.device_threads()))


def settle(server: LocalServer) -> None:
    """Waits until it has dealt with what it was sent."""
    before = -1.0
    while (now := cpu_seconds(server)) - before > 0.001:
        before = now
        time.sleep(0.02)


@contextlib.contextmanager
def fresh_server(binary: str, template: str | None) -> Iterator[LocalServer]:
    def limit_descriptors() -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, (DESCRIPTORS, DESCRIPTORS))

    # Look-up drafts would put many of a repetitive answer's tokens into one step.
    flags = ["--max-model-len", "262144", "--max-num-seqs", "4", "--num-speculative-tokens", "0"]
    with tempfile.TemporaryDirectory() as folder:
        if template:
            (Path(folder) / "template").write_text(template)
            flags += ["--chat-template", f"{folder}/template"]
        with serving(binary, MODEL, *flags, preexec_fn=limit_descriptors) as server:
            yield server


# Does something of a size to a server, and gives the status that came of it.
Load = Callable[[LocalServer, int], int]


def post(path: str, request: Callable[[int], Json]) -> Load:
    return lambda server, size: status_of(server, path, request(size))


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


def stall_bodies(server: LocalServer, size: int) -> int:
    """40 bodies that each lack their last byte. Gives the first refusal, if a small one passes."""
    head = f"POST {CHAT} HTTP/1.1\r\ncontent-length: {size + 1}\r\n\r\n".encode()
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(server.connect()) for _ in range(40)]
        for it in sockets:
            it.sendall(head)
            for sent in range(0, size, MIB):
                if not select.select([it], [], [], 0)[0]:
                    it.sendall(bytes(min(MIB, size - sent)))
        settle(server)
        if status_of(server, "/tokenize", {"prompt": "a"}) != 200:
            raise OSError("a small request was refused")
        refused = select.select(sockets, [], [], 0)[0]
        return int(refused[0].recv(12).split()[1]) if refused else 200


def idle_sockets(server: LocalServer, count: int) -> int:
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            stack.enter_context(server.connect())
        return status_of(server, "/health")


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
    Row("headers", lambda server, n: status_of(server, "/health", cookie="x" * n), 6000, MIB, 431),
]


def measure(binary: str, row: Row, size: int) -> tuple[float, int]:
    """The CPU seconds of one run, and the peak of memory above idle in bytes."""
    with fresh_server(binary, row.template) as server:
        # What is built on first use belongs to neither size.
        row.load(server, row.usual // 10)
        settle(server)
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # Resets the peak.
        idle, started, runs, peak = server.memory("VmRSS"), cpu_seconds(server), 0, 0
        while runs == 0 or cpu_seconds(server) - started < MEASURABLE_SECONDS:
            if (status := row.load(server, size)) != 200:
                raise OSError(f"size {size} got a {status}")
            runs += 1
            # Of one run, since later ones fill other threads' arenas.
            peak = peak or max(server.memory("VmHWM") - idle, MEASURABLE_BYTES)
        settle(server)
        return (cpu_seconds(server) - started) / runs, peak


def go_past(binary: str, row: Row, size: int) -> tuple[int, float]:
    """The status, and the seconds that it took. The server must go on afterwards."""
    with fresh_server(binary, row.template) as server:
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
