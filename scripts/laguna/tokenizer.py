"""A byte-level BPE tokenizer with Laguna's pipeline, control-token ids and byte ids."""

from pathlib import Path

import tokenizers

from laguna.files import Record, write_json

BOS, PAD, MASK, EOS = 2, 9, 12, [2, 24]
THINK, END_THINK, ASSISTANT, END_ASSISTANT = 18, 19, 23, 24


def tag(word: str) -> str:
    return f"\u3008|{word}|\u3009"


def control_tokens() -> list[str]:
    added = [
        tag(w)
        for w in (
            "UNK CODE_START EOS CODE_END META_START META_END FIM_MIDDLE FIM_SUFFIX "
            "SEP PAD CLS FIM_START MASK"
        ).split()
    ]
    added += ["|\u25ca|", "\u3008|", "|\u3009", "\u3008|/", "/|\u3009", "<think>", "</think>"]
    added += [tag(f"SPECIAL_{i}") for i in range(1, 51)]
    added[23:27] = ["<assistant>", "</assistant>", "<tool_call>", "</tool_call>"]
    return added


def make_tokenizer(merges: list[tuple[str, str]], vocab_size: int) -> tokenizers.Tokenizer:
    """Takes as many of `merges` as fill the vocabulary."""
    added, pre = control_tokens(), tokenizers.pre_tokenizers
    vocab = {piece: i for i, piece in enumerate(added + sorted(pre.ByteLevel.alphabet()))}
    used = []
    for left, right in merges:
        if len(vocab) < vocab_size:
            vocab.setdefault(left + right, len(vocab))
            used.append((left, right))
    assert len(vocab) == vocab_size, f"the merges give only {len(vocab)} tokens"
    tok = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, used))
    tok.pre_tokenizer = pre.Sequence(
        [
            pre.Split(tokenizers.Regex(r"(?:\r?\n)+(?!\r?\n)"), "merged_with_next"),
            pre.Split(
                tokenizers.Regex(
                    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}|"
                    r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
                ),
                "isolated",
            ),
            pre.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tok.decoder = tokenizers.decoders.ByteLevel()
    tok.post_processor = tokenizers.processors.TemplateProcessing(
        single=f"{added[BOS]} $A", special_tokens=[(added[BOS], BOS)]
    )
    tok.add_tokens(
        [
            tokenizers.AddedToken(t, special=i not in (18, 19, 23, 25, 26), normalized=False)
            for i, t in enumerate(added)
        ]
    )
    return tok


def write_tokenizer(out: Path, tok: tokenizers.Tokenizer) -> None:
    config: Record = {
        f"{k}_token": tag(v)
        for k, v in dict(
            bos="EOS", eos="EOS", pad="PAD", mask="MASK", unk="UNK", sep="SEP", cls="CLS"
        ).items()
    }
    config.update(tokenizer_class="PreTrainedTokenizerFast", clean_up_tokenization_spaces=False)
    tok.save(str(out / "tokenizer.json"), pretty=False)
    write_json(out / "tokenizer_config.json", config)
