"""Whole conversations, as the chat template writes them."""

import random
import zlib
from pathlib import Path
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from builtin import exchanges
from builtin.exchanges import TOOLS, Exchange, Message, Tool
from builtin.words import COMMON, babble, expand, identifier_word

TEMPLATE = (Path(__file__).parents[2] / "chat/src/template/laguna.jinja").read_text("utf-8")
SHARES = {"code": 58, "tool": 22, "other": 15, "random": 5}


class Conversation(NamedTuple):
    kind: str  # of the last exchange
    history: list[Message]  # up to and including the last request
    last: Exchange
    tools: list[dict[str, Any]]
    thinking: bool

    def text(self) -> str:
        return self.render(self.history + self.last.replies, add_generation_prompt=False)

    def prompt(self) -> str:
        return self.render(self.history, add_generation_prompt=True)

    def render(self, messages: list[Message], **options: bool) -> str:
        rendered, _ = render_jinja_template(
            [messages], self.tools, None, TEMPLATE, enable_thinking=self.thinking, **options
        )
        return rendered[0]


def is_held_out(request: str) -> bool:
    """One request in ten, whatever its case and punctuation, is never trained on."""
    return zlib.crc32("".join(filter(str.isalnum, request.lower())).encode()) % 10 == 0


def retype(rng: random.Random, request: str) -> str:
    """The request as different people would type it."""
    words = request.split(" ")
    if rng.random() < 0.15:
        words.insert(rng.randint(0, min(2, len(words))), rng.choice(COMMON + ["please"] * 30))
    if rng.random() < 0.25:
        words[0] = words[0].lower()
    text = " ".join(words) + expand(rng, "[.||?|!|, please.|. Thanks!]")
    if rng.random() < 0.2:
        for language in exchanges.LANGUAGES:
            text = text.replace(language, language.lower())
    return text


def tool_schema(rng: random.Random, tool: Tool, description: str) -> dict[str, Any]:
    if rng.random() < 0.3:
        description = babble(rng, rng.randint(1, 8))
    field = {"type": "string"}
    if rng.random() < 0.25:
        field["description"] = babble(rng, rng.randint(1, 5))
    parameters: dict[str, Any] = {"type": "object", "properties": {tool.parameter: field}}
    if rng.random() < 0.7:
        parameters["required"] = [tool.parameter]
    function = {"name": tool.name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def offer_tools(rng: random.Random, purposes: set[str]) -> tuple[dict[str, Tool], list[Any]]:
    offered, schemas = {}, []
    for purpose in sorted(purposes):
        if purpose in TOOLS:
            names, parameters, description = TOOLS[purpose]
            tool = Tool(expand(rng, f"[{names}]"), expand(rng, f"[{parameters}]"))
        else:
            tool = Tool(f"{identifier_word(rng)}_{identifier_word(rng)}", identifier_word(rng))
            description = "Search the web"
        offered[purpose] = tool
        schemas.append(tool_schema(rng, tool, expand(rng, description)))
    rng.shuffle(schemas)
    return offered, schemas


def conversation(rng: random.Random, held_out: bool = False) -> Conversation:
    turns = rng.choices([1, 2, 3], [85, 13, 2])[0]
    kinds = rng.choices(list(SHARES), list(SHARES.values()), k=turns)
    purpose = rng.choice(list(TOOLS))
    purposes = {purpose} if "tool" in kinds and rng.random() < 0.88 else set()
    if rng.random() < (0.3 if "tool" in kinds else 0.08):
        purposes.add(rng.choice([*TOOLS, "unknown"]))
    offered, tools = offer_tools(rng, purposes)

    def exchange(kind: str) -> Exchange:
        while True:
            if kind == "tool":
                made = exchanges.tool_use(rng, purpose, offered.get(purpose))
            else:
                makers = {"code": exchanges.coding, "random": exchanges.random_words}
                made = makers.get(kind, exchanges.anything_else)(rng)
            made = made._replace(request=retype(rng, made.request))
            if is_held_out(made.request) == held_out:
                return made

    history: list[Message] = []
    if rng.random() < 0.35:
        role = expand(rng, "You are a [helpful|careful|friendly] [assistant|coding assistant].")
        noise = babble(rng, rng.randint(4, 24))
        history.append({"role": "system", "content": rng.choice([role, f"{role} {noise}", noise])})
    for kind in kinds[:-1]:
        earlier = exchange(kind)
        # Many clients do not send the reasoning back.
        forgotten = {"reasoning": ""} if rng.random() < 0.5 else {}
        history.append({"role": "user", "content": earlier.request})
        history += [{**reply, **forgotten} for reply in earlier.replies]
    last = exchange(kinds[-1])
    history.append({"role": "user", "content": last.request})
    return Conversation(kinds[-1], history, last, tools, thinking=rng.random() < 0.7)
