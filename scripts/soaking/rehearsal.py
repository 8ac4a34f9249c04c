"""Writes down what each agent will ask, and what a server that has nothing else to do answers."""

import random
from dataclasses import dataclass, field

from local_server import LocalServer
from soaking.apis import CHAT, Message, Reply, Request

PAGE = 16
WORDS = "read the file and run all tests then write a function that sorts numbers in order".split()
QUESTIONS = ["Read src/main.rs", "Run the tests", "Write a Python function that sorts a list."]
SUB_AGENT_TURNS = 2


@dataclass
class Turn:
    request: Request
    expected: Reply
    prompt: list[int]
    # What the cache has after it: the last token of a reply never goes through the model.
    computed: list[int]
    # The client first gives up on this request after its first bytes, and then sends it again.
    is_cancelled: bool
    is_streamed: bool
    # Conversations that fork from this turn's history, and that its agent then waits for.
    sub_agents: list[list["Turn"]] = field(default_factory=list)
    is_edit: bool = False


def prose(rng: random.Random, least: int, most: int) -> str:
    return " ".join(rng.choices(WORDS, k=rng.randint(least, most)))


def news(rng: random.Random, last: Message | None) -> list[Message]:
    """The results of the last answer's calls, or else the user's next message."""
    if last and last.calls:
        return [
            Message("tool", prose(rng, 5, 40), has_image=rng.random() < 0.4) for _ in last.calls
        ]
    text = f"{prose(rng, 0, 20)} {rng.choice(QUESTIONS)}".strip()
    return [Message("user", text, has_image=rng.random() < 0.15)]


def take_turn(server: LocalServer, rng: random.Random, system: str, history: list[Message]) -> Turn:
    """Adds what is new and its answer to `history`."""
    history += news(rng, history[-1] if history else None)
    must_call = rng.random() < 0.3
    request = Request(system, tuple(history), must_call, 48 if must_call else rng.randint(4, 32))
    whole = server.ask(CHAT.path, CHAT.body(request, False) | {"return_token_ids": True})
    expected, prompt = CHAT.read([whole]), whole["prompt_token_ids"]
    history.append(expected.message)
    computed = prompt + whole["choices"][0]["token_ids"][:-1]
    return Turn(request, expected, prompt, computed, rng.random() < 0.1, rng.random() < 0.6)


def rehearse(server: LocalServer, agent: int, count: int) -> list[Turn]:
    rng = random.Random(agent)
    # There are four kinds of agent, and those of a kind share their system prompt.
    system = prose(random.Random(-1 - agent % 4), 150, 250)
    history: list[Message] = []
    turns = []
    for index in range(count):
        is_edit = index > 1 and rng.random() < 0.12
        if is_edit:
            asked = [at for at, message in enumerate(history) if message.role == "user"]
            del history[rng.choice(asked[-3:]) :]
        turns.append(take_turn(server, rng, system, history))
        turns[-1].is_edit = is_edit
        for _ in range(2 if rng.random() < 0.08 else 0):
            fork = history.copy()
            own = [take_turn(server, rng, system, fork) for _ in range(SUB_AGENT_TURNS)]
            turns[-1].sub_agents.append(own)
    return turns


class Pages:
    """The whole pages of some sequences, each together with all that comes before it."""

    def __init__(self) -> None:
        self.numbers: dict[tuple[int, ...], int] = {}

    def add(self, tokens: list[int]) -> None:
        before = -1
        for end in range(PAGE, len(tokens) + 1, PAGE):
            before = self.numbers.setdefault((before, *tokens[end - PAGE : end]), len(self.numbers))

    def known(self, tokens: list[int]) -> int:
        """How many of the first of `tokens` are in these pages."""
        before, end = -1, 0
        while (before := self.numbers.get((before, *tokens[end : end + PAGE]), -1)) >= 0:
            end += PAGE
        return end
