"""The report, which is for publishing: it names no user, host or folder."""

from __future__ import annotations

import json
import os
import platform
import re
from pathlib import Path

from .rig import FAILED, GOLDEN, NOT_RUN, OK, Check, Outcome, Rig

ESCAPES = re.compile(r"\x1b\[[0-9;]*m")
# All but the last part of an absolute path, unless that is the system's.
FOLDERS = re.compile(r"(?<![\w.:/])(?:/(?!dev/|proc/|sys/)|[A-Z]:\\)(?:[^\s/\\'\":]+[/\\])+")


def anonymous(text: str, binary: str) -> str:
    text = ESCAPES.sub("", text)
    # These come first, as they may hold spaces.
    for path, name in [(binary, "laguna-rt"), (GOLDEN, "golden"), (Path.home(), "/home/user")]:
        if len(str(path)) > 1:
            text = text.replace(str(path), name)
    text = FOLDERS.sub(".../", text)
    user = os.environ.get("USER") or os.environ.get("USERNAME")
    for private, name in [(platform.node(), "HOST"), (user, "USER")]:
        if private:
            text = re.sub(rf"(?<![\w-]){re.escape(private)}(?![\w-])", name, text)
    return text


class Report:
    """It is written after each check, so that a run that is cut short leaves one."""

    def __init__(self, rig: Rig, checks: list[Check], path: Path) -> None:
        self.rig, self.checks, self.path = rig, checks, path
        self.outcomes: list[Outcome] = []
        self.write()

    def add(self, check: Check, outcome: Outcome) -> None:
        print(f"{check.backend}: {check.name}: {outcome.result}: {outcome.summary}", flush=True)
        self.outcomes.append(outcome)
        self.write()

    def count(self, result: str) -> int:
        return sum(outcome.result == result for outcome in self.outcomes)

    def has_passed(self) -> bool:
        return self.count(OK) > 0 and self.count(FAILED) == 0

    def tally(self) -> str:
        passed, failed = self.count(OK), self.count(FAILED)
        return f"{passed} passed, {failed} failed, {len(self.checks) - passed - failed} not run"

    def write(self) -> None:
        rig = self.rig
        system = f"{platform.system()} {platform.release()} {platform.machine()}"
        parts = ["# gpu-check", f"{self.tally()}. {system}, {os.cpu_count()} logical cores."]
        if rig.is_emulated:
            parts.append("This ran on the CUDA emulator: no figure here is a speed.")
        elif rig.is_tiny:
            parts.append("This ran on tiny models: no time here says anything of the real ones.")
        parts.append(f"```\n{anonymous(rig.description, rig.binary).strip()}\n```")

        table = ["| Backend | Check | Result | Seconds | Summary |", "|---|---|---|---|---|"]
        details = []
        for index, check in enumerate(self.checks):
            is_done = index < len(self.outcomes)
            outcome = self.outcomes[index] if is_done else Outcome(NOT_RUN, "the run was cut short")
            summary = " ".join(anonymous(outcome.summary, rig.binary).replace("|", "/").split())
            cells = [check.backend, check.name, outcome.result, f"{outcome.seconds:.0f}", summary]
            table.append(f"| {' | '.join(cells)} |")
            if transcript := anonymous(outcome.transcript, rig.binary).strip():
                details.append(f"## {check.backend}: {check.name}\n\n```\n{transcript}\n```")

        is_real = not (rig.is_emulated or rig.is_tiny)
        measured = {"gpu_check": 1, "is_real": is_real, "cards": rig.cards, **rig.measured}
        parts += ["\n".join(table), "## For `laguna-rt plan --measured`"]
        parts += [f"```json\n{json.dumps(measured)}\n```", *details]
        self.path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
