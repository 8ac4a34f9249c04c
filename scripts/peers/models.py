"""Makes the GGUF files that the benchmarks run, each once, under .tools/peers."""

from pathlib import Path

from .install import ROOT, bindings, bindings_source, execute, from_conda_forge, once

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CONVERTER_PACKAGES = ["pytorch-cpu=2.13", "transformers=5.17", "sentencepiece"]

QUANTISE = """
import ctypes, sys, llama_cpp
options = llama_cpp.llama_model_quantize_default_params()
options.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_K_M
sys.exit(llama_cpp.llama_model_quantize(*map(str.encode, sys.argv[1:]), ctypes.byref(options)))
"""


def converter_python() -> Path:
    return from_conda_forge("converter", CONVERTER_PACKAGES) / "bin/python"


def convert(model: str, kind: str, out: Path) -> None:
    """From the original weights, by llama.cpp's own converter."""
    fetch = (
        "from huggingface_hub import snapshot_download as fetch;"
        f"print(fetch({model!r}, allow_patterns=['*.safetensors', '*.json', 'merges.txt'],"
        " ignore_patterns=['*/*']))"
    )
    weights = execute(converter_python(), "-c", fetch).splitlines()[-1]
    converter = bindings_source()[1] / "vendor/llama.cpp/convert_hf_to_gguf.py"
    out.parent.mkdir()
    execute(converter_python(), converter, weights, "--outtype", kind, "--outfile", out)


def smollm2() -> Path:
    name = "smollm2-135m-instruct-q8_0.gguf"
    made = once(
        "model", f"{SMOLLM2} as Q8_0", lambda folder: convert(SMOLLM2, "q8_0", folder / name)
    )
    return made / name


def granite() -> Path:
    def make(folder: Path) -> None:
        convert(GRANITE, "bf16", whole := folder / "bf16.gguf")
        python, variables = bindings()
        execute(python, "-c", QUANTISE, whole, folder / name, **variables)
        whole.unlink()

    name = "granite-3.1-1b-a400m-instruct-q4_k_m.gguf"
    return once("granite", f"{GRANITE} as Q4_K_M", make) / name


def granite_q8_0() -> Path:
    name = "granite-3.1-1b-a400m-instruct-q8_0.gguf"
    made = once(
        "granite-q8_0", f"{GRANITE} as Q8_0", lambda folder: convert(GRANITE, "q8_0", folder / name)
    )
    return made / name


def xs() -> Path:
    def make(folder: Path) -> None:
        folder.mkdir()
        script, package = ROOT / "scripts/make_sized_gguf.py", "vendor/llama.cpp/gguf-py"
        path = str(bindings_source()[1] / package)
        execute(converter_python(), script, folder / name, "8", PYTHONPATH=path)

    name = "laguna-xs-2.1-8-layers-q4_k_m.gguf"
    return once("xs", "8 layers of Laguna XS 2.1 as Q4_K_M, with random weights", make) / name
