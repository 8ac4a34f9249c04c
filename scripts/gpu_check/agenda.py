"""The checks, the most telling first, so that a slow host loses the least."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from . import golden, speed, transports
from .rig import Check, NotRun, Rig

BACKENDS = ["cuda", "wgpu"]
# Beside s-w8a16.
CASES = ["s-bf16", "w4a16-asym", "f16-overflow", "odd-shapes", "resaved", "fp8-block", "nvfp4"]
# Chunks of 8 go through the decode kernels, and on CUDA through graphs.
DECODE = ["--max-num-batched-tokens", "8"]

# The fast paths: those that need one card, with whether they round, and those that need several.
ON_ONE_CARD = {
    "joins_attention": False,
    "joins_router": False,
    "joins_combine": False,
    "rounds_attention": True,
    "rounds_prefill": True,
}
ACROSS_CARDS = ["samples_slices", "prefetches"]
FETCHES = "fetches_experts"
# wgpu's own have no switch. Its start-up check tries them under fast precision.
ON_WGPU = ["joins_spans", "integer_dots"]


def checks(rig: Rig) -> Iterator[Check]:
    yield from first_contact(rig, "cuda")
    yield from between_cards(rig)
    yield from cuda_times(rig)
    yield from each_fast_path_alone(rig)
    yield from experts_on_the_host(rig)
    yield from other_cases(rig, "cuda")
    yield from first_contact(rig, "wgpu")
    yield from other_cases(rig, "wgpu")
    for backend, tensor in [("cuda", rig.tensor), ("wgpu", 1)]:
        run = partial(speed.host_tier, rig, rig.flags(backend, tensor))
        yield Check(backend, f"the cache's host tier at {tensor}x1", run)
    yield Check("cuda", "doctor", partial(doctor, rig, "cuda"))
    for name in ["xs-2.1", "s-2.1"]:
        yield Check(
            "wgpu", f"time {rig.layers} layers of {name}", partial(speed.on_wgpu, rig, name)
        )
    for tool in ["memcheck", "racecheck"]:
        yield Check("cuda", f"compute-sanitizer, {tool}", partial(transports.sanitize, rig, tool))
    yield Check("wgpu", "doctor", partial(doctor, rig, "wgpu"))


def first_contact(rig: Rig, backend: str) -> Iterator[Check]:
    for name, flags in [("prefill", []), ("decode", DECODE)]:
        run = partial(golden.exact, rig, "s-w8a16", rig.flags(backend) + flags)
        yield Check(backend, f"golden s-w8a16, {name}", run)


def between_cards(rig: Rig) -> Iterator[Check]:
    yield Check("cuda", "links", partial(transports.links, rig))
    flags = rig.flags("cuda", rig.tensor)
    for transport in transports.TRANSPORTS:
        # Its prompt takes prefill's sums, and its drafts decode's.
        logits = partial(golden.exact, rig, "s-bf16", flags, transport)
        bits = partial(transports.same_bits, rig, transport)
        for name, check in [("golden s-bf16", logits), ("bits", bits)]:
            run = partial(transports.if_it_works, rig, transport, check)
            yield Check("cuda", f"{name} at {rig.tensor}x1, transport {transport}", run)
    run = partial(golden.fast, rig, "s-w8a16", flags)
    yield Check("cuda", f"golden s-w8a16 at {rig.tensor}x1, 16-bit sums", run)


def cuda_times(rig: Rig) -> Iterator[Check]:
    yield Check("cuda", "time xs-2.1", partial(speed.goals, rig))
    yield Check("cuda", f"time all of s-2.1 at {rig.tensor}x1", partial(speed.all_of_s, rig))
    for tensor, paths in [(1, list(ON_ONE_CARD)), (rig.tensor, ACROSS_CARDS)]:
        name = f"time {rig.layers} layers of s-2.1 at {tensor}x1"
        yield Check("cuda", name, partial(speed.part_of_s, rig, tensor))
        for path in paths:
            run = partial(speed.part_of_s, rig, tensor, path)
            yield Check("cuda", f"{name}, without {path}", run)


def each_fast_path_alone(rig: Rig) -> Iterator[Check]:
    one_card = rig.flags("cuda")
    run = partial(golden.exact, rig, "s-w8a16", one_card + DECODE, plain="all")
    yield Check("cuda", "golden s-w8a16, no fast path", run)
    for path, rounds in ON_ONE_CARD.items():
        others = ",".join(other for other in [*ON_ONE_CARD, *ACROSS_CARDS] if other != path)
        check, case = (golden.fast, "f16-overflow") if rounds else (golden.exact, "s-w8a16")
        run = partial(check, rig, case, one_card if rounds else one_card + DECODE, plain=others)
        yield Check("cuda", f"golden {case}, only {path}", run)
    run = partial(golden.fast, rig, "s-w8a16", one_card + DECODE)
    yield Check("cuda", "golden s-w8a16, decode, every fast path", run)
    for path in ACROSS_CARDS:
        run = partial(transports.unchanged_without, rig, path)
        yield Check("cuda", f"bits at {rig.tensor}x1, without {path}", run)


def experts_on_the_host(rig: Rig) -> Iterator[Check]:
    flags = [*rig.flags("cuda"), "--n-cpu-moe", "3"]
    for name, more, plain in [
        ("prefill", [], ""),
        ("decode", DECODE, ""),
        (f"decode, without {FETCHES}", DECODE, FETCHES),
        ("decode, the CPU computing", [*DECODE, "--cpu-computes-misses"], ""),
    ]:
        run = partial(golden.exact, rig, "s-w8a16", flags + more, plain=plain)
        yield Check("cuda", f"golden s-w8a16, experts on the host, {name}", run)


def other_cases(rig: Rig, backend: str) -> Iterator[Check]:
    tensor, pipeline = (2, 2) if backend == "cuda" else (2, 1)
    run = partial(golden.exact, rig, "s-bf16", rig.flags(backend, tensor, pipeline))
    yield Check(backend, f"golden s-bf16 at {tensor}x{pipeline}", run)
    for case in CASES:
        yield Check(backend, f"golden {case}", partial(golden.exact, rig, case, rig.flags(backend)))


def doctor(rig: Rig, backend: str) -> str:
    if rig.is_tiny:
        raise NotRun("it takes the real dimensions")
    rig.run([rig.binary, "doctor", "--backend", backend])
    return "every kernel agrees with the CPU"
