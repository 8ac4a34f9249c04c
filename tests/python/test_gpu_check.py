"""scripts/gpu-check, on a stand-in that runs on the CPU whatever is asked of CUDA."""

import json
import os
import subprocess
import sys

from conftest import BINARY, ROOT

from gpu_check import agenda
from gpu_check.report import anonymous

SUMS = [{"rows": rows, "received_bytes": 21504 * rows, "seconds": 1e-5 * rows} for rows in (1, 8)]
LINKS = {
    "cards": 2,
    "tensor": 2,
    "transports": [
        {"name": "mailbox", "phase": "decode", "chosen": True, "error": None, "sums": SUMS},
        {"name": "peer", "phase": "decode", "chosen": False, "error": "no peer access", "sums": []},
    ],
}


def check(tmp_path, *arguments, fault=":"):
    """Gives the exit status, the report, and each check's result and summary by its name."""
    tools = {
        "laguna-rt": f"""
            [[ $1 == links ]] && echo '{json.dumps(LINKS)}' && exit
            {fault}
            exec '{BINARY}' "${{@/#cuda/cpu}}" """,
        "nvidia-smi": "printf 'RTX 3090, 24576 MiB\\n%.0s' 1 2",
    }
    for name, text in tools.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{text}\n")
        (tmp_path / name).chmod(0o755)
    out = tmp_path / "report.md"
    command = [sys.executable, ROOT / "scripts/gpu-check", tmp_path / "laguna-rt", "--out", out]
    environment = {**os.environ, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    done = subprocess.run([*command, "--backend", "cuda", "--tiny", *arguments], env=environment)
    report = out.read_text()
    rows = [line.split(" | ") for line in report.splitlines() if line.startswith("| cuda")]
    return done.returncode, report, {row[1]: (row[2], row[4]) for row in rows}


def test_a_transport_that_changes_bits_fails(tmp_path):
    fault = '[[ $LAGUNA_CUDA_TRANSPORT == nccl ]] && set -- "$@" --precision exact'
    status, report, results = check(tmp_path, "--only", "bits at 2x1, transport", fault=fault)
    assert status == 1
    assert results["bits at 2x1, transport mailbox"][0] == "ok"
    result, summary = results["bits at 2x1, transport nccl"]
    assert result == "FAILED" and "differs from that of the host transport" in summary
    assert str(tmp_path) not in report and str(ROOT) not in report


def test_a_hang_fails_and_what_has_no_time_left_is_listed(tmp_path):
    fault = "[[ $1 == dump ]] && exec sleep 60"
    status, _, results = check(tmp_path, "--seconds", "2", fault=fault)
    assert status == 1
    assert results["golden s-w8a16, prefill"][0] == "FAILED"
    assert results["time xs-2.1"] == ("not run", "no time was left |")


def test_plan_takes_what_was_measured(tmp_path):
    status, report, results = check(tmp_path, "--only", "links")
    assert status == 0 and "peer in decode: no peer access" in results["links"][1]
    (tmp_path / "real.md").write_text(report.replace('"is_real": false', '"is_real": true'))
    command = [BINARY, "plan", "xs-2.1", "--layers", "1", "--rig", "2x3090", "--measured"]
    text = subprocess.check_output([*command, tmp_path / "real.md"], text=True)
    assert "a sum or exchange in decode: measured by gpu-check" in text


def test_the_host_tier_is_timed(tmp_path):
    status, _, results = check(tmp_path, "--only", "host tier")
    result, summary = results["the cache's host tier at 2x1"]
    assert (status, result) == (0, "ok") and "s to copy back" in summary


def test_every_fast_path_is_on_the_agenda():
    command = [BINARY, "plan", "xs-2.1", "--layers", "1", "--rig", "1x3090"]
    environment = {**os.environ, "LAGUNA_CUDA_PLAIN": "?"}
    refusal = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    names = refusal.strip().rpartition(": ")[2].split(", ")
    on_cuda = [*agenda.ON_ONE_CARD, *agenda.ACROSS_CARDS, agenda.FETCHES]
    assert sorted(names) == sorted([*on_cuda, *agenda.ON_WGPU])


def test_a_report_names_no_user_and_no_folder(monkeypatch):
    monkeypatch.setenv("USER", "alice")
    text = "/data/my models/rt ran as alice; /mnt/alice/lib/libnccl.so.2, /dev/shm/x, 8 GB/s"
    expected = "laguna-rt ran as USER; .../libnccl.so.2, /dev/shm/x, 8 GB/s"
    assert anonymous(text, "/data/my models/rt") == expected
