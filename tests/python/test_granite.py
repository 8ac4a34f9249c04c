"""A trained mixture of experts. The tests marked `slow` run with `pytest -m slow`."""

import array
import json
import subprocess

import pytest
from conftest import BINARY, ROOT, check_greedy, client_of

from peers import models

REFERENCE = json.loads((ROOT / "tests/data/granite-greedy.json").read_text(encoding="utf-8"))
MODEL = REFERENCE["model"]
SMALL = ["--max-model-len", "512", "--max-num-seqs", "1"]
EXACT = [*SMALL, "--precision", "exact"]


@pytest.mark.parametrize("backend", ["cpu", pytest.param("wgpu", marks=pytest.mark.slow)])
def test_greedy_tokens_equal_those_of_transformers(tmp_path_factory, backend):
    with client_of(tmp_path_factory, MODEL, "--backend", backend, *EXACT) as client:
        for case in REFERENCE["cases"]:
            check_greedy(client, MODEL, case)


@pytest.mark.slow
def test_emulated_cuda_chooses_the_experts_of_transformers(tmp_path):
    tokens, out, routing = tmp_path / "tokens.json", tmp_path / "out", REFERENCE["routing"]
    tokens.write_text(json.dumps(routing["prompt_ids"]))
    dump = [BINARY, "dump", MODEL, "--backend", "cuda", "--device-ids", "0", *EXACT]
    subprocess.run(
        [ROOT / "scripts/emulated-cuda", *dump, "--tokens", tokens, "--out", out], check=True
    )
    stored = out.read_bytes()
    data_at = 8 + int.from_bytes(stored[:8], "little")
    start, end = json.loads(stored[8:data_at])["experts"]["data_offsets"]
    found = array.array("i", stored[data_at + start : data_at + end]).tolist()
    assert found == [expert for layer in routing["experts"] for expert in layer]


@pytest.mark.slow
def test_experts_in_host_memory_change_no_bit_on_wgpu(tmp_path):
    tokens, out = tmp_path / "tokens.json", tmp_path / "out"
    # A prefill step, and then a decode step.
    tokens.write_text(json.dumps((REFERENCE["routing"]["prompt_ids"] * 20)[:20]))
    command = [BINARY, "dump", MODEL, "--backend", "wgpu", *SMALL, "--tokens", tokens, "--out", out]

    def dump(*flags):
        arguments = [*command, "--max-num-batched-tokens", "17", *flags]
        log = subprocess.run(arguments, check=True, capture_output=True, text=True).stderr
        assert ("experts are in host memory" in log) == bool(flags)
        return out.read_bytes()

    assert dump() == dump("--n-cpu-moe", "18") == dump("--cpu-moe")


@pytest.fixture(scope="module")
def gguf(tmp_path_factory):
    """A client of the Q4_K_M file that llama.cpp's converter and quantiser make."""
    flags = ["--backend", "cpu", "--served-model-name", MODEL, *SMALL]
    with client_of(tmp_path_factory, models.granite(), *flags) as client:
        yield client


@pytest.mark.slow
def test_the_gguf_answers_sensibly(gguf):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    [choice] = gguf.chat.completions.create(model=MODEL, messages=messages, temperature=0).choices
    assert "Paris" in choice.message.content and choice.finish_reason == "stop"


@pytest.mark.slow
def test_the_gguf_tokenises_as_tokenizer_json_does(tmp_path_factory, gguf):
    texts = [
        "x =  1\n    22,\t\t333\r\n\n  4.5e-6 ½ ٣٤ 一二",
        "<|start_of_role|>user<|end_of_role|> café 🌤<|end_of_text|>\n<|tool_call|><fim_prefix>",
        *(path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("docs/**/*.md"))),
        *(path.read_text(encoding="utf-8") for path in sorted(ROOT.glob("scripts/*.py"))),
    ]

    def tokens(client, text):
        url = str(client.base_url).replace("/v1/", "/tokenize")
        return client.post(url, cast_to=object, body={"prompt": text})["tokens"]

    with client_of(tmp_path_factory, MODEL, "--backend", "cpu", *SMALL) as original:
        for text in texts:
            assert tokens(gguf, text) == tokens(original, text) != []
