"""The programs that are compared, each doing the same work.

The work is a prompt, with logits for its last row, and 64 steps of one row, on an f16 cache. Only
laguna-rt also samples and answers over HTTP.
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
from typing import Any, NamedTuple, Protocol

from .install import Failure, execute

DECODE_TOKENS = 64
BATCH_ROWS = 8


class Rates(NamedTuple):
    """In tokens a second."""

    prefill: float
    decode: float

    def __str__(self) -> str:
        return f"{self.prefill:.1f} and {self.decode:.2f} tok/s"


@dataclass
class Bench:
    """What all contenders on one backend are given."""

    model: Path
    threads: int
    variables: dict[str, str]
    # laguna-rt, and the flags that choose its device.
    binary: str
    device_flags: list[str]
    prompt_tokens: int = 512
    # Otherwise decode starts from an empty cache, as llama-bench's `tg64` does.
    decodes_after_prompt: bool = False

    @property
    def prompt(self) -> list[int]:
        return [100 + index * 7919 % 900 for index in range(self.prompt_tokens)]

    @property
    def context(self) -> int:
        return self.prompt_tokens + DECODE_TOKENS + 1

    def command(self, verb: str, *flags: str) -> list[str]:
        return [self.binary, verb, str(self.model), *self.device_flags, *flags]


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

    def __init__(self, bench: Bench) -> None:
        command = bench.command("serve", "--port", "0", "--api-key", "bench", "--max-num-seqs", "1")
        command += ["--max-model-len", str(bench.context), "--no-enable-prefix-caching"]
        # Random weights repeat themselves, and look-up drafts would then flatter the kernels.
        command += ["--num-speculative-tokens", "0"]
        started = time.perf_counter()
        self.bench, self.process = bench, Process(command, bench.variables)
        while not (ready := re.search(r"ready: .* at http://(\S+)/v1", self.process.log())):
            if self.process.child.poll() is not None:
                raise self.process.failure("did not start")
            time.sleep(0.02)
        self.load_seconds = time.perf_counter() - started
        self.address = ready[1]
        device = re.search(r"running on (.*): ", self.process.log())
        self.device = device[1] if device else shlex.join(bench.device_flags)

    def arrivals(self, prompt: list[int], tokens: int) -> list[float]:
        """For each token, the seconds from the request to it."""
        request = {"prompt": prompt, "max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        request |= {"stream": True, "return_token_ids": True}
        headers = {"Authorization": "Bearer bench", "Content-Type": "application/json"}
        connection = http.client.HTTPConnection(self.address)
        started, seconds, line = time.perf_counter(), [], b""
        try:
            connection.request("POST", "/v1/completions", json.dumps(request), headers)
            for line in connection.getresponse():
                if line.startswith(b"data: {"):
                    ids = json.loads(line[5:])["choices"][0].get("token_ids") or []
                    seconds += [time.perf_counter() - started] * len(ids)
        except (OSError, ValueError, LookupError) as error:
            raise self.process.failure(f"did not answer ({error!r})") from None
        connection.close()
        if len(seconds) != tokens:
            raise self.process.failure(f"gave {len(seconds)} of {tokens} tokens, and then {line!r}")
        return seconds

    def measure(self) -> Rates:
        prompt = self.bench.prompt
        if self.bench.decodes_after_prompt:
            prefill, *_, last = self.arrivals(prompt, 1 + DECODE_TOKENS)
            decode = last - prefill
        else:
            [prefill] = self.arrivals(prompt, 1)
            decode = self.arrivals(prompt[:1], DECODE_TOKENS)[-1]
        return Rates(len(prompt) / prefill, DECODE_TOKENS / decode)

    def batch_seconds(self) -> float:
        """A step of several rows after the prompt, each with logits, as `bench` times it."""
        context = str(self.bench.prompt_tokens + BATCH_ROWS)
        flags = ["--rows", str(BATCH_ROWS), "--contexts", context, "--prefill-tokens", "0"]
        report = execute(*self.bench.command("bench", *flags, "--json"), **self.bench.variables)
        return float(json.loads(report)["steps"][0]["milliseconds"]) / 1000

    def close(self) -> int:
        return self.process.end()


class Bindings:
    """llama-cpp-python on the CPU. Its memory includes Python's and NumPy's."""

    def __init__(self, bench: Bench, python: Path, flash_attention: bool) -> None:
        self.name = "llama-cpp-python" + ", flash attention" * flash_attention
        options = {
            "model_path": str(bench.model),
            "n_ctx": bench.context + BATCH_ROWS,
            "n_batch": 512,
            "n_threads": bench.threads,
            "n_threads_batch": bench.threads,
            "flash_attn": flash_attention,
            # As llama-server has it: sliding layers keep only their window.
            "swa_full": False,
        }
        job = {"options": options, "prompt": bench.prompt, "batch_rows": BATCH_ROWS}
        job |= {"decode_tokens": DECODE_TOKENS, "decodes_after_prompt": bench.decodes_after_prompt}
        worker = Path(__file__).with_name("llama_cpp_worker.py")
        self.process = Process([str(python), str(worker), json.dumps(job)], bench.variables)
        self.load_seconds = float(self.ask("load"))

    def ask(self, what: str) -> Any:
        try:
            os.write(self.process.input.fileno(), f"{what}\n".encode())
            return json.loads(self.process.output.readline())
        except (OSError, ValueError):
            raise self.process.failure("gave no figures") from None

    def measure(self) -> Rates:
        return Rates(*self.ask("rates"))

    def batch_seconds(self) -> float:
        return float(self.ask("batch"))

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
        self.command += ["-p", str(bench.prompt_tokens), "-n", str(DECODE_TOKENS)]
        self.depth = bench.prompt_tokens * bench.decodes_after_prompt
        if self.depth:
            self.command += ["-d", f"0,{self.depth}"]
        self.prompt_tokens, self.peak_bytes = bench.prompt_tokens, 0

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
        rates = {(t["n_prompt"], t["n_gen"], t["n_depth"]): t["avg_ts"] for t in tests}
        return Rates(rates[self.prompt_tokens, 0, 0], rates[0, DECODE_TOKENS, self.depth])

    def close(self) -> int:
        return self.peak_bytes


def seconds_to_first_token(bench: Bench) -> float:
    """From the start of `laguna-rt run`, with its default settings, to its first byte of text."""
    started = time.perf_counter()
    process = Process(
        bench.command("run", "--prompt", "Hello", "--temperature", "0"), bench.variables
    )
    if not process.output.read(1):
        raise process.failure("wrote nothing")
    seconds = time.perf_counter() - started
    process.end()
    return seconds
