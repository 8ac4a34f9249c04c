"""The programs that are compared, each doing the same work.

The work is llama-bench's `pp512` and `tg64`: a prompt in one step with logits for its last row, and
64 steps of one row. Both start from an empty f16 cache. Only laguna-rt also samples and answers
over HTTP.
"""

import http.client
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from .install import Failure

PREFILL_TOKENS = 512
DECODE_TOKENS = 64
CONTEXT = PREFILL_TOKENS + DECODE_TOKENS
PROMPT = [100 + index * 7919 % 900 for index in range(PREFILL_TOKENS)]


class Rates(NamedTuple):
    """In tokens a second."""

    prefill: float
    decode: float


@dataclass
class Bench:
    """What all contenders on one backend are given."""

    model: Path
    threads: int
    variables: dict[str, str]


class Contender(Protocol):
    name: str

    def measure(self) -> Rates: ...

    def close(self) -> int:
        """Gives the most memory that it had resident, in bytes."""


class Process:
    """A child whose peak memory is known once it has ended."""

    def __init__(self, command: list[str], variables: dict[str, str]) -> None:
        self.errors = tempfile.NamedTemporaryFile()
        pipe = subprocess.PIPE
        self.command, environment = command, os.environ | variables
        self.child = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=self.errors, env=environment
        )
        assert self.child.stdin and self.child.stdout
        self.input, self.output = self.child.stdin, self.child.stdout
        self.peak_bytes = 0

    def log(self) -> str:
        return Path(self.errors.name).read_text(errors="replace")

    def failure(self, what: str) -> Failure:
        self.end()
        return Failure(f"{shlex.join(self.command)[:300]} {what}:\n{self.log()[-3000:]}")

    def end(self) -> int:
        """Gives its peak."""
        if self.child.returncode is None:
            # Popen's own methods would collect the child, and with it the figure.
            os.kill(self.child.pid, signal.SIGKILL)
            _, self.child.returncode, usage = os.wait4(self.child.pid, 0)
            self.peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return self.peak_bytes


class Laguna:
    """`laguna-rt serve`, timed by its client."""

    name = "laguna-rt"

    def __init__(self, bench: Bench, binary: str, backend: str) -> None:
        command = [binary, "serve", str(bench.model), "--backend", backend, "--port", "0"]
        command += ["--max-model-len", str(CONTEXT), "--max-num-seqs", "1", "--api-key", "bench"]
        self.process = Process([*command, "--no-enable-prefix-caching"], bench.variables)
        while not (ready := re.search(r"ready: .* at http://(\S+)/v1", self.process.log())):
            if self.process.child.poll() is not None:
                raise self.process.failure("did not start")
            time.sleep(0.05)
        self.address = ready[1]
        device = re.search(r"running on (.*): ", self.process.log())
        self.device = device[1] if device else backend

    def seconds(self, prompt: list[int], tokens: int) -> float:
        request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        headers = {"Authorization": "Bearer bench", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection(self.address)
        started = time.perf_counter()
        try:
            connection.request("POST", "/v1/completions", json.dumps(request), headers)
            reply = json.load(connection.getresponse())
        except (OSError, ValueError) as error:
            raise self.process.failure(f"did not answer ({error})") from None
        seconds = time.perf_counter() - started
        connection.close()
        if reply.get("usage", {}).get("completion_tokens") != tokens:
            raise self.process.failure(f"answered {reply}")
        return seconds

    def measure(self) -> Rates:
        prefill, decode = self.seconds(PROMPT, 1), self.seconds(PROMPT[:1], DECODE_TOKENS)
        return Rates(PREFILL_TOKENS / prefill, DECODE_TOKENS / decode)

    def close(self) -> int:
        return self.process.end()


class Bindings:
    """llama-cpp-python on the CPU. Its memory includes Python's and NumPy's."""

    def __init__(self, bench: Bench, python: Path, flash_attention: bool) -> None:
        self.name = "llama-cpp-python" + ", flash attention" * flash_attention
        options = {
            "model_path": str(bench.model),
            "n_ctx": CONTEXT,
            "n_batch": PREFILL_TOKENS,
            "n_threads": bench.threads,
            "n_threads_batch": bench.threads,
            "flash_attn": flash_attention,
        }
        job = json.dumps({"options": options, "prompt": PROMPT, "decode_tokens": DECODE_TOKENS})
        worker = Path(__file__).with_name("llama_cpp_worker.py")
        self.process = Process([str(python), str(worker), job], bench.variables)

    def measure(self) -> Rates:
        try:
            os.write(self.process.input.fileno(), b"\n")
            return Rates(*json.loads(self.process.output.readline()))
        except (OSError, ValueError):
            raise self.process.failure("gave no figures") from None

    def close(self) -> int:
        return self.process.end()


class LlamaBench:
    """llama.cpp on Vulkan, started anew for each measurement."""

    def __init__(
        self, bench: Bench, program: Path, flash_attention: bool, matrices: bool, is_slow: bool
    ) -> None:
        self.name = "llama-bench" + ", flash attention" * flash_attention
        self.name += ", cooperative matrices" * matrices
        self.variables = bench.variables | ({} if matrices else {"GGML_VK_DISABLE_COOPMAT": "1"})
        self.command = [str(program), "-m", str(bench.model), "-t", str(bench.threads)]
        self.command += ["-fa", str(int(flash_attention)), "-r", "1", "-o", "json"]
        if is_slow:
            # Its own warm-up is the whole prompt. Short tests before compile the same kernels.
            self.command += ["--no-warmup", "-p", "33", "-n", "2"]
        self.command += ["-p", str(PREFILL_TOKENS), "-n", str(DECODE_TOKENS)]
        self.peak_bytes = 0

    def measure(self) -> Rates:
        process = Process(self.command, self.variables)
        try:
            tests = json.load(process.output)
        except ValueError:
            raise process.failure("gave no figures") from None
        finally:
            self.peak_bytes = max(self.peak_bytes, process.end())
        if not tests[0]["gpu_info"]:
            raise process.failure("found no Vulkan device")
        rates = {(test["n_prompt"], test["n_gen"]): test["avg_ts"] for test in tests}
        return Rates(rates[PREFILL_TOKENS, 0], rates[0, DECODE_TOKENS])

    def close(self) -> int:
        return self.peak_bytes


def seconds_to_first_token(bench: Bench, binary: str, backend: str) -> float:
    """From the start of `laguna-rt run`, with its default settings, to its first byte of text."""
    command = [binary, "run", str(bench.model), "--backend", backend, "--prompt", "Hello"]
    started = time.perf_counter()
    process = Process([*command, "--temperature", "0"], bench.variables)
    if not process.output.read(1):
        raise process.failure("wrote nothing")
    seconds = time.perf_counter() - started
    process.end()
    return seconds
