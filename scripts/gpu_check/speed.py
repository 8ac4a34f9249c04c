"""Times at the real models' dimensions, on random weights."""

from __future__ import annotations

from typing import Any

from .rig import GOLDEN, NotRun, Rig

DECODE_GOAL, PREFILL_GOAL = 0.7, 0.5
# Long enough that attention counts beside the matmuls.
CONTEXT = 16_384
# What a layer of XS takes with Q4_K experts, and the rest of it with its cache and workspace.
XS_LAYER_GIB, XS_REST_GIB, XS_LAYERS = 0.52, 3.5, 40
# S with 8-bit experts, its drafter and a long context.
S_GIB = 150


def bench(rig: Rig, model: list[str], flags: list[str], plain: str = "") -> Any:
    if rig.is_tiny:
        model = [str(GOLDEN / "s-w8a16"), "--max-model-len", "128", "--device-memory", "64MiB"]
    command = [rig.binary, "bench", *model, "--load-format", "dummy", "--json", *flags]
    return rig.run_json(command, plain=plain)


def part_of(rig: Rig, name: str) -> list[str]:
    return [name, "--weights", "w8a16", "--layers", str(rig.layers)]


def sizes(rig: Rig, rows: str, contexts: str, prompt: int) -> list[str]:
    flags = ["--rows", rows, "--contexts", contexts, "--prefill-context", str(CONTEXT)]
    flags += ["--prefill-tokens", str(prompt), "--max-num-batched-tokens", "2048"]
    tiny = ["--rows", rows, "--contexts", "64", "--prefill-context", "64", "--prefill-tokens", "40"]
    return tiny if rig.is_tiny else flags


def milliseconds(report: Any) -> dict[str, float]:
    times = {f"{it['rows']} at {it['context']}": it["milliseconds"] for it in report["steps"]}
    if step := report["prefill_step"]:
        times[f"{step['rows']} in prefill"] = step["milliseconds"]
    return times


def describe(report: Any) -> str:
    figures = [f"{name}: {time:.2f}" for name, time in milliseconds(report).items()]
    summary = f"ms a step, by rows and context: {'; '.join(figures)}"
    if prompt := report["prefill"]:
        summary += f"; a prompt of {prompt['tokens']} at {prompt['tokens_per_second']:.0f} tok/s"
    return summary


def against(goal: float, share: float) -> str:
    return f"{share:.0%} ({'meets' if share >= goal else 'below'} the goal of {goal:.0%})"


def goals(rig: Rig) -> str:
    """As much of XS as one card holds."""
    layers = int((0.9 * rig.card_gib - XS_REST_GIB) / XS_LAYER_GIB) // 4 * 4
    layers = max(2, min(XS_LAYERS, layers))
    model = ["xs-2.1", "--weights", "q4_k", "--layers", str(layers)]
    report = bench(rig, model, [*rig.flags("cuda"), *sizes(rig, "1", "4096", 0)])
    step, prefill = report["steps"][0], report["prefill_step"]
    rig.measured["card"] = report["device"]
    rig.measured["decode"] = {
        "bytes": sum(kernel["bytes"] for kernel in step["kernels"]),
        "launches": sum(kernel["launches"] for kernel in step["kernels"]),
        "seconds": step["milliseconds"] / 1e3,
    }
    summary = (
        f"{layers} of {XS_LAYERS} layers in Q4_K: one row takes {step['milliseconds']:.2f} ms, "
        f"and reads at {against(DECODE_GOAL, step['bandwidth_share'])} of the measured copy "
        f"bandwidth, {report['copy_gb_per_second']:.0f} GB/s; prefill does "
        f"{prefill['tflops_per_second']:.1f} TFLOP/s"
    )
    if not (peak := report["maker_tflops_per_second"]):
        return f"{summary}; this card's BF16 rate is not known"
    share = against(PREFILL_GOAL, prefill["tflops_per_second"] / peak)
    return f"{summary}, {share} of the maker's BF16 figure, {peak:.0f}"


def note_rates(rig: Rig, report: Any) -> None:
    """Keeps what prefill's large kernels reach. If some round, only those count."""
    for name, kinds in [("matmul", ["matmul", "experts"]), ("attention", ["attention"])]:
        kernels = [it for it in report["prefill_step"]["kernels"] if it["kernel"] in kinds]
        rounded = [it for it in kernels if it["rounded"]]
        counted, key = (rounded, f"rounded_{name}") if rounded else (kernels, name)
        if seconds := sum(it["milliseconds"] for it in counted) / 1e3:
            rates = rig.measured.setdefault("flops_per_second", {})
            rates[key] = sum(it["flops"] for it in counted) / seconds


def part_of_s(rig: Rig, tensor: int, plain: str = "") -> str:
    """With `plain`, beside the times with every fast path on."""
    flags = [*rig.flags("cuda", tensor), *sizes(rig, "1,8", str(CONTEXT), 0 if plain else 8192)]
    report = bench(rig, part_of(rig, "s-2.1"), flags, plain)
    if tensor == 1:
        note_rates(rig, report)
    times = rig.found[f"times on {tensor}, {plain}"] = milliseconds(report)
    fast = rig.found.get(f"times on {tensor}, ")
    if not plain or not fast:
        return describe(report)
    figures = [f"{name}: {times[name]:.3f} / {fast[name]:.3f}" for name in times if name in fast]
    return f"ms a step off / on, by rows and context: {'; '.join(figures)}"


def all_of_s(rig: Rig) -> str:
    if min(rig.cards, rig.tensor) * rig.card_gib < S_GIB or rig.is_tiny:
        raise NotRun(f"it needs cards of {S_GIB} GiB in all")
    model = ["s-2.1", "--weights", "w8a16", "--draft", "s-2.1-dflash"]
    flags = [*rig.flags("cuda", rig.tensor), *sizes(rig, "1,8", "4096,150000", 8192)]
    # The times of these drafts are in the details.
    return describe(bench(rig, model, [*flags, "--num-speculative-tokens", "5"]))


def on_wgpu(rig: Rig, name: str) -> str:
    usual = ["--rows", "1,8", "--contexts", "4096,32768"]
    flags = sizes(rig, "1,8", "", 0) if rig.is_tiny else usual
    report = bench(rig, part_of(rig, name), [*rig.flags("wgpu"), *flags])
    return f"{report['device']}; {describe(report)}"


def host_tier(rig: Rig, flags: list[str]) -> str:
    """`bench` fails if the copies change a result."""
    tokens = 64 if rig.is_tiny else CONTEXT
    least = ["--rows", "1", "--contexts", "64", "--prefill-tokens", "0"]
    flags = [*flags, *least, "--restore-tokens", str(tokens)]
    times = bench(rig, part_of(rig, "xs-2.1"), flags)["restore"]
    if "host_seconds" not in times:
        raise NotRun("the device has no memory of its own")
    computed, copied = times["computed_seconds"], times["host_seconds"]
    return f"{tokens} tokens take {computed:.3f} s to compute, and {copied:.3f} s to copy back"
