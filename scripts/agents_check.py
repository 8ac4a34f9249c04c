#!/usr/bin/env python3
"""Has the real Claude Code, Codex and opencode go on past a tool result that holds an image.

    npm install --prefix DIR @anthropic-ai/claude-code @openai/codex opencode-ai
    scripts/agents_check.py target/release/laguna-rt DIR/node_modules/.bin

Each runs in an empty home, pointed at loopback, with its telemetry and update checks off. The
built-in model would not think of opening an image, so a relay forces that call in the first turn.
It passes every later request on with only a limit on the answer, and notes each status.
"""

import argparse
import base64
import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from local_server import Json, LocalServer, serving

# One grey pixel.
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
CONTEXT = 131072
TURN_SECONDS = 900
# The toy model cannot follow an agent's prompt, and would not stop by itself.
SHORT_ANSWER = {"logit_bias": {"24": 100}, "min_tokens": 4}


@dataclass
class Agent:
    # The tool that opens an image, and its parameter.
    tool: str
    parameter: str
    # Writes its settings into a home, for a base URL, and gives its environment.
    set_up: Callable[[Path, str], dict[str, str]]
    first_turn: list[str]
    next_turn: list[str]


def set_up_claude(_: Path, url: str) -> dict[str, str]:
    return {
        "ANTHROPIC_BASE_URL": url,
        "ANTHROPIC_AUTH_TOKEN": "any",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
    }


def set_up_codex(home: Path, url: str) -> dict[str, str]:
    (home / "config.toml").write_text(f"""
        model = "laguna"
        model_provider = "local"
        model_context_window = {CONTEXT}
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        features.plugins = false
        model_providers.local = {{ name = "laguna-rt", base_url = "{url}/v1" }}
    """)
    return {"CODEX_HOME": str(home)}


def set_up_opencode(_: Path, url: str) -> dict[str, str]:
    model = {
        "reasoning": True,
        "interleaved": {"field": "reasoning_content"},
        "limit": {"context": CONTEXT, "output": 32000},
        # Or else it would leave the image out by itself.
        "modalities": {"input": ["text", "image"], "output": ["text"]},
    }
    options = {"baseURL": f"{url}/v1", "apiKey": "any"}
    local = {"npm": "@ai-sdk/openai-compatible", "options": options, "models": {"laguna": model}}
    config = {"model": "local/laguna", "provider": {"local": local}, "share": "disabled"}
    off = ["AUTOUPDATE", "MODELS_FETCH", "DEFAULT_PLUGINS", "LSP_DOWNLOAD"]
    environment = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
    return environment | {"OPENCODE_CONFIG_CONTENT": json.dumps(config), "npm_config_offline": "1"}


CLAUDE, CODEX = ["--model", "laguna", "-p"], ["exec", "--skip-git-repo-check"]
AGENTS = {
    "claude": Agent("Read", "file_path", set_up_claude, CLAUDE, ["--continue", *CLAUDE]),
    "codex": Agent("view_image", "path", set_up_codex, CODEX, [*CODEX, "resume", "--last"]),
    "opencode": Agent("read", "filePath", set_up_opencode, ["run"], ["run", "--continue"]),
}


def force_call(request: Json, agent: Agent, image: Path) -> bool:
    """Gives whether the request offers the tool."""
    for offered in request.get("tools", []):
        tool = offered.get("function", offered)
        if tool.get("name") == agent.tool:
            properties = {agent.parameter: {"type": "string", "const": str(image)}}
            schema = {"type": "object", "properties": properties, "required": [agent.parameter]}
            is_messages = "input_schema" in tool
            tool["input_schema" if is_messages else "parameters"] = schema
            named = {"name": agent.tool}
            request["tool_choice"] = {"type": "tool" if is_messages else "function"} | (
                {"function": named} if "function" in offered else named
            )
            return True
    return False


class Relay(ThreadingHTTPServer):
    def __init__(self, target: LocalServer, agent: Agent, image: Path) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.target, self.agent, self.image = target, agent, image
        self.has_forced = False
        # For each request, its status and whether it held the image.
        self.seen: list[tuple[int, bool]] = []


class Handler(BaseHTTPRequestHandler):
    server: Relay

    def do_POST(self) -> None:
        relay, body = self.server, self.rfile.read(int(self.headers["content-length"]))
        request = json.loads(body)
        if not relay.has_forced and force_call(request, relay.agent, relay.image):
            relay.has_forced = True
        else:
            request |= SHORT_ANSWER
        with relay.target.open(self.path, request) as reply:
            relay.seen.append((reply.status, PNG[:16].encode() in body))
            self.send_response(reply.status)
            self.send_header("content-type", reply.headers["content-type"])
            self.end_headers()
            self.wfile.writelines(reply)

    def log_message(self, format: str, *args: Any) -> None:
        pass


def check(server: LocalServer, program: Path) -> bool:
    agent = AGENTS[program.name]
    with tempfile.TemporaryDirectory() as folder:
        home, image = Path(folder), Path(folder) / "dot.png"
        image.write_bytes(base64.b64decode(PNG))
        relay = Relay(server, agent, image)
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        environment = agent.set_up(home, f"http://127.0.0.1:{relay.server_port}")
        environment |= {"HOME": folder, "PATH": os.environ["PATH"]}
        with_image = []
        for turn in [[*agent.first_turn, "Look at dot.png."], [*agent.next_turn, "Go on."]]:
            before = len(relay.seen)
            ran = subprocess.run(
                [program, *turn],
                cwd=home,
                env=environment,
                input="",
                capture_output=True,
                text=True,
                timeout=TURN_SECONDS,
            )
            with_image.append(ran.returncode == 0 and (200, True) in relay.seen[before:])
            if not with_image[-1]:
                print(ran.stdout, ran.stderr)
        relay.shutdown()
    is_good = all(with_image) and all(status == 200 for status, _ in relay.seen)
    print(f"{'ok' if is_good else 'FAILED':6} {program.name}: status, has the image: {relay.seen}")
    return is_good


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("binary", help="the laguna-rt to try")
    parser.add_argument("programs", type=Path, help="the folder with the agents' commands")
    parser.add_argument("--agents", nargs="+", choices=AGENTS, default=list(AGENTS))
    arguments = parser.parse_args()
    flags = ["--served-model-name", "laguna", "--max-model-len", str(CONTEXT)]
    with serving(arguments.binary, "builtin", *flags, "--thinking-token-budget", "8") as server:
        results = [check(server, arguments.programs.resolve() / it) for it in arguments.agents]
    print(*server.log, sep="")
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
