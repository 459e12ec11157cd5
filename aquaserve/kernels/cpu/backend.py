"""The C++ kernels as a back end. Activations are fp32, whatever the weights are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from aquaserve.config.paging import PAGE
from aquaserve.kernels.backend import Backend, RecordedStep
from aquaserve.kernels.cpu import _native
from aquaserve.kernels.cpu.memory import BumpAllocator, allocate
from aquaserve.kernels.cpu.packing import PackedCode, PackedLayerCode, add_cpu_operands, pack_matrix, pack_quantized
from aquaserve.kernels.cpu.recorder import OpRecorder
from aquaserve.kernels.layout import (
    ALL_EXPERTS,
    QKV,
    Activation,
    Dispatch,
    Draws,
    ExactPages,
    ExpertInput,
    Heads,
    HotCode,
    HotPages,
    LayerCode,
    Matrix,
    NormBounds,
    PartialAttention,
    Records,
    RecurrentWeights,
    Selector,
    States,
    Survivors,
    TopKOutput,
)
from aquaserve.kernels.quantized import QuantizedWeight, Weight
from aquaserve.kernels.reference.sampling import hashed_seeds
from aquaserve.kernels.worklist import Worklist

INSTRUCTION_SETS: dict[str, Any] = _native.available()  # best first
_NAMES = {
    "avx512_bf16": "AVX-512 with bf16",
    "avx512_vnni": "AVX-512 with VNNI",
    "avx512": "AVX-512",
    "avx2": "AVX2",
    "portable": "portable vectors",
}


class CpuBackend(Backend):
    """Runs each C++ kernel at once, or within `record_step` collects it for replay."""

    device = torch.device("cpu")

    def __init__(self, threads: int, instruction_set: str | None = None) -> None:
        self.instruction_set = instruction_set or next(iter(INSTRUCTION_SETS))
        self._kernels = INSTRUCTION_SETS[self.instruction_set]
        self._recorder: OpRecorder | None = None
        self._allocator = BumpAllocator()
        _native.set_threads(threads)
        self.description = f"C++, {_NAMES[self.instruction_set]}, {_native.threads()} threads"

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype) if self._recorder is None else self._recorder.empty(shape, dtype)

    def _run(self, op: Any, rows: int = 0) -> None:
        if self._recorder is None:
            op(rows)
        else:
            self._recorder.ops.append(op)

    def record_step(self, step: Callable[[Tensor], Tensor], ids: Tensor) -> RecordedStep:
        recorder = self._recorder = OpRecorder()
        try:
            result = step(ids)
        finally:
            self._recorder = None
        replays: list[Callable[[int], object]] = []
        for native, run in groupby(recorder.ops, lambda op: isinstance(op, _native.Op)):
            ops = list(run)
            replays += [_native.Op(ops)] if native else ops

        def program(rows: int, _owners: object = (recorder, step, ids)) -> Tensor:  # an Op holds only addresses
            if rows > len(ids):
                raise ValueError(f"a step of {rows} tokens was recorded for at most {len(ids)}")
            for replay in replays:
                replay(rows)
            return result[:rows]

        return program

    def call(self, function: Callable[..., object], *activations: Tensor) -> None:
        if self._recorder is None:
            function(*activations)
        else:
            aliases = list(map(self._recorder.alias, activations))
            self._recorder.ops.append(lambda rows: function(*[x[:rows] for x in aliases]))

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        # After an operation of its own, torch's threads spin for milliseconds on the cores that ours need.
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            yield
        finally:
            torch.set_num_threads(threads)

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return self._pack(weight, bias, self._allocator, gated)

    def pack_briefly(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        return self._pack(weight, bias, None, gated)

    def _pack(self, weight: Weight, bias: Tensor | None, allocator: BumpAllocator | None, gated: bool) -> Matrix:
        if isinstance(weight, QuantizedWeight):
            return pack_quantized(weight, bias, allocator, gated=gated)
        pairs = weight.dtype == torch.bfloat16 and self.instruction_set == "avx512_bf16"
        return pack_matrix(weight, bias, allocator, gated=gated, pairs=pairs)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        widths = [part.shape[1] for part in parts]
        out = self.empty(len(parts[0]), sum(widths))
        for part, target in zip(parts, out.split(widths, 1), strict=True):
            self._run(self._kernels.copy(part, target), len(part))
        return out

    def embed(self, ids: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        out = self.empty(len(ids), table.inputs)
        self._run(self._kernels.embed(ids, table, scale, out), len(ids))
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        out = self.empty(*x.shape)
        self._run(self._kernels.rms_norm(x, weight, len(weight), eps, residual, out), len(x))
        return out

    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        out = self.empty(len(x), matrix.outputs)
        self._run(self._kernels.linear(x, None, 0.0, matrix, residual, scale, out), len(x))
        return out

    def normed_linear(self, x: Tensor, gain: Tensor, eps: float, matrix: Matrix, scale: float = 1.0) -> Tensor:
        out = self.empty(len(x), matrix.outputs)
        self._run(self._kernels.linear(x, gain, eps, matrix, None, scale, out), len(x))
        return out

    def gate(self, x: Tensor, gates: Tensor, activation: Activation, bias: Tensor | None = None) -> Tensor:
        out = self.empty(*x.shape)
        self._run(self._kernels.gate(x, gates, activation, bias, out), len(x))
        return out

    def prune(self, leading: Tensor, x: Tensor, bounds: NormBounds, selector: Selector) -> Survivors:
        out = Survivors(self.empty(len(x), selector.experts, dtype=torch.int32), self.empty(len(x), selector.experts))
        self._run(self._kernels.prune(leading, x, bounds, selector, out), len(x))
        return out

    def select(
        self, x: Tensor, selector: Selector, bias: Tensor | None = None, stopped: Tensor | None = None
    ) -> TopKOutput:
        out = TopKOutput(self.empty(len(x), selector.active, dtype=torch.int32), self.empty(len(x), selector.active))
        self._run(self._kernels.select(x, selector, bias, stopped, out), len(x))
        return out

    def dispatch(self, choice: TopKOutput, load: Tensor) -> Dispatch:
        pairs = self.empty(*choice.experts.shape, dtype=torch.int32)
        out = Dispatch(pairs, self.empty(len(load) + 1, dtype=torch.int32))
        self._run(self._kernels.dispatch(choice, load, len(load), out), len(pairs))
        return out

    def grouped_linear(
        self, x: Tensor, matrix: Matrix, dispatch: Dispatch, source: ExpertInput, gate: Tensor | None = None
    ) -> Tensor:
        out = self.empty(len(x), dispatch.pairs.shape[1] * matrix.outputs)
        self._run(self._kernels.grouped_linear(x, matrix, dispatch, source, gate, out))
        return out

    def combine(
        self, x: Tensor, choice: TopKOutput, residual: Tensor | None, scale: float, held: range = ALL_EXPERTS
    ) -> Tensor:
        out = self.empty(len(x), x.shape[1] // choice.shares.shape[1])
        self._run(self._kernels.combine(x, choice, residual, scale, held.start, held.stop, out), len(x))
        return out

    def rotate_and_store(
        self, qkv: QKV, rope: Tensor, pages: ExactPages, segments: Worklist, layer: int, out: Tensor
    ) -> None:
        self._run(self._kernels.rotate_and_store(*qkv, rope, pages, segments, layer, out))

    def attend_exact(
        self, q: Tensor, pages: ExactPages, segments: Worklist, layer: int, into: PartialAttention
    ) -> None:
        self._run(self._kernels.attend_exact(q, pages, segments, layer, into))

    def attend_records(
        self, q: Tensor, records: Records, segments: Worklist, code: LayerCode, into: PartialAttention
    ) -> None:
        self._run(self._kernels.attend_records(q, records, segments, code, into))

    def rebuild(self, records: Records, work: Worklist, code: LayerCode) -> None:
        self._run(self._kernels.rebuild(records, work, code))

    def encode(self, records: Records, work: Worklist, code: LayerCode, source: ExactPages, source_layer: int) -> None:
        self._run(self._kernels.encode(records, work, code, source, source_layer))

    def expand(self, records: Records, work: Worklist, code: LayerCode, target: ExactPages) -> None:
        self._run(self._kernels.expand(records, work, code, target))

    def encode_hot(self, hot: HotPages, work: Worklist, code: HotCode, source: ExactPages, source_layer: int) -> None:
        self._run(self._kernels.encode_hot(hot, work, code, source, source_layer))

    def attend_hot(self, q: Tensor, hot: HotPages, segments: Worklist, code: HotCode, into: PartialAttention) -> None:
        self._run(self._kernels.attend_hot(q, hot, segments, code, into))

    def convolve(self, x: Tensor, weights: RecurrentWeights, states: States, segments: Worklist, layer: int) -> Tensor:
        out = self.empty(*x.shape)
        self._run(self._kernels.convolve(x, weights, states, segments, layer, out))
        return out

    def scan(
        self, x: Tensor, gates: Tensor, weights: RecurrentWeights, states: States, segments: Worklist, layer: int
    ) -> Tensor:
        out = self.empty(len(x), states.shape.widths[2])
        self._run(self._kernels.scan(x, gates, weights, states, segments, layer, out))
        return out

    def adjust_logits(self, logits: Tensor, draws: Draws, counts: Tensor, masks: Tensor) -> Tensor:
        logits, out = logits.float(), torch.empty(logits.shape)
        self._kernels.adjust_logits(logits, draws.data, counts, masks, out)(len(out))
        return out

    def sample(self, logits: Tensor, draws: Draws, counts: Tensor) -> Tensor:
        logits, tokens, hashed = logits.float(), torch.empty(len(logits), dtype=torch.int32), draws.host.copy()
        hashed["seed"] = hashed_seeds(hashed)
        self._kernels.draw(logits, torch.from_numpy(hashed.view(np.int32)), counts, tokens)(len(tokens))
        return tokens

    def pack_hot_code(self, code: HotCode) -> HotCode:
        return add_cpu_operands(super().pack_hot_code(code))

    def pack_code(self, code: LayerCode) -> LayerCode:
        return PackedLayerCode(code.layer, code.keys, code.values, PackedCode(code.keys), PackedCode(code.values))

    def arena(self, blocks: int, block_bytes: int) -> Tensor:
        return allocate(blocks * block_bytes).view(blocks, block_bytes)

    def scratch(self, slots: int, heads: Heads, device: torch.device) -> Tensor:
        return torch.empty(slots, PAGE // _native.PANEL, 2 * heads.width, _native.PANEL, device=device)

    def states(self, scratch: Tensor, layer: int) -> Sequence[Tensor]:
        return scratch.transpose(1, 2).chunk(2, 1)
