"""Trains the tokenizer, and turns conversations into tokens to learn from."""

import json
import random
import re
from typing import NamedTuple

import tokenizers
import torch
from torch import Tensor

from builtin.corpus import Conversation, conversation
from builtin.exchanges import function_name
from laguna.tokenizer import (
    ASSISTANT,
    BOS,
    END_ASSISTANT,
    END_THINK,
    THINK,
    control_tokens,
    make_tokenizer,
)


def train_tokenizer(vocab_size: int) -> tokenizers.Tokenizer:
    rng, controls = random.Random("tokenizer"), control_tokens()
    control = re.compile("|".join(map(re.escape, controls)))
    texts = [part for _ in range(4000) for part in control.split(conversation(rng).text())]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = make_tokenizer([], len(controls) + len(alphabet)).pre_tokenizer
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=vocab_size, initial_alphabet=alphabet, show_progress=False
    )
    learner.train_from_iterator(texts, trainer)
    return make_tokenizer(json.loads(learner.to_str())["model"]["merges"], vocab_size)


class Sample(NamedTuple):
    ids: Tensor
    generated: Tensor  # for each token, whether the model is the one to write it
    system: range = range(0)  # the positions of the system message


def encode(tokenizer: tokenizers.Tokenizer, chat: Conversation) -> Sample:
    ids = tokenizer.encode(chat.text(), add_special_tokens=False).ids
    generated, replying = [False], False
    for before, token in zip(ids, ids[1:], strict=False):
        replying = before == ASSISTANT or (replying and before != END_ASSISTANT)
        # The template writes the token after <assistant>, and closes reasoning that was dropped.
        given = before == ASSISTANT or (before, token) == (THINK, END_THINK)
        generated.append(replying and not given)
    system = chat.history[0]["content"] if chat.history[0]["role"] == "system" else ""
    start, end = (len(tokenizer.encode("<system>" + text).ids) for text in ("", system))
    return Sample(torch.tensor(ids), torch.tensor(generated), range(start, end))


def copying_drill(tokenizer: tokenizers.Tokenizer, rng: random.Random) -> Sample:
    """A run of names and numbers, three times over.

    Conversations alone hold too little copying to teach it in the time that there is.
    """
    words = [
        function_name(rng) if rng.random() < 0.85 else str(rng.randrange(1000))
        for _ in range(rng.randint(2, 7))
    ]
    run = tokenizer.encode("".join(rng.choice("    /") + word for word in words)).ids[1:]
    ids = torch.tensor([BOS] + run * 3)
    return Sample(ids, torch.arange(len(ids)) > len(run) + 1)
