"""Whole tiny models, against the logits that transformers gave."""

from __future__ import annotations

import json
import math
import statistics
import tempfile
from array import array
from pathlib import Path

from .rig import GOLDEN, Failure, Rig

EXACT_TOLERANCE = 1e-3
# Of the median row. Rounding changes the experts of some rows of these random models.
FAST_TOLERANCE = 0.25
DRAFTERS = {"s-bf16": "s-dflash", "odd-shapes": "odd-dflash"}


def read_tensors(path: Path) -> dict[str, list[float]]:
    """The F32 and I32 tensors of a safetensors file, flattened."""
    data = path.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        code = {"F32": "f", "I32": "i"}.get(entry.get("dtype"))
        if code:
            first, end = entry["data_offsets"]
            tensors[name] = list(map(float, array(code, data[start + first : start + end])))
    return tensors


def differences(found: list[float], expected: list[float]) -> list[float]:
    if len(found) != len(expected) or not all(map(math.isfinite, found)):
        raise Failure("logits are missing, or not finite")
    return [abs(value - expected[index]) for index, value in enumerate(found)]


def dump(
    rig: Rig, case: str, ids: list[float], flags: list[str], transport: str, plain: str
) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as folder:
        tokens, out = Path(folder, "tokens.json"), Path(folder, "out.safetensors")
        tokens.write_text(json.dumps([int(token) for token in ids]))
        files = ["--tokens", str(tokens), "--out", str(out)]
        rig.run([rig.binary, "dump", str(GOLDEN / case), *flags, *files], transport, plain)
        return read_tensors(out)


def exact(rig: Rig, case: str, flags: list[str], transport: str = "", plain: str = "") -> str:
    expected = read_tensors(GOLDEN / case / "expected.safetensors")
    wanted, flags = {"logits": expected["logits"]}, [*flags, "--precision", "exact"]
    if case in DRAFTERS:
        drafts = read_tensors(GOLDEN / DRAFTERS[case] / "expected.safetensors")
        lengths = ",".join(str(int(length)) for length in drafts["context_lengths"])
        flags += ["--draft", str(GOLDEN / DRAFTERS[case]), "--draft-at", lengths]
        wanted["draft_logits"] = drafts["logits"]
    found = dump(rig, case, expected["input_ids"], flags, transport, plain)
    error = max(max(differences(found[name], values)) for name, values in wanted.items())
    if found["experts"] != expected["experts"]:
        raise Failure(f"other experts were chosen; logits differ by {error:.1e}")
    if error > EXACT_TOLERANCE:
        raise Failure(f"logits differ by {error:.1e}")
    return f"logits within {error:.1e}"


def fast(rig: Rig, case: str, flags: list[str], transport: str = "", plain: str = "") -> str:
    expected = read_tensors(GOLDEN / case / "expected.safetensors")
    found = dump(rig, case, expected["input_ids"], flags, transport, plain)
    errors = differences(found["logits"], expected["logits"])
    width = len(errors) // len(expected["input_ids"])
    rows = [max(errors[start : start + width]) for start in range(0, len(errors), width)]
    median = statistics.median(rows)
    if median > FAST_TOLERANCE:
        raise Failure(f"the median row's logits differ by {median:.1e}")
    return f"the median row's logits within {median:.1e}"
