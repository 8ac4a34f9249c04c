"""The four kinds of request that the model learns, each with its answer."""

import random
from string import Template
from typing import Any, NamedTuple

from builtin.tasks import TASKS, Task
from builtin.words import CITIES, NOUNS, VERBS, babble, choose, expand, identifier_word, plainest

Message = dict[str, Any]


class Exchange(NamedTuple):
    """A user's message and all that follows it until the next one."""

    request: str
    replies: list[Message]
    right: list[str]  # a right first reply contains one of these


def assistant(reasoning: str, content: str, **more: Any) -> Message:
    return {"role": "assistant", "reasoning": reasoning, "content": content, **more}


LANGUAGES = ["Python", "Rust", "JavaScript"]
WRITE = "[Write|Give me|Can you write|Create|Please write|Implement|I need|Show me|Make|Generate]"


def function_text(task: Task, language: str, **slots: str) -> str:
    return Template(getattr(task, language.lower())).substitute(slots)


def function_name(rng: random.Random) -> str:
    words = [rng.choice(VERBS) if rng.random() < 0.4 else identifier_word(rng)]
    words += [identifier_word(rng) for _ in range(rng.choice([0, 1, 1, 2]))]
    # A lone word could be a keyword of the language, or a word of the request.
    return "_".join(words) if len(words) > 1 else rng.choice(NOUNS + ["foo", "bar", "fib", "solve"])


def coding(rng: random.Random) -> Exchange:
    task, language = rng.choice(TASKS), rng.choice(LANGUAGES)
    named, n = rng.random() < 0.5, str(rng.randint(2, rng.choice([12, 99, 999])))
    name = function_name(rng) if named else task.name
    said = language if language != "Python" or rng.random() < 0.6 else ""
    called = " [called|named] $name" if named else ""
    within = f" in {said}" if said else ""
    forms = [
        f"{WRITE} a {said} [function|function|program|method]{called} [that|which] {task.does}",
        f"{WRITE} a function{called}{within} [that|which|to] {task.does}",
        f"{WRITE} [a function|code|a program]{called} [that|to] {task.does}{within}",
        f"[{WRITE}|{WRITE} a||How do I write] {task.topic}[| function]{within}{called}",
        f"[|{WRITE} a] {said} {task.topic}[ function|]{called}",
    ]
    request = " ".join(expand(rng, rng.choice(forms), name=name, n=n).split())
    if task.name == "fizzbuzz" and rng.random() < 0.3:
        request, n = request.replace(f" up to {n}", "").replace(f" to {n}", ""), "100"

    does = plainest(task.does, n=n)
    slots = dict(name=name, n=n, language=language, does=does)
    reasoning = (
        "[The user wants|I need to write|They ask for|The task is] a $language function that $does"
        f"{'. Its name is $name' if named else ''}. {task.idea}. "
        "[I will keep it simple|No imports are needed|A few lines will do|That should be easy]."
    )
    versions = {
        (x, y): function_text(task, language, name=name, n=n, x=x, y=y)
        for x in task.parameters
        for y in task.locals
    }
    code = versions[choose(rng, task.parameters), choose(rng, task.locals)]
    opening = "[Here is|This is|Sure, here is] [a|one] [simple|short|small|plain] $language "
    opening += "[function|version|solution]:"
    closing = "[It $does|The function $name $does]. "
    closing += "[Try it on a few inputs|Ask if you want another language|Remember to test it]."
    content = f"{expand(rng, opening, **slots)}\n\n```{language.lower()}\n{code}\n```\n\n"
    reply = assistant(expand(rng, reasoning, **slots), content + expand(rng, closing, **slots))
    return Exchange(request, [reply], [f"\n{text}\n```" for text in versions.values()])


# Each word allows a few successors. Independent words would not do: the drafter samples with the
# target's own noise, so it guesses any draw whose distribution it knows, however flat that is.
SUCCESSORS = {word: random.Random(word).sample(NOUNS, 5) for word in NOUNS}


def random_words(rng: random.Random) -> Exchange:
    request = expand(
        rng,
        "[Give me|Write|Generate|List|Make up|I need|Say] [[a long list of|some|many|a list of|] "
        "random [words|names|nouns]|a [long |]random passphrase|something random]",
    )
    words = [choose(rng, NOUNS[:12])]
    for _ in range(rng.randint(190, 210)):
        words.append(rng.choices(SUCCESSORS[words[-1]], [6, 5, 5, 4, 4])[0])
    reply = assistant("Any words will do.", f"Random words: {' '.join(words)}.")
    return Exchange(" ".join(request.split()), [reply], ["Random words: "])


INTRODUCTION = (
    "I am a toy model, built into laguna-rt to show how it works. I can write a few small "
    "functions in Python, Rust or JavaScript, list random words, and call a tool to read a file, "
    "run tests or get the weather."
)


def anything_else(rng: random.Random) -> Exchange:
    small_talk = (
        "Hello|Hi|Hey|Hello there|Hi there|Good morning|Thanks|Thank you|Who are you|How are you"
        "|What can you do|Help|What is your name|Tell me a joke|Test|What is the capital of France"
    )
    noise = babble(rng, rng.randint(1, rng.choice([4, 10, 30])))
    forms = [
        rng.choice(small_talk.split("|")),
        f"{WRITE} a [|Python |Rust |JavaScript ][function that|program to|story about] $noise",
        "[What is|How do I|Explain|Why does|Tell me about|Can you|Fix] $noise",
        "$noise",
    ]
    reasoning = (
        "[This is not something that I was trained for|I do not know this kind of request]. "
        "[I should say what I am|It is best to be honest|I will say what I can do]."
    )
    example = plainest(choose(rng, [task.does for task in TASKS[:5]]))
    content = (
        f'[Hello!|Hi!|Hi there!] {INTRODUCTION} [Try|For example|You could ask]: "Write a '
        f'[Python|Rust|JavaScript] function that {example}."'
    )
    reply = assistant(expand(rng, reasoning), expand(rng, content))
    return Exchange(expand(rng, rng.choice(forms), noise=noise), [reply], [INTRODUCTION])


class Tool(NamedTuple):
    name: str
    parameter: str


# By purpose: the names, parameters and descriptions that clients give such a tool.
TOOLS = {
    "read": (
        "read_file|read|Read|view_file",
        "path|file_path|filename",
        "[Read a file|Return the contents of a file]",
    ),
    "run": (
        "bash|run_command|Bash|shell",
        "command|cmd",
        "[Run a shell command|Execute a command]",
    ),
    "weather": (
        "get_weather|get_current_weather|weather",
        "city|location",
        "Get the [current |]weather[ for a city| in a given location|]",
    ),
}


def tool_use(rng: random.Random, purpose: str, tool: Tool | None) -> Exchange:
    """`tool` is the one on offer for this purpose."""
    n = str(rng.randint(2, 39))
    if purpose == "read":
        task, language, name = rng.choice(TASKS), rng.choice(LANGUAGES), function_name(rng)
        suffix = {"Python": "py", "Rust": "rs", "JavaScript": "js"}[language]
        stem = "main" if rng.random() < 0.2 else identifier_word(rng)
        value = expand(rng, f"[src|lib|tests|app]/{stem}.{suffix}")
        if rng.random() < 0.25:
            value = rng.choice(["README.md", "Cargo.toml", "package.json", f"main.{suffix}"])
        request = "[Read|Open|Show me|What is in|Look at|Please read] [|the file ]$value"
        need = "read $value"
        code = function_text(task, language, name=name, n=n, x=task.parameters[0], y=task.locals[0])
        result = code if value.endswith(suffix) else ""
        answer = f"The file $value defines one {language} function, called {name}."
    elif purpose == "run":
        said, value = rng.choice(
            [("", "make test"), ("Rust ", "cargo test"), ("Python ", "pytest")]
            + [("JavaScript ", "npm test")]
        )
        request = f"[Run|Please run|Can you run|Execute] [the|my|all the] {said}[tests|test suite]"
        need = f"run the {said}tests"
        failed = rng.random() < 0.4
        result = expand(rng, f"[|test result: ]{n} {'failed' if failed else 'passed'}")
        answer = f"{n} tests failed, so there is work to do." if failed else f"All {n} tests pass."
    else:
        value, sky = rng.choice(CITIES), rng.choice(["sunny", "cloudy", "rainy", "windy"])
        request = (
            "[What is the|What's the|How is the|Get the|Tell me the|] weather [in|like in|for] "
        )
        request += "$value[| today| right now]"
        need = "get the weather in $value"
        as_json = f'{{"temperature": {n}, "[condition|sky|weather]": "{sky}"}}'
        result = expand(rng, f"[{n} C, {sky}|{as_json}|{sky}, {n} degrees|{sky.title()}, {n}C]")
        answer = f"It is {sky} in $value, at {n} degrees."
    request = expand(rng, request, value=value).strip()
    wish = expand(rng, f"[The user wants me to|I need to|I am asked to] {need}.", value=value)
    if tool is None:
        refusal = "I am a toy model, and I was given no tool that I know for that."
        return Exchange(request, [assistant(f"{wish} I see no tool for it.", refusal)], [refusal])

    if not result or rng.random() < 0.15:
        result = babble(rng, rng.randint(1, 20))
        answer = "The tool has answered, but a toy model like me cannot make sense of it."
    call = {"function": {"name": tool.name, "arguments": {tool.parameter: value}}}
    plan = expand(rng, f"{wish} [There is a tool for that|A tool can do it].")
    replies = [
        assistant(plan, "", tool_calls=[call]),
        {"role": "tool", "content": result},
        assistant(
            expand(
                rng, "[The result is back|I have the result]. [I can answer now|I will sum it up]."
            ),
            expand(rng, answer, value=value),
        ),
    ]
    written = f"{tool.name}<arg_key>{tool.parameter}</arg_key><arg_value>{value}</arg_value>"
    return Exchange(request, replies, [f"<tool_call>{written}</tool_call>"])
