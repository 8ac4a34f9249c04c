"""Runs `laguna-rt serve` on loopback, for the scripts that measure it. It needs Linux."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Only a hung server is silent for this long.
PATIENCE_SECONDS = 300

Json = dict[str, Any]


class LocalServer:
    def __init__(self, process: "subprocess.Popen[str]") -> None:
        assert process.stderr
        self.pid, self._stderr = process.pid, process.stderr
        self.log: list[str] = []
        self._stop_reading = threading.Event()
        for line in self._stderr:
            self.log.append(line)
            if ready := re.search(r"ready: .*:(\d+)/v1", line):
                self.port = int(ready[1])
                threading.Thread(target=self._read_log, daemon=True).start()
                return
        raise SystemExit("".join(self.log))

    def _read_log(self) -> None:
        with self._stderr:
            while not self._stop_reading.is_set() and (line := self._stderr.readline()):
                self.log.append(line)

    def close_log(self) -> None:
        """Closes the reading end of the server's standard error, after its next line."""
        self._stop_reading.set()

    def has_closed_log(self) -> bool:
        return self._stderr.closed

    @contextlib.contextmanager
    def open(
        self, path: str, request: Json | None = None, headers: dict[str, str] | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Sends all of a request before it looks for the reply, as most clients do."""
        connection = http.client.HTTPConnection(f"127.0.0.1:{self.port}", timeout=PATIENCE_SECONDS)
        with contextlib.closing(connection):
            method, body = ("GET", None) if request is None else ("POST", json.dumps(request))
            connection.request(method, path, body, headers or {})
            with connection.getresponse() as reply:
                yield reply

    def ask(self, path: str, request: Json) -> Json:
        with self.open(path, request) as reply:
            if reply.status != 200:
                raise SystemExit(f"{path}: {reply.status} {reply.read().decode()}")
            return json.load(reply)

    def metric(self, name: str) -> float:
        """The sum of all series of `vllm:NAME`."""
        with self.open("/metrics") as reply:
            values = re.findall(rf"^vllm:{name}{{.*}} (\S+)$", reply.read().decode(), re.MULTILINE)
        assert values, f"there is no metric {name}"
        return sum(map(float, values))

    def connect(self) -> socket.socket:
        return socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS)

    def memory(self, name: str = "VmRSS") -> int:
        """In bytes."""
        status = Path(f"/proc/{self.pid}/status").read_text()
        return int(status.split(f"{name}:")[1].split()[0]) << 10

    def device_threads(self) -> list[Path]:
        """The CPU device's threads are started by the engine's, and have its name."""
        engines = []
        for thread in sorted(Path(f"/proc/{self.pid}/task").iterdir(), key=lambda it: int(it.name)):
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                if (thread / "comm").read_text() == "engine\n":
                    engines.append(thread)
        return engines[1:]


def thread_seconds(thread: Path) -> float:
    """The CPU time of a thread, by its folder in /proc."""
    return int((thread / "schedstat").read_text().split()[0]) / 1e9


@contextlib.contextmanager
def serving(binary: str | Path, *arguments: str | Path, **options: Any) -> Iterator[LocalServer]:
    """Serves on the CPU device. `options` are those of `subprocess.Popen`."""
    command = [binary, "serve", *arguments, "--backend", "cpu", "--port", "0"]
    unwanted = {"RUST_LOG", "LAGUNA_API_KEY"}
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    process = subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=environment, **options
    )
    try:
        yield LocalServer(process)
    finally:
        process.kill()
        process.wait()
