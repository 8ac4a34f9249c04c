"""Tool calls and structured output with the official clients, on the golden Laguna and its drafter.

Its weights are random, so the call is one that `tool_choice` forces: a tool without arguments.
"""

import contextlib
import json

import anthropic
import openai
import pydantic
import pytest
from conftest import ROOT, serving

KEY = "secret"
MODEL = "laguna"
QUESTION = {"role": "user", "content": "What changed?"}
SCHEMA = {"type": "object", "properties": {}}
SAMPLING = {"temperature": 0}

streamed_or_not = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    golden = ROOT / "tests/data/golden"
    model = [golden / "s-bf16", "--draft", golden / "s-dflash", "--max-model-len", "1024"]
    options = ["--api-key", KEY, "--served-model-name", MODEL, "--thinking-token-budget", "4"]
    with serving(tmp_path_factory, *model, "--backend", "cpu", *options) as url:
        yield url


@pytest.fixture
def openai_client(url):
    with openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
        yield client


@streamed_or_not
def test_chat_completions(openai_client, stream):
    completions = openai_client.chat.completions
    tool = {"type": "function", "function": {"name": "status", "parameters": SCHEMA}}

    def ask(messages, tool_choice):
        request = {"model": MODEL, "messages": messages, "tools": [tool], "max_tokens": 24}
        request |= {"tool_choice": tool_choice, "parallel_tool_calls": False, **SAMPLING}
        if not stream:
            return completions.create(**request)
        with completions.stream(**request, stream_options={"include_usage": True}) as events:
            return events.until_done().current_completion_snapshot

    first = ask([QUESTION], "required")
    message = first.choices[0].message
    (call,) = message.tool_calls
    assert (call.function.name, call.function.arguments) == ("status", "{}")
    assert first.choices[0].finish_reason == "tool_calls"
    assert message.reasoning and message.reasoning == message.reasoning_content

    result = {"role": "tool", "tool_call_id": call.id, "content": "clean"}
    second = ask([QUESTION, message.to_dict(), result], "auto")
    assert second.choices[0].message.content
    assert second.usage.prompt_tokens > first.usage.total_tokens
    assert second.usage.prompt_tokens_details.cached_tokens > 0


@streamed_or_not
def test_responses(openai_client, stream):
    tool = {"type": "function", "name": "status", "parameters": SCHEMA}

    def ask(items, tool_choice):
        request = {"model": MODEL, "input": items, "tools": [tool], "max_output_tokens": 24}
        request |= {"tool_choice": tool_choice, **SAMPLING}
        if not stream:
            return openai_client.responses.create(**request)
        with openai_client.responses.stream(**request) as events:
            return list(events)[-1].response

    first = ask([QUESTION], {"type": "function", "name": "status"})
    reasoning, call = first.output
    assert first.status == "completed" and reasoning.content[0].text
    assert (call.type, call.name, call.arguments) == ("function_call", "status", "{}")

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "clean"}
    second = ask([QUESTION, reasoning.to_dict(), call.to_dict(), result], "auto")
    assert second.output_text
    assert second.usage.input_tokens > first.usage.total_tokens
    assert second.usage.input_tokens_details.cached_tokens > 0


@streamed_or_not
def test_anthropic_messages(url, stream):
    tool = {"name": "status", "input_schema": SCHEMA}

    def ask(messages, tool_choice):
        request = {"model": "any", "messages": messages, "tools": [tool], "max_tokens": 24}
        request |= {"tool_choice": tool_choice, "extra_body": SAMPLING}
        base_url = url.removesuffix("/v1")
        with anthropic.Anthropic(base_url=base_url, api_key=KEY, max_retries=0) as client:
            if not stream:
                return client.messages.create(**request)
            with client.messages.stream(**request) as events:
                return events.get_final_message()

    first = ask([QUESTION], {"type": "tool", "name": "status"})
    thinking, call = first.content
    assert first.stop_reason == "tool_use" and thinking.thinking and thinking.signature
    assert (call.type, call.name, call.input) == ("tool_use", "status", {})

    answer = {"role": "assistant", "content": first.content}
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "clean"}
    second = ask([QUESTION, answer, {"role": "user", "content": [result]}], {"type": "auto"})
    assert second.content[-1].text
    assert second.usage.cache_read_input_tokens > 0


class Verdict(pydantic.BaseModel):
    ok: bool


def test_structured_output_and_logprobs(url, openai_client):
    request = {"model": MODEL, "messages": [QUESTION], "max_tokens": 200}
    completion = openai_client.chat.completions.parse(
        **request, **SAMPLING, response_format=Verdict, logprobs=True, top_logprobs=2
    )
    (choice,) = completion.choices
    assert isinstance(choice.message.parsed, Verdict)
    assert len(choice.logprobs.content) == completion.usage.completion_tokens
    assert all(len(token.top_logprobs) == 2 for token in choice.logprobs.content)

    response = openai_client.responses.parse(
        model=MODEL, input=[QUESTION], text_format=Verdict, **SAMPLING
    )
    assert response.output_parsed == choice.message.parsed

    with anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=KEY) as client:
        message = client.messages.parse(**request, output_format=Verdict, extra_body=SAMPLING)
    assert message.parsed_output == choice.message.parsed


REMOVE = {"type": "object", "properties": {"path": {"enum": ["target/tmp"]}}, "required": ["path"]}
# The model cannot end its turn, so it calls again and again.
ENDLESS = {"logit_bias": {"2": -100, "24": -100}, "enable_thinking": False, **SAMPLING}


def streamed_chat_calls(url, length, extra):
    tool = {"type": "function", "function": {"name": "rm", "parameters": REMOVE}}
    request = {"messages": [QUESTION], "tools": [tool], "tool_choice": "required"}
    with (
        openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client,
        client.chat.completions.stream(
            model=MODEL, max_tokens=length, extra_body=extra, **request
        ) as events,
    ):
        message = events.until_done().current_completion_snapshot.choices[0].message
    runnable = []
    # Chat sends arguments as they are written, so those that are cut short are not JSON.
    for call in message.tool_calls or []:
        with contextlib.suppress(json.JSONDecodeError):
            runnable.append(json.loads(call.function.arguments))
    return runnable


def streamed_responses_calls(url, length, extra):
    tool = {"type": "function", "name": "rm", "parameters": REMOVE}
    request = {"input": [QUESTION], "tools": [tool], "tool_choice": "required"}
    with (
        openai.OpenAI(base_url=url, api_key=KEY, max_retries=0) as client,
        client.responses.stream(
            model=MODEL, max_output_tokens=length, extra_body=extra, **request
        ) as stream,
    ):
        events = list(stream)
    response = events[-1].response
    openai.types.responses.ResponseUsage.model_validate(response.usage.to_dict())
    added = [event for event in events if event.type == "response.output_item.added"]
    assert len(added) == len(response.output)
    return [json.loads(call.arguments) for call in response.output]


def streamed_messages_calls(url, length, extra):
    tool = {"name": "rm", "input_schema": REMOVE}
    request = {"messages": [QUESTION], "tools": [tool], "tool_choice": {"type": "any"}}
    with (
        anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=KEY) as client,
        client.messages.stream(
            model=MODEL, max_tokens=length, extra_body=extra, **request
        ) as events,
    ):
        return [call.input for call in events.get_final_message().content]


@pytest.mark.parametrize(
    "calls", [streamed_chat_calls, streamed_responses_calls, streamed_messages_calls]
)
def test_a_call_that_is_cut_short_can_never_be_run(url, calls):
    assert calls(url, 64, ENDLESS | {"stop": "/tmp"}) == []
    assert calls(url, 100, ENDLESS) == [{"path": "target/tmp"}]


def test_both_clients_read_the_models(url, openai_client):
    assert openai_client.models.retrieve(MODEL).id == MODEL
    with anthropic.Anthropic(base_url=url.removesuffix("/v1"), api_key=KEY) as client:
        (model,) = client.models.list()
        assert client.models.retrieve(MODEL) == model
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).display_name == MODEL
