"""Fast prefill on emulated CUDA, with a trained model. It runs with `pytest -m slow`."""

import subprocess
import sys

import pytest
from conftest import BINARY, ROOT


@pytest.mark.slow
def test_it_moves_granite_less_than_the_q8_0_of_llama_cpp_does():
    script = [sys.executable, ROOT / "scripts/kl_divergence.py", "--binary", BINARY, "--check"]
    options = ["--backend", "emulated-cuda", "--q8_0", "--window", "256", "--windows", "1"]
    subprocess.run([*script, *options, ROOT / "LICENSE"], check=True)
