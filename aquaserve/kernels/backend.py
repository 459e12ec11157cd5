"""The operations that a back end provides, as one interface for each job. `reference/` defines their results.

Activations are [T, width], and may be column slices of a wider tensor. An empty work list does nothing.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from aquaserve.kernels.layout import (
    ALL_EXPERTS,
    QKV,
    Activation,
    Dispatch,
    Draws,
    ExactPages,
    ExpertInput,
    Heads,
    HotBasis,
    HotCode,
    HotPages,
    LayerCode,
    Matrix,
    NormBounds,
    PartialAttention,
    Product,
    Records,
    RecurrentWeights,
    Selector,
    States,
    Survivors,
    TopKOutput,
)
from aquaserve.kernels.quantized import QuantizedMatrix, QuantizedWeight, Weight, pack_rows
from aquaserve.kernels.worklist import Worklist
from aquaserve.parallel.peers import Peers

RecordedStep = Callable[[int], Tensor]  # a recorded step: from a number of tokens to its result
Step = Callable[[], Tensor]


class DeviceOps(ABC):
    """What every interface has: where its kernels run, and which they are."""

    device: torch.device
    description: str  # for start-up
    peers = Peers()  # the workers that share the model with this one
    asynchronous = False  # the device runs behind the host, so launches should be few, and work can run beside a step


class DenseOps(DeviceOps):
    """Embeddings, norms and linear layers. By default a Matrix holds its weights as they came."""

    def activation_dtype(self, weights: torch.dtype) -> torch.dtype:
        """The dtype of the activations of a model whose weights have this one."""
        return weights

    def pack(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Moves `weight`, [outputs, inputs] or [E, outputs, inputs], to the device. `bias` has no inputs."""
        bias = None if bias is None else bias.to(self.device)
        if isinstance(weight, QuantizedWeight):
            return pack_rows(weight, bias, gated, self.device)
        return Matrix(weight.to(self.device), bias, weight.shape[-2] // (1 + gated), weight.shape[-1], gated)

    def pack_briefly(self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """As `pack`, for weights that are used once: it is quick, and their memory is freed with the Matrix."""
        return self.pack(weight, bias, gated=gated)

    def embed(self, ids: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        """`scale` times the rows `ids` (int32 [T]) of the weight that `table` was packed from.

        A quantized table is of int8, with its columns in their own order.
        """
        if isinstance(table, QuantizedMatrix):
            rows = table.unpacked(ids).dense(self.activation_dtype(table.dtype))
        else:
            rows = table.data.index_select(0, ids).to(self.activation_dtype(table.data.dtype))
        return rows if scale == 1 else rows.mul_(scale)

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None) -> Tensor:
        """Normalizes each run of len(weight) columns, and adds `residual`. `weight` has the activations' dtype."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """`residual` plus `scale` times the layer's output. The result may overwrite `residual`."""

    @abstractmethod
    def gate(self, x: Tensor, gates: Tensor, activation: Activation, bias: Tensor | None = None) -> Tensor:
        """Has each of `gates`, plus its fp32 `bias`, act on its equal run of x's columns."""

    def tune(self, products: Iterable[Product]) -> None:
        """Finds the fastest way to compute each of these. It must not be called while a step is captured."""
        return

    def normed_linear(self, x: Tensor, gain: Tensor, eps: float, matrix: Matrix, scale: float = 1.0) -> Tensor:
        """`rms_norm` over whole rows, and then `linear`."""
        return self.linear(self.rms_norm(x, gain, eps), matrix, None, scale)


class ExpertOps(DenseOps):
    """What a mixture-of-experts layer needs beyond its dense router. No operation waits for the device."""

    stops_early = True  # it is worth bounding the norms of experts that select themselves
    trains = False  # weights change between steps, so nothing may rely on their values

    @abstractmethod
    def prune(self, leading: Tensor, x: Tensor, bounds: NormBounds, selector: Selector) -> Survivors:
        """Stops each expert whose norm is surely under K others'. `leading` is x's projections, in E equal runs."""

    @abstractmethod
    def select(
        self, x: Tensor, selector: Selector, bias: Tensor | None = None, stopped: Tensor | None = None
    ) -> TopKOutput:
        """Chooses each token's K experts, distinct even for NaN, by fp32 scores of x's E equal runs of columns.

        A selector by sigmoid has a `bias`, fp32 [E], which is added to the sigmoids for the choice alone.
        An expert that has `stopped`, as Survivors say, has that score, is never chosen, and its run is not read.
        """

    @abstractmethod
    def dispatch(self, choice: TopKOutput, load: Tensor) -> Dispatch:
        """Groups the pairs by expert, and adds each expert's number of them to `load`, int64 [E]."""

    @abstractmethod
    def grouped_linear(
        self, x: Tensor, matrix: Matrix, dispatch: Dispatch, source: ExpertInput, gate: Tensor | None = None
    ) -> Tensor:
        """Each pair through its own expert's matrix, times SiLU(`gate`). The result and `gate` are [T, K·outputs].

        A `gate` of [T, E, outputs] is by expert instead, and may be a view.
        A pair outside `dispatch.starts` reads no weights, and its run of the result is undefined.
        """

    @abstractmethod
    def combine(
        self, x: Tensor, choice: TopKOutput, residual: Tensor | None, scale: float, held: range = ALL_EXPERTS
    ) -> Tensor:
        """`residual` plus `scale` times the sum of the K runs of each row of x, weighted by their shares.

        The runs of experts that are not `held` are left out, and may be anything.
        """


class ExactPageOps(DeviceOps):
    """Paged attention on keys and values in the model's dtype."""

    @abstractmethod
    def rotate_and_store(
        self, qkv: QKV, rope: Tensor, pages: ExactPages, segments: Worklist, layer: int, out: Tensor
    ) -> None:
        """Applies RoPE to each Segment's queries and keys, and writes its keys and values into its own page.

        The queries go to their rows of the contiguous `out`. `rope` is as in Records.
        """

    @abstractmethod
    def attend_exact(
        self, q: Tensor, pages: ExactPages, segments: Worklist, layer: int, into: PartialAttention
    ) -> None:
        """Overwrites each Segment's rows of `into` with its causal attention over exact pages."""


class RecordOps(DeviceOps):
    """Compressing full pages into records, and decoding those layer by layer in scratch slots."""

    def pack_code(self, code: LayerCode) -> LayerCode:
        """Moves a layer's codes to the device, in the form that this back end's kernels take."""
        return LayerCode(code.layer, code.keys.to(self.device), code.values.to(self.device))

    @abstractmethod
    def scratch(self, slots: int, heads: Heads, device: torch.device) -> Tensor:
        """Allocates all the memory that decoding records needs, [slots, …]. On the meta device it only has a size."""

    @abstractmethod
    def states(self, scratch: Tensor, layer: int) -> Sequence[Tensor]:
        """Views of the keys and of the values in slots that were last advanced to `layer`, [slots, C, tokens…]."""

    def read_state(self, records: Records, slot: int, layer: int) -> Tensor:
        """One slot's `states`, as fp32 [PAGE, 2C]. For checks."""
        return torch.cat([half[slot] for half in self.states(records.scratch, layer)]).flatten(1).T.float()

    @abstractmethod
    def encode(self, records: Records, work: Worklist, code: LayerCode, source: ExactPages, source_layer: int) -> None:
        """Writes this layer's part of each EncodeItem's record, and advances its slot just as `rebuild` would."""

    @abstractmethod
    def rebuild(self, records: Records, work: Worklist, code: LayerCode) -> None:
        """Decodes one layer: advances each RebuildItem's slot from the layer before to this one."""

    @abstractmethod
    def expand(self, records: Records, work: Worklist, code: LayerCode, target: ExactPages) -> None:
        """Writes the keys (after RoPE) and values in each ExpandItem's slot into layer 0 of an exact page."""

    @abstractmethod
    def attend_records(
        self, q: Tensor, records: Records, segments: Worklist, code: LayerCode, into: PartialAttention
    ) -> None:
        """Merges attention over rebuilt pages and sinks into each SealedSegment's rows of `into`."""


class HotCopyOps(DeviceOps):
    """Quantizing full pages into hot copies, which attention reads without decoding them first."""

    def pack_hot_code(self, code: HotCode) -> HotCode:
        """Moves a layer's bases to the device, in the form that this back end's kernels take."""

        def moved(*tensors: Tensor) -> list[Tensor]:
            return [tensor.to(self.device).contiguous() for tensor in tensors]

        keys, values = (HotBasis(*moved(b.widths, b.analyse, b.synthesize)) for b in (code.keys, code.values))
        return HotCode(code.layer, keys, values, *moved(code.mean, code.places), reach=code.reach)

    def pack_hot_codes(self, codes: Sequence[HotCode]) -> list[HotCode]:
        """As `pack_hot_code`, for all of a group's layers, so that `encode_hot_layers` can take them."""
        return [self.pack_hot_code(code) for code in codes]

    def encode_hot_layers(self, hot: HotPages, work: Worklist, codes: Sequence[HotCode], source: ExactPages) -> None:
        """Writes the whole of each HotEncodeItem's hot copy."""
        for code in codes:
            self.encode_hot(hot, work, code, source, code.layer)

    @abstractmethod
    def encode_hot(self, hot: HotPages, work: Worklist, code: HotCode, source: ExactPages, source_layer: int) -> None:
        """Writes this layer's part of each HotEncodeItem's hot copy. A record is the source after `expand`."""

    @abstractmethod
    def attend_hot(self, q: Tensor, hot: HotPages, segments: Worklist, code: HotCode, into: PartialAttention) -> None:
        """Merges attention over hot copies and sinks into each SealedSegment's rows of `into`."""


class RecurrentOps(DeviceOps):
    """The two halves of a recurrent layer, which `layout.Recurrence` describes. Each writes its part of the states."""

    @abstractmethod
    def convolve(self, x: Tensor, weights: RecurrentWeights, states: States, segments: Worklist, layer: int) -> Tensor:
        """The convolution, and SiLU, of each StateSegment's rows of x, [T, channels]."""

    @abstractmethod
    def scan(
        self, x: Tensor, gates: Tensor, weights: RecurrentWeights, states: States, segments: Worklist, layer: int
    ) -> Tensor:
        """Each StateSegment's y, from what `convolve` gave. `gates` are each head's a, and for the delta rule its b."""


class DecodeOps(DeviceOps):
    """The whole attention of one new token for each sequence, in as few launches as can be. Only if `asynchronous`."""

    def splits_at_once(self) -> int:
        """How many Splits, of one KV head, keep the device busy."""
        return 4

    def attend_decodes(
        self, qkv: QKV, rope: Tensor, pages: ExactPages, decodes: Worklist, splits: Worklist, layer: int,
        hot: tuple[HotPages, HotCode] | None, out: Tensor, sink_bias: Tensor | None = None,
    ) -> None:  # fmt: skip
        """Applies RoPE, stores each Decode's key and value, and writes its attention to its row of `out`.

        With learned sinks, a head's output is multiplied by the sigmoid of its log-sum-exp plus its `sink_bias`.
        """
        raise NotImplementedError


class SamplingOps(DeviceOps):
    """From logits to tokens. No operation waits for the device, and none can be part of a recorded step.

    `counts` is int16 [slots, vocabulary]: twice the times that a request has drawn each token, plus 1 if its prompt has
    it. `masks` is int32 [masks, ⌈vocabulary / 32⌉], with a bit set for each token that a grammar allows.
    """

    @abstractmethod
    def adjust_logits(self, logits: Tensor, draws: Draws, counts: Tensor, masks: Tensor) -> Tensor:
        """A copy of the logits in fp32, after each row's penalties and its mask."""

    @abstractmethod
    def sample(self, logits: Tensor, draws: Draws, counts: Tensor) -> Tensor:
        """Draws a token from each row of logits, and counts it.

        The result is int32 [rows] on the device, with −1 for a row whose logits are not numbers. Back ends draw from
        the same distribution, but a seed's token may differ between them.
        """


class StepOps(DeviceOps):
    """Running a step, and allocating the memory that it works in."""

    def arena(self, blocks: int, block_bytes: int) -> Tensor:
        """Allocates the KV cache's memory, uint8 [blocks, block_bytes]."""
        return torch.empty(blocks, block_bytes, dtype=torch.uint8, device=self.device)

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Allocates an activation. Unlike torch's, it may be called in a recorded step."""
        return torch.empty(shape, dtype=dtype, device=self.device)

    def empty_like(self, x: Tensor) -> Tensor:
        """Allocates a contiguous activation of x's shape and dtype."""
        return self.empty(*x.shape, dtype=x.dtype)

    def concatenate(self, parts: Sequence[Tensor]) -> Tensor:
        """Joins activations side by side. Unlike torch's, it may be called in a recorded step."""
        return torch.cat(list(parts), 1)

    def call(self, function: Callable[..., object], *activations: Tensor) -> None:
        """Calls a function that may write to these activations, in its turn among the kernels.

        In a recorded step it may do anything, and it is given only the rows that a replay has.
        """
        function(*activations)

    def empty_attention(self, q: Tensor, heads: Heads) -> PartialAttention:
        """Allocates the result of attention for queries `q`."""
        return PartialAttention(self.empty(*q.shape), self.empty(len(q), heads.queries))

    def record_step(self, step: Callable[[Tensor], Tensor], ids: Tensor) -> RecordedStep:
        """Makes a function of n that gives `step(ids[:n])`, valid until its next call.

        A back end may call `step` only once and replay its operations. So `step` must do nothing but call this
        back end and take column slices, and all that varies between calls must lie in tensors and work lists.
        """
        return lambda n: step(ids[:n])

    def warm_attention(self, heads: Heads, tokens: int, context: int, *, hot: bool) -> None:
        """Does now what the first long prompt would wait for, in chunks of up to `tokens` on hot copies or not."""
        return

    def copy_blocks(self, arena: Tensor, work: Worklist) -> None:
        """Makes each BlockCopy. No block is both a source and a target."""
        for source, target in work.rows():
            arena[target].copy_(arena[source])

    def run_beside(self, work: Callable[[], object]) -> Callable[[], None]:
        """Starts `work` after what is queued, beside what follows. What follows a call of the result waits for it."""
        work()
        return lambda: None

    def exclusive(self) -> AbstractContextManager[None]:
        """Keeps torch's own operations from competing with this back end's, for the length of a step."""
        return nullcontext()


class Backend(ExpertOps, ExactPageOps, RecordOps, HotCopyOps, RecurrentOps, DecodeOps, SamplingOps, StepOps):
    """A whole set of kernels for one device. Code that needs only one job's asks for that interface."""


@runtime_checkable
class SupportsGraphs(Protocol):
    """A back end that can capture steps as CUDA graphs."""

    def capture(self, steps: Iterable[Step], rows: Tensor | None) -> list[Step]:
        """Makes a function for each step that repeats its launches. A result lasts until any of them is called.

        Each step is run and captured before the next is drawn, with no records to attend to and at most one segment
        in a list that is not blank. A replay reads the tensors and lists afresh. A list may then be shorter and its
        segments smaller, but never the reverse. Only the first `rows[0]` (int32) rows of a replay are real. The others
        may hold anything, and change nothing.
        """
