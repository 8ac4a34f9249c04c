#!/usr/bin/env python3
"""A working day in small: many simulated agents on one server, on loopback. It needs Linux.

The agents use all three APIs. They send images, fork sub-agents, edit their histories and cancel
requests, while other clients stall, and halfway through the server's log is closed. Each request
is first sent alone, to a server without a cache or drafts. That gives the reply to expect, and
the size of a cache that just holds the conversations.
"""

import argparse
import random
import sys
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from local_server import LocalServer, serving
from soaking.agents import Agents
from soaking.nuisance import stall
from soaking.rehearsal import PAGE, Pages, Turn, rehearse

MODEL = ["builtin", "--precision", "exact"]
LEAST_CACHED = 0.95
MOST_GROWTH = 0.05
MIB = 1 << 20


def every_turn(conversations: list[list[Turn]]) -> Iterator[Turn]:
    for turn in (turn for turns in conversations for turn in turns):
        yield turn
        yield from every_turn(turn.sub_agents)


def tokens_to_hold(conversations: list[list[Turn]]) -> int:
    """Each agent's longest history, with what they share counted once."""
    pages = Pages()
    for turns in conversations:
        pages.add(max((turn.computed for turn in every_turn([turns])), key=len))
    # A history's last page is not whole.
    return (len(pages.numbers) + len(conversations)) * PAGE


def fill_cache(server: LocalServer, tokens: int, context: int) -> None:
    """Leaves it as a morning's work would: every page used, by conversations that have ended."""
    rng, length = random.Random(0), min(400, context - 1)
    for _ in range(tokens // length + 1):
        prompt = rng.choices(range(100, 2000), k=length)
        server.ask("/v1/completions", {"prompt": prompt, "max_tokens": 1})


def is_idle_soon(server: LocalServer) -> bool:
    gauges = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    for _ in range(300):
        if not any(map(server.metric, gauges)):
            return True
        time.sleep(0.1)
    return False


def soak(binary: str, agents: int, count: int, seconds: float) -> dict[str, bool]:
    """Gives each finding, and whether it is as it should be."""
    deadline = time.monotonic() + seconds
    conversations = []
    plainly = ["--num-speculative-tokens", "0", "--no-enable-prefix-caching"]
    with serving(binary, *MODEL, *plainly) as alone:
        for agent in range(agents):
            if time.monotonic() > deadline:
                return {"the time was up during the solo runs": False}
            conversations.append(rehearse(alone, agent, count))
    turns = list(every_turn(conversations))
    tokens = tokens_to_hold(conversations)
    context = max(len(turn.prompt) + turn.request.max_tokens for turn in turns) + 1
    edits, cancels = sum(it.is_edit for it in turns), sum(it.is_cancelled for it in turns)
    forks = sum(len(turn.sub_agents) for turn in turns)
    images = sum(turn.request.history[-1].has_image for turn in turns)
    calls = sum(len(turn.expected.message.calls) for turn in turns)
    work = f"{calls} calls, {images} images, {forks} sub-agents, {edits} edits, {cancels} cancels"

    sizes = ["--max-total-tokens", str(tokens), "--max-model-len", str(context)]
    with serving(binary, *MODEL, *sizes) as server, ThreadPoolExecutor(1) as pool:
        fill_cache(server, tokens, context)
        crowd, has_ended = Agents(server, len(turns), deadline), threading.Event()
        stalled = pool.submit(stall, server, has_ended)
        try:
            crowd.run(conversations)
        finally:
            has_ended.set()
        for problem in crowd.errors + crowd.differences:
            print(problem)
        if crowd.errors:
            return {f"{len(crowd.errors)} conversations ended with an error": False}
        half = len(crowd.memory) // 2
        early, late = max(crowd.memory[:half]), max(crowd.memory[half:])
        share, same = crowd.cached / crowd.cacheable, len(turns) - len(crowd.differences)
        preemptions = server.metric("num_preemptions_total")
        return {
            f"{len(turns)} turns without an error: {work}": all(
                [calls, images, forks, edits, cancels]
            ),
            f"{stalled.result()} stalled sockets, and a closed log": server.has_closed_log(),
            f"{same} replies equal their solo runs": same == len(turns),
            f"{share:.2%} of {crowd.cacheable} tokens that could be cached were, in a cache of "
            f"{tokens}, with {preemptions:.0f} preemptions": share >= LEAST_CACHED,
            f"memory peaked at {early / MIB:.1f} MiB in the first half, and {late / MIB:.1f} in "
            "the second": late <= early * (1 + MOST_GROWTH),
            "no request or page is left": is_idle_soon(server),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", help="the laguna-rt to try")
    parser.add_argument("--agents", type=int, default=32)
    parser.add_argument("--turns", type=int, default=30, help="of each agent")
    parser.add_argument("--seconds", type=float, default=1800, help="after which it fails")
    arguments = parser.parse_args()
    findings = soak(arguments.binary, arguments.agents, arguments.turns, arguments.seconds)
    for finding, is_good in findings.items():
        print(f"{'ok' if is_good else 'FAILED':6} {finding}")
    sys.exit(not all(findings.values()))


if __name__ == "__main__":
    main()
