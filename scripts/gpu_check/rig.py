"""The machine under test: its cards, running commands on it, and what they have found so far."""

from __future__ import annotations

import json
import os
import re
import shlex
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
GOLDEN = ROOT / "tests" / "data" / "golden"

OK, FAILED, NOT_RUN = "ok", "FAILED", "not run"
# A check that takes this part of the whole time is taken to hang.
HANG_SHARE = 1 / 4
CARD_FIELDS = (
    "name,driver_version,memory.total,power.limit,pcie.link.gen.max,pcie.link.width.current"
)


class Failure(Exception):
    pass


class NotRun(Exception):
    pass


@dataclass
class Check:
    backend: str
    name: str
    # Gives a summary.
    run: Callable[[], str]


@dataclass
class Outcome:
    result: str
    summary: str
    seconds: float = 0
    transcript: str = ""


class Rig:
    def __init__(
        self, binary: str, seconds: float, most_cards: int | None, layers: int, is_tiny: bool
    ) -> None:
        self.binary, self.layers, self.is_tiny = binary, layers, is_tiny
        self.is_emulated = "LAGUNA_EMULATOR" in os.environ
        self.patience, self.end = seconds * HANG_SHARE, time.monotonic() + seconds
        self.check_end, self.transcript = self.end, ""
        # Results that later checks compare theirs with, and those that `laguna-rt plan` takes.
        self.found: dict[str, Any] = {}
        self.measured: dict[str, Any] = {}

        self.ask([binary, "--version"])
        cards = self.ask(["nvidia-smi", f"--query-gpu={CARD_FIELDS}", "--format=csv"])
        self.ask(["nvidia-smi", "topo", "-m"])
        self.description = self.transcript
        sizes = [int(size) for size in re.findall(r"(\d+) MiB", cards)]
        self.card_gib = min(sizes, default=24 << 10) / 1024
        count = 8 if self.is_emulated else len(sizes)
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is not None:
            count = min(count, len(visible.split(",")) if visible else 0)
        self.has_cuda = count > 0
        self.cards = max(1, min(count, most_cards or count))
        # The cards that share a layer. One card stands in for two.
        self.tensor = max(2, min(8, 1 << self.cards.bit_length() - 1))

    def flags(self, backend: str, tensor: int = 1, pipeline: int = 1) -> list[str]:
        """For a layout. With too few cards, ids repeat."""
        cards = self.cards if backend == "cuda" else 1
        ids = ",".join(str(card % cards) for card in range(tensor * pipeline))
        sizes = ["--tensor-parallel-size", str(tensor), "--pipeline-parallel-size", str(pipeline)]
        return ["--backend", backend, "--device-ids", ids, *sizes]

    def attempt(self, check: Check, is_asked_for: bool) -> Outcome:
        started, self.transcript = time.monotonic(), ""
        if check.backend == "cuda" and not (self.has_cuda or is_asked_for):
            return Outcome(NOT_RUN, "nvidia-smi shows no card")
        if started >= self.end:
            return Outcome(NOT_RUN, "no time was left")
        self.check_end = min(self.end, started + self.patience)
        try:
            result, summary = OK, check.run()
        except Failure as failure:
            result, summary = FAILED, str(failure)
        except NotRun as reason:
            result, summary = NOT_RUN, str(reason)
        # A path that fails its start-up check is only logged, and a plainer one runs in its place.
        if warnings := re.findall(r" WARN (?!for a turn)(.*)", self.transcript):
            summary += f"; the log warns: {warnings[0]}"
        return Outcome(result, summary, time.monotonic() - started, self.transcript)

    def run(self, command: list[str], transport: str = "", plain: str = "") -> str:
        """Gives its output. `plain` names the fast paths to turn off."""
        asked = {"LAGUNA_CUDA_TRANSPORT": transport, "LAGUNA_CUDA_PLAIN": plain}
        asked = {name: value for name, value in asked.items() if value}
        variables = {**os.environ, **asked, "NO_COLOR": "1", "RUST_LOG": "laguna=info"}
        words = [*(f"{name}={value}" for name, value in asked.items()), shlex.join(command)]
        self.transcript += f"$ {' '.join(words)}\n"
        seconds = max(0.0, self.check_end - time.monotonic())
        try:
            done = subprocess.run(command, capture_output=True, timeout=seconds, env=variables)
        except subprocess.TimeoutExpired as late:
            self.transcript += ((late.stderr or b"") + (late.stdout or b"")).decode(
                errors="replace"
            )
            if self.check_end == self.end:
                raise NotRun("the time ran out before it was done") from None
            raise Failure(f"not done after {self.patience:.0f} s") from None
        except OSError as error:
            self.transcript += f"{error.strerror}\n"
            raise Failure(str(error)) from None
        log, output = (text.decode(errors="replace") for text in (done.stderr, done.stdout))
        self.transcript += log + in_one_line_if_json(output)
        if done.returncode:
            errors = re.findall(r"^error: (.*)", log, re.MULTILINE)
            raise Failure(errors[-1] if errors else f"exit status {done.returncode}")
        return output

    def run_json(self, command: list[str], transport: str = "", plain: str = "") -> Any:
        try:
            return json.loads(self.run(command, transport, plain))
        except ValueError:
            raise Failure("its output is not JSON") from None

    def ask(self, command: list[str]) -> str:
        """For what only describes the machine, and may be missing."""
        self.check_end = min(self.end, time.monotonic() + 15)
        try:
            return self.run(command)
        except (Failure, NotRun):
            return ""


def in_one_line_if_json(output: str) -> str:
    try:
        return json.dumps(json.loads(output), separators=(",", ":")) + "\n"
    except ValueError:
        return output
