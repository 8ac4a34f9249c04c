"""Starts the built `laguna-rt` on a real pretrained model, or on the golden Laguna."""

import contextlib
import json
import os
import re
import subprocess
import time
from pathlib import Path

import openai
import pytest

ROOT = Path(__file__).resolve().parents[2]
TARGET = ROOT / os.environ.get("CARGO_TARGET_DIR", "target")
BINARY = os.environ.get("LAGUNA_RT", TARGET / "debug" / "laguna-rt")
REFERENCE = json.loads((ROOT / "tests/data/smollm2-greedy.json").read_text(encoding="utf-8"))

# Enough for a first download and for a software driver to compile every kernel.
START_SECONDS = 900

# What the binary says when the machine, not the program, is the obstacle.
MISSING = re.compile(r"cannot reach the hub.*|.*is not in the cache.*|wgpu found no adapter.*")


def skip(reason):
    if os.environ.get("LAGUNA_NO_SKIP") == "1":
        pytest.fail(reason)
    pytest.skip(f"it needs a real model: {reason}")


def wait_until_ready(server, log):
    """Return the base URL that the server logs once it can generate."""
    deadline = time.monotonic() + START_SECONDS
    while time.monotonic() < deadline:
        has_ended = server.poll() is not None
        text = log.read_text(encoding="utf-8", errors="replace")
        if ready := re.search(r"ready: .* at (http://\S+/v1)", text):
            return ready[1]
        if has_ended:
            if missing := MISSING.search(text):
                skip(missing[0])
            pytest.fail(f"the server ended with status {server.returncode}:\n{text}")
        time.sleep(0.2)
    pytest.fail(f"the server did not get ready:\n{text}")


@contextlib.contextmanager
def serving(tmp_path_factory, *arguments):
    """Run a server, and give its base URL."""
    log = tmp_path_factory.mktemp("server") / "log"
    command = [BINARY, "serve", *arguments, "--port", "0"]
    unwanted = {"RUST_LOG", "LAGUNA_API_KEY"}
    environment = {name: value for name, value in os.environ.items() if name not in unwanted}
    with log.open("wb") as out:
        server = subprocess.Popen(command, stdout=out, stderr=out, env=environment)
    try:
        yield wait_until_ready(server, log)
    finally:
        server.kill()
        server.wait()


@contextlib.contextmanager
def client_of(tmp_path_factory, *arguments):
    with (
        serving(tmp_path_factory, *arguments) as url,
        openai.OpenAI(base_url=url, api_key="unused", max_retries=0) as client,
    ):
        yield client


@pytest.fixture(scope="session")
def client(tmp_path_factory):
    with client_of(tmp_path_factory, REFERENCE["model"], "--backend", "wgpu") as client:
        yield client


def check_greedy(client, model, case):
    options = {
        "model": model,
        "temperature": 0,
        "max_tokens": len(case["greedy_ids"]),
        "extra_body": {"ignore_eos": True, "return_token_ids": True},
    }
    if "messages" in case:
        reply = client.chat.completions.create(messages=case["messages"], **options)
        choice = reply.choices[0]
        prompt_ids, text = reply.prompt_token_ids, choice.message.content
    else:
        choice = client.completions.create(prompt=case["prompt"], **options).choices[0]
        prompt_ids, text = choice.prompt_token_ids, choice.text
    assert prompt_ids == case["prompt_ids"]
    assert choice.token_ids == case["greedy_ids"]
    assert text == case["text"]
