"""The ways in which cards exchange values: their times, and that none changes a bit."""

from __future__ import annotations

import shutil
from collections.abc import Callable
from typing import Any

from .rig import GOLDEN, Failure, NotRun, Rig

# The first is the one that the others are compared with.
TRANSPORTS = ["host", "mailbox", "peer", "nccl"]


def links(rig: Rig) -> str:
    ids = ",".join(str(card % rig.cards) for card in range(rig.tensor))
    report = rig.found["links"] = rig.run_json([rig.binary, "links", "--device-ids", ids])
    if rig.cards > 1:
        sound = [transport for transport in report["transports"] if not transport["error"]]
        rig.measured["links"] = {**report, "transports": sound}

    def describe(transport: dict[str, Any]) -> str:
        name = f"{transport['name']} in {transport['phase']}" + " (chosen)" * transport["chosen"]
        times = [f"{1e6 * it['seconds']:.0f} us for {it['rows']}" for it in transport["sums"]]
        return f"{name}: {transport['error'] or ', '.join(times)}"

    summary = "a sum's time, by rows: " + "; ".join(map(describe, report["transports"]))
    # One that this machine lacks is no fault, but one that garbles or hangs is.
    if "failed its check" in rig.transcript:
        raise Failure(summary)
    return summary


def if_it_works(rig: Rig, transport: str, check: Callable[[], str]) -> str:
    if rig.cards == 1 and transport != "host":
        raise NotRun("it needs two cards")
    for entry in rig.found.get("links", {}).get("transports", []):
        if entry["name"] == transport and entry["error"]:
            raise NotRun(entry["error"])
    return check()


def digests(rig: Rig, transport: str = "", plain: str = "") -> dict[str, Any]:
    """At S's real widths, with a full and a sliding layer, and with a dense and a sparse one."""
    model = ["s-2.1", "--weights", "w8a16", "--layers", "2", "--load-format", "dummy"]
    if rig.is_tiny:
        model = tiny_digests()
    command = [rig.binary, "digests", *model, *rig.flags("cuda", rig.tensor)]
    found: dict[str, Any] = rig.run_json(command, transport, plain)
    if len(set(found["rows"].values())) > 1:
        raise Failure(f"steps of {', '.join(found['rows'])} rows give different bits")
    for name, kind in [("step", "one decode step"), ("prompt", "a prompt")]:
        if len(found[name]) > 1:
            raise Failure(f"repeats of {kind} gave {len(found[name])} different results")
    return found


def tiny_digests() -> list[str]:
    sizes = ["--repeats", "3", "--prompt-tokens", "96", "--max-num-batched-tokens", "64"]
    return [str(GOLDEN / "s-w8a16"), *sizes]


def same_bits(rig: Rig, transport: str) -> str:
    found = rig.found[transport] = digests(rig, transport)
    repeats = sum(found["step"].values())
    summary = f"the same at {', '.join(found['rows'])} rows, and in {repeats} repeats of a step"
    if transport == "host":
        return summary
    if "host" not in rig.found:
        return f"{summary}; there is no result of the host transport to compare with"
    # NCCL may add a prompt's parts in an order of its own.
    compare(found, rig.found["host"], ["rows", "step", "tokens"], "the host transport")
    return f"{summary}, and as through the host"


def unchanged_without(rig: Rig, path: str) -> str:
    """For a fast path that is to change no token."""
    reference = rig.found.get("host") or digests(rig, "host")
    # Log-probabilities that are put together from the cards' slices round differently.
    keys = ["tokens"] if path == "samples_slices" else ["rows", "step", "prompt", "tokens"]
    compare(digests(rig, "host", path), reference, keys, "a run with it")
    return f"the same {'sampled tokens' if keys == ['tokens'] else 'bits'} as with it"


def compare(found: dict[str, Any], reference: dict[str, Any], keys: list[str], name: str) -> None:
    if differing := [key for key in keys if found[key] != reference[key]]:
        raise Failure(f"`{differing[0]}` differs from that of {name}")


def sanitize(rig: Rig, tool: str) -> str:
    """On one card: the tool runs kernels in turn, and a mailbox would wait for ever."""
    if not (program := shutil.which("compute-sanitizer")) or rig.is_emulated:
        raise NotRun("it needs compute-sanitizer on the PATH, and a real card")
    command = [rig.binary, "digests", *tiny_digests(), *rig.flags("cuda")]
    rig.run([program, "--tool", tool, "--error-exitcode", "1", *command])
    return "it finds nothing"
