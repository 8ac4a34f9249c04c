"""One conversation as each of the three APIs writes it, and their replies in one form."""

import contextlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from local_server import Json

PNG = "iVBORw0KGgo="
IMAGE_URL = f"data:image/png;base64,{PNG}"
TOOLS = [("read_file", "path", "Read a file"), ("bash", "command", "Run a shell command")]


class Call(NamedTuple):
    name: str
    arguments: Json


@dataclass(frozen=True)
class Message:
    role: str
    text: str
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    has_image: bool = False


@dataclass(frozen=True)
class Request:
    system: str
    history: tuple[Message, ...]
    must_call: bool
    max_tokens: int

    def with_ids(self) -> Iterator[tuple[Message, list[str]]]:
        """Each message, with the ids of its calls or of the call that it answers."""
        unanswered: list[str] = []
        for index, message in enumerate(self.history):
            ids = [f"call_{index}_{number}" for number in range(len(message.calls))]
            unanswered += ids
            yield message, [unanswered.pop(0)] if message.role == "tool" else ids


@dataclass(frozen=True)
class Reply:
    message: Message
    prompt_tokens: int
    cached_tokens: int


def schema(parameter: str) -> Json:
    properties = {parameter: {"type": "string", "maxLength": 12}}
    return {"type": "object", "properties": properties, "required": [parameter]}


def chat_request(request: Request) -> Json:
    messages: list[Json] = [{"role": "system", "content": request.system}]
    for message, ids in request.with_ids():
        parts: list[Json] = [{"type": "text", "text": message.text}]
        parts += [{"type": "image_url", "image_url": {"url": IMAGE_URL}}] * message.has_image
        sent: Json = {"role": message.role, "content": parts}
        if message.role == "tool":
            sent["tool_call_id"] = ids[0]
        if message.role == "assistant":
            sent["reasoning_content"] = message.reasoning
            sent["tool_calls"] = [
                {"id": id, "function": {"name": name, "arguments": json.dumps(arguments)}}
                for id, (name, arguments) in zip(ids, message.calls, strict=True)
            ]
        messages.append(sent)
    tools = [
        {"function": {"name": name, "description": purpose, "parameters": schema(parameter)}}
        for name, parameter, purpose in TOOLS
    ]
    return {
        "messages": messages,
        "tools": tools,
        "tool_choice": "required" if request.must_call else "auto",
        "max_tokens": request.max_tokens,
        "stream_options": {"include_usage": True},
    }


def chat_reply(parts: list[Json]) -> Reply:
    choices = [choice for part in parts for choice in part["choices"]]
    deltas = [choice.get("delta") or choice.get("message") or {} for choice in choices]
    calls: list[list[str]] = []
    for call in (call["function"] for delta in deltas for call in delta.get("tool_calls", [])):
        if "name" in call:
            calls.append([call["name"], ""])
        calls[-1][1] += call["arguments"]
    text, reasoning = (
        "".join(it.get(key) or "" for it in deltas) for key in ["content", "reasoning"]
    )
    usage = parts[-1]["usage"]
    message = Message("assistant", text, reasoning, parse_calls(calls))
    return Reply(message, usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"])


def messages_request(request: Request) -> Json:
    messages = []
    for message, ids in request.with_ids():
        blocks: list[Json] = [{"type": "text", "text": message.text}]
        source = {"type": "base64", "media_type": "image/png", "data": PNG}
        blocks += [{"type": "image", "source": source}] * message.has_image
        if message.role == "tool":
            blocks = [{"type": "tool_result", "tool_use_id": ids[0], "content": blocks}]
        if message.role == "assistant":
            blocks.insert(0, {"type": "thinking", "thinking": message.reasoning, "signature": "x"})
            for id, (name, arguments) in zip(ids, message.calls, strict=True):
                blocks.append({"type": "tool_use", "id": id, "name": name, "input": arguments})
        role = "assistant" if message.role == "assistant" else "user"
        messages.append({"role": role, "content": blocks})
    tools = [
        {"name": name, "description": purpose, "input_schema": schema(parameter)}
        for name, parameter, purpose in TOOLS
    ]
    return {
        "system": request.system,
        "messages": messages,
        "tools": tools,
        "tool_choice": {"type": "any" if request.must_call else "auto"},
        "max_tokens": request.max_tokens,
    }


def messages_reply(parts: list[Json]) -> Reply:
    blocks, usage = parts[0].get("content", []), parts[0].get("usage")
    for event in parts:
        if event["type"] == "content_block_start":
            blocks.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            for key in event["delta"].keys() - {"type"}:
                blocks[-1][key] = blocks[-1].get(key, "") + event["delta"][key]
        elif event["type"] == "message_delta":
            usage = event["usage"]
    text, reasoning = ("".join(it.get(key, "") for it in blocks) for key in ["text", "thinking"])
    uses = [block for block in blocks if block["type"] == "tool_use"]
    calls = parse_calls(
        [it["name"], it.get("partial_json", json.dumps(it["input"]))] for it in uses
    )
    assert usage
    cached = usage["cache_read_input_tokens"]
    prompt_tokens = usage["input_tokens"] + usage["cache_creation_input_tokens"] + cached
    return Reply(Message("assistant", text, reasoning, calls), prompt_tokens, cached)


def responses_request(request: Request) -> Json:
    items: list[Json] = []
    for message, ids in request.with_ids():
        parts: list[Json] = [{"type": "input_text", "text": message.text}]
        parts += [{"type": "input_image", "image_url": IMAGE_URL}] * message.has_image
        if message.role == "tool":
            items.append({"type": "function_call_output", "call_id": ids[0], "output": parts})
        elif message.role == "user":
            items.append({"role": "user", "content": parts})
        else:
            thought = [{"type": "reasoning_text", "text": message.reasoning}]
            items.append({"type": "reasoning", "summary": [], "content": thought})
            items.append({"role": "assistant", "content": message.text})
            for id, (name, arguments) in zip(ids, message.calls, strict=True):
                call = {"call_id": id, "name": name, "arguments": json.dumps(arguments)}
                items.append({"type": "function_call", **call})
    tools = [
        {"type": "function", "name": name, "description": purpose, "parameters": schema(parameter)}
        for name, parameter, purpose in TOOLS
    ]
    return {
        "instructions": request.system,
        "input": items,
        "tools": tools,
        "tool_choice": "required" if request.must_call else "auto",
        "max_output_tokens": request.max_tokens,
    }


def responses_reply(parts: list[Json]) -> Reply:
    response = parts[-1].get("response", parts[-1])
    items, usage = response["output"], response["usage"]
    text, reasoning = (
        "".join(part["text"] for it in items if it["type"] == kind for part in it["content"])
        for kind in ["message", "reasoning"]
    )
    calls = parse_calls([it["name"], it["arguments"]] for it in items if "arguments" in it)
    cached = usage["input_tokens_details"]["cached_tokens"]
    return Reply(Message("assistant", text, reasoning, calls), usage["input_tokens"], cached)


def parse_calls(calls: Iterable[list[str]]) -> tuple[Call, ...]:
    complete = []
    for name, arguments in calls:
        # A chat stream has the beginning of a call that is cut short.
        with contextlib.suppress(json.JSONDecodeError):
            complete.append(Call(name, json.loads(arguments)))
    return tuple(complete)


class Api(NamedTuple):
    path: str
    write: Callable[[Request], Json]
    # From a whole reply alone, or from a stream's events.
    read: Callable[[list[Json]], Reply]

    def body(self, request: Request, stream: bool) -> Json:
        return self.write(request) | {"temperature": 0, "stream": stream}


CHAT = Api("/v1/chat/completions", chat_request, chat_reply)
APIS = [
    CHAT,
    Api("/v1/messages", messages_request, messages_reply),
    Api("/v1/responses", responses_request, responses_reply),
]
