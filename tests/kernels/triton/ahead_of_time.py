"""Compiles the kernels for a GPU that is not there.

The back end runs on meta tensors, with a driver that names a target and launches that only compile. So each kernel is
specialized by Triton itself, on the arguments that the back end really passes.
"""

import importlib
import os
import pkgutil
import re
import subprocess
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.check.hot import MIXED, random_hot_code
from aquaserve.kernels.check.sampling import make_draws
from aquaserve.kernels.layout import (
    Code,
    ExactPages,
    ExpertInput,
    Heads,
    HotPages,
    LayerCode,
    NormBounds,
    Records,
    Recurrence,
    RecurrentWeights,
    Selector,
    States,
)
from aquaserve.kernels.quantized import Grid, QuantizedWeight
from aquaserve.kernels.worklist import (
    BlockCopy,
    Decode,
    EncodeItem,
    ExpandItem,
    HotEncodeItem,
    RebuildItem,
    SealedSegment,
    Segment,
    Split,
    StateSegment,
    Worklist,
)

META = torch.device("meta")


class Compiled(NamedTuple):
    kernel: str
    registers: int
    spilled: int  # bytes of stack a thread
    looped: Counter  # how many of each machine instruction lie inside a loop
    shared: int
    ptx: str
    serialized: bool  # ptxas gave up on sm_90's asynchronous products, and waits for each instruction of them


def empty(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device=META)


def work(*rows):
    return Worklist(type(rows[0]), len(rows), META).fill(rows)


def dense_layer(backend, heads, ffn, groups):
    dtype, hidden, width, tokens = heads.dtype, heads.queries * heads.size, heads.width, 2 * PAGE
    x = backend.rms_norm(empty(tokens, hidden, dtype=dtype), empty(hidden, dtype=dtype), 1e-5)
    backend.linear(x, backend.pack(empty(2 * ffn, hidden, dtype=dtype), gated=True))
    for rows in (1, 2):
        backend.normed_linear(x[:rows], x[0], 1e-5, backend.pack(empty(2 * ffn, hidden, dtype=dtype), gated=True))
    q, k, v = empty(tokens, hidden + 2 * width, dtype=dtype).split([hidden, width, width], 1)
    rope = empty(1024, heads.size, PAGE, dtype=torch.float32)
    qkv = q, k, v
    q = torch.empty_like(q, memory_format=torch.contiguous_format)

    arena = empty(40_000, 33 << 16, dtype=torch.uint8)
    pages, into = ExactPages(heads, arena, empty(2048, 8, dtype=torch.int32)), backend.empty_attention(q, heads)
    segments = work(Segment(0, 1, 100_000, 0, 0), Segment(1, PAGE, 64 * PAGE, 0, 1024))
    backend.rotate_and_store(qkv, rope, pages, segments, 1, q)
    backend.attend_exact(q, pages, segments, 1, into)

    records = Records(heads, arena, backend.scratch(1024, heads, META), rope)
    for group in groups:
        shapes = ((width, width - 70), (width - 70, width))
        keys, values = (
            Code(
                torch.zeros(width),
                *(torch.ones(shape).half() for shape in ((inputs, width), *shapes)),
                torch.full(((width - 70) // group,), 4, dtype=torch.int32),
                torch.zeros(512, group).half(),
                offset=0,
            )
            for inputs in (width, 2 * width)
        )
        code = backend.pack_code(LayerCode(1, keys, values))
        backend.encode(records, work(EncodeItem(0, 0, 1, 0, 2)), code, pages, 1)
        backend.rebuild(records, work(RebuildItem(1, 0)), code)
    segments = work(SealedSegment(0, 1, 781 * PAGE, 0, 2), SealedSegment(1, PAGE, 64 * PAGE, 800, 3))
    backend.attend_records(q, records, segments, code, into)
    backend.expand(records, work(ExpandItem(0, 0, 0)), code, pages)

    hot = HotPages(heads, arena, empty(2048, 3, dtype=torch.int32))
    basis = backend.pack_hot_code(random_hot_code(heads, 1, MIXED, torch.Generator()))
    backend.encode_hot(hot, work(HotEncodeItem(0, 0, 0, 2)), basis, pages, 1)
    backend.attend_hot(q, hot, segments, basis, into)
    backend.attend_records(q, records, work(SealedSegment(0, 1, 781 * PAGE, 0, 2)), code, into)
    chunk = [Segment(i * PAGE, PAGE, (40 + i) * PAGE, 0, 0) for i in range(2)]
    backend.attend_exact(q, pages, work(*chunk), 1, into)
    backend.attend_hot(q, hot, work(*(SealedSegment(s.row, PAGE, s.position, 0, 2) for s in chunk)), basis, into)
    decodes = work(Decode(0, 1, 999, 896, 0, 2, 0, 1)), work(Split(0, 999, 896, 0, 0, 7))
    for earlier in (None, (hot, basis)):
        backend.attend_decodes(qkv, rope, pages, *decodes, 1, earlier, q)
    backend.copy_blocks(arena, work(BlockCopy(0, 1)))

    logits, counts, draws = empty(2, 128256, dtype=dtype), empty(2, 128256, dtype=torch.int16), make_draws(META, 2)
    backend.sample(backend.adjust_logits(logits, draws, counts, draws.data), draws, counts)


def expert_layer(backend, dtype, selector, hidden, wide, low, token_counts):
    experts = selector.experts

    def matrix(outputs, inputs, gated=False):
        return backend.pack(empty(experts, outputs * (1 + gated), inputs, dtype=dtype), gated=gated)

    for tokens in token_counts:
        x, scores = empty(tokens, hidden, dtype=dtype), empty(tokens, experts * low, dtype=dtype)
        choice = backend.select(scores, selector)
        backend._rows = empty(1, dtype=torch.int32) if tokens == 1 else None  # as in a graph
        dispatch = backend.dispatch(choice, empty(experts, dtype=torch.int64))
        if selector.by_norm:
            bounds = NormBounds(empty(experts, dtype=torch.float32), empty(experts, dtype=torch.float32), 0.01, 0.001)
            survivors = backend.prune(empty(tokens, experts, dtype=dtype), x, bounds, selector)
            backend.select(scores, replace(selector, rest_scale=2**-12), None, survivors.stopped)
            by_expert = empty(tokens, experts, wide + 1, dtype=dtype)[..., 1:]
            backend.grouped_linear(x, matrix(wide, hidden), dispatch, ExpertInput.TOKEN, by_expert)
            gate = backend.grouped_linear(scores, matrix(wide, low), dispatch, ExpertInput.EXPERT)
            y = backend.grouped_linear(x, matrix(wide, hidden), dispatch, ExpertInput.TOKEN, gate)
        else:
            y = backend.grouped_linear(x, matrix(wide, hidden, gated=True), dispatch, ExpertInput.TOKEN)
        backend.combine(backend.grouped_linear(y, matrix(hidden, wide), dispatch, ExpertInput.PAIR), choice, x, 1.0)


def in_bf16(backend):
    """Llama-3.1-8B, Qwen3-30B-A3B's routed layer, and Granite's as AoE, in every tile, and both recurrent layers."""
    dense_layer(backend, Heads(32, 8, 128, 0.1, torch.bfloat16), 14336, groups=(1, 2))
    expert_layer(backend, torch.bfloat16, Selector(128, 8, False, True), 2048, 768, 1, (1, 512, 8192))
    expert_layer(backend, torch.bfloat16, Selector(32, 8, True, True), 1024, 512, 341, (1, 8192))
    for shape in (Recurrence(True, 16, 32, 128, 128), Recurrence(False, 1, 48, 128, 64)):
        recurrent_layer(backend, shape, torch.bfloat16)


def recurrent_layer(backend, shape, dtype):
    states = States(shape, empty(40_000, 33 << 16, dtype=torch.uint8), empty(768, 40, dtype=torch.int32))
    weights = RecurrentWeights(*(empty(shape.channels, dtype=torch.float32) for _ in range(5)))
    x, gates = empty(PAGE, shape.channels + 64, dtype=dtype).split([shape.channels, 64], 1)
    segments = work(StateSegment(0, PAGE, 0, 0, -1, 0))
    backend.scan(backend.convolve(x, weights, states, segments, 1), gates, weights, states, segments, 1)


def with_wide_heads(backend):
    """Gemma 2's windowed layer, and Qwen3-Next's 512 experts."""
    dense_layer(backend, Heads(16, 8, 256, 0.06, torch.bfloat16, 4096, 50.0), 14336, groups=(1,))
    backend.select(empty(9, 512, dtype=torch.bfloat16), Selector(512, 10, False, True))


def quantized(backend):
    """Each way of unpacking, at Llama-3.1-8B's and Qwen3-30B-A3B's shapes, in each product."""
    forms = (Grid.INT4, 128, True), (Grid.FP4, 32, False), (Grid.FP8, 4096, False), (Grid.INT8, 64, False)

    def matrix(grid, group, zeros, *shape):
        scales = empty(*shape[:-1], -(-shape[-1] // group), dtype=torch.float32)
        codes, zeros = empty(*shape, dtype=torch.uint8), scales if zeros else None
        return backend.pack(
            QuantizedWeight(grid, codes, scales, group, torch.bfloat16, zeros, fp8_inputs=True), gated=True
        )

    x = empty(512, 4096, dtype=torch.bfloat16)
    for form in forms:
        for rows in (1, 2, 100, 512):
            backend.normed_linear(x[:rows], x[0], 1e-5, matrix(*form, 28672, 4096))
    for form, tokens in zip(forms[:2], (1, 512), strict=True):
        choice = backend.select(x[:tokens, :128], Selector(128, 8, False, True))
        dispatch = backend.dispatch(choice, empty(128, dtype=torch.int64))
        backend.grouped_linear(x[:tokens, :2048], matrix(*form, 128, 1536, 2048), dispatch, ExpertInput.TOKEN)


def in_fp32(backend):
    dense_layer(backend, Heads(32, 8, 128, 0.1, torch.float32), 14336, groups=(1,))
    expert_layer(backend, torch.float32, Selector(8, 2, False, True), 4096, 14336, 1, (1, 8192))


def in_fp16(backend):
    """SmolLM2-135M, and Granite as AoE with d_low 256, whose experts are 569 wide."""
    dense_layer(backend, Heads(9, 3, 64, 0.1, torch.float16), 1536, groups=(1,))
    expert_layer(backend, torch.float16, Selector(32, 8, True, True), 1024, 569, 256, (1, 8192))


def compile_for(backend, workload, capability):
    import triton
    from triton.backends.compiler import GPUTarget

    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: capability,  # Triton keeps a target and its kernels for each device
            get_current_stream=lambda device: 0,
        )
    )
    kernels = {}
    importlib.import_module("aquaserve.kernels.triton.card").card.cache_clear()

    def launcher(function, grid):
        def launch(*args, **options):
            kernel = function.run(*args, grid=grid, warmup=True, **options)
            kernels[kernel.hash] = kernel

        return launch

    triton.JITFunction.__getitem__ = launcher
    workload(backend)
    return [measure(kernel, Path(triton.knobs.nvidia.cuobjdump.path)) for kernel in kernels.values()]


def looped(sass):
    code = [(int(at, 16), text) for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?([^;]+);", sass)]
    loops = [(int(to, 16), at) for at, text in code for to in re.findall(r"BRA .*0x([0-9a-f]+)", text)]
    return Counter(re.match(r"\w+", text)[0] for at, text in code if any(begin <= at <= end for begin, end in loops))


def measure(kernel, cuobjdump):
    ptx = kernel.asm["ptx"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        flags = [
            "--dump-resource-usage",
            *["--dump-sass"]
            * (kernel.name in ("_attend_hot", "_scan_hot", "_few_rows", "_grouped_linear") or "wgmma" in ptx),
        ]
        env = {**os.environ, "PATH": str(cuobjdump.parent)}  # where it finds its disassembler
        usage = subprocess.check_output([cuobjdump, *flags, file.name], text=True, env=env, stderr=subprocess.STDOUT)
    serialized = 0 < usage.count("HGMMA") <= usage.count("WARPGROUP.DEPBAR")
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    return Compiled(kernel.name, int(registers), int(stack), looped(usage), kernel.metadata.shared, ptx, serialized)


def uncovered(backend, launched):
    """The package's Triton functions that are neither among `launched` nor called, at any depth, by one that is."""
    import triton

    package = importlib.import_module("aquaserve.kernels.triton")
    modules = [importlib.import_module(m.name) for m in pkgutil.walk_packages(package.__path__, f"{package.__name__}.")]
    functions = {f.__name__: f for m in modules for f in vars(m).values() if isinstance(f, triton.JITFunction)}
    pending = list(launched)
    while pending:
        if function := functions.pop(pending.pop(), None):
            pending += function.fn.__code__.co_names
    return sorted(functions)
