"""Agents that go through their rehearsed turns, all at once."""

import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from local_server import Json, LocalServer
from soaking.apis import APIS, Api, Reply
from soaking.rehearsal import Pages, Turn


class Agents:
    def __init__(self, server: LocalServer, total: int, deadline: float) -> None:
        """The log is closed after half of `total` turns. `deadline` is on the monotonic clock."""
        self.server, self.total, self.deadline = server, total, deadline
        self.errors: list[str] = []
        self.differences: list[str] = []
        self.cached = self.cacheable = 0
        # The server's memory after each turn.
        self.memory: list[int] = []
        self._finished = Pages()
        self._lock = threading.Lock()

    def run(self, conversations: list[list[Turn]], first_api: int = 0) -> None:
        with ThreadPoolExecutor(len(conversations)) as pool:
            list(pool.map(self._converse, conversations, range(first_api, 1 << 30)))

    def _converse(self, turns: list[Turn], number: int) -> None:
        api = APIS[number % len(APIS)]
        for turn in turns:
            try:
                self._take(turn, api)
            except (OSError, http.client.HTTPException, LookupError, ValueError) as error:
                self.errors.append(f"{api.path}: {error!r}")
                return
            if turn.sub_agents:
                self.run(turn.sub_agents, number)

    def _take(self, turn: Turn, api: Api) -> None:
        if time.monotonic() > self.deadline:
            raise TimeoutError("the time is up")
        if turn.is_cancelled:
            with self.server.open(api.path, api.body(turn.request, True)) as abandoned:
                abandoned.read(1)
        with self._lock:
            # The last token of a prompt is always computed.
            cacheable = self._finished.known(turn.prompt[:-1])
        reply = self._ask(turn, api)
        expected = turn.expected
        with self._lock:
            self._finished.add(turn.computed)
            self.cacheable += cacheable
            self.cached += min(reply.cached_tokens, cacheable)
            if (reply.message, reply.prompt_tokens) != (expected.message, expected.prompt_tokens):
                self.differences.append(f"{api.path}: {reply}, but alone {expected}")
            self.memory.append(self.server.memory())
            if len(self.memory) == self.total // 2:
                self.server.close_log()

    def _ask(self, turn: Turn, api: Api) -> Reply:
        with self.server.open(api.path, api.body(turn.request, turn.is_streamed)) as reply:
            text = reply.read().decode()
            if reply.status != 200:
                raise ValueError(f"{reply.status} {text}")
        if not turn.is_streamed:
            return api.read([json.loads(text)])
        lines = [line[6:] for line in text.split("\n") if line.startswith("data: {")]
        events: list[Json] = [json.loads(line) for line in lines]
        for event in events:
            if error := event.get("error") or event.get("response", {}).get("error"):
                raise ValueError(error)
        return api.read(events)
