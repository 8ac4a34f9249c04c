"""A real model on wgpu, seen through the official `openai` client."""

import openai
import pytest
from conftest import REFERENCE, check_greedy

MODEL = REFERENCE["model"]


def test_the_model_is_listed(client):
    assert [model.id for model in client.models.list()] == [MODEL]


def test_a_streamed_answer_is_sensible(client):
    *chunks, last = client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": "What is the capital of France?"}],
        temperature=0,
        max_tokens=64,
        stream=True,
        stream_options={"include_usage": True},
    )
    choices = [chunk.choices[0] for chunk in chunks]
    pieces = [choice.delta.content for choice in choices if choice.delta.content]
    assert choices[0].delta.role == "assistant"
    assert "".join(pieces).startswith("The capital of France is Paris.")
    assert choices[-1].finish_reason == "stop"
    # Each token of this answer has text, except for the one that ends it.
    assert last.usage.completion_tokens == len(pieces) + 1


@pytest.mark.parametrize("case", REFERENCE["cases"])
def test_greedy_tokens_equal_those_of_transformers(client, case):
    check_greedy(client, MODEL, case)


def test_the_client_understands_an_error(client):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model=MODEL, prompt="word " * 9000)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "prompt")
