"""The operations that a back end provides. `reference/` defines their results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from aquaserve.kernels.layout import (
    QKV,
    Choice,
    Dispatch,
    Draw,
    ExactPages,
    Heads,
    HotCode,
    HotPages,
    LayerCode,
    Matrix,
    Partial,
    Records,
    Selector,
    Source,
    Worklist,
)
from aquaserve.kernels.reference import sampling

Program = Callable[[int], Tensor]


class Backend(ABC):
    """Activations are [T, width], and may be column slices of a wider tensor. An empty work list does nothing."""

    device: torch.device
    description: str  # for start-up: which kernels these are

    # The decoder's operations

    @abstractmethod
    def activation_dtype(self, weights: torch.dtype) -> torch.dtype: ...

    @abstractmethod
    def pack(self, weight: Tensor, bias: Tensor | None = None, *, gated: bool = False) -> Matrix:
        """Moves `weight`, [outputs, inputs] or [E, outputs, inputs], to the device. Experts have no bias."""

    @abstractmethod
    def embed(self, ids: Tensor, table: Matrix, scale: float = 1.0) -> Tensor:
        """`scale` times the rows `ids` (int32 [T]) of the weight that `table` was packed from."""

    @abstractmethod
    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Normalizes each run of len(weight) columns. `weight` has the activations' dtype."""

    @abstractmethod
    def linear(self, x: Tensor, matrix: Matrix, residual: Tensor | None = None, scale: float = 1.0) -> Tensor:
        """`residual` plus `scale` times the layer's output."""

    def normed_linear(self, x: Tensor, gain: Tensor, eps: float, matrix: Matrix, scale: float = 1.0) -> Tensor:
        """`rms_norm` over whole rows, and then `linear`."""
        return self.linear(self.rms_norm(x, gain, eps), matrix, None, scale)

    # The expert layer's operations. None waits for the device.

    @abstractmethod
    def select(self, x: Tensor, selector: Selector) -> Choice:
        """`x` has E equal runs of columns. Scores are computed in fp32. Even NaN scores give K distinct experts."""

    @abstractmethod
    def dispatch(self, choice: Choice, load: Tensor) -> Dispatch:
        """Also adds each expert's number of pairs to `load`, int64 [E]."""

    @abstractmethod
    def grouped_linear(
        self, x: Tensor, matrix: Matrix, dispatch: Dispatch, source: Source, gate: Tensor | None = None
    ) -> Tensor:
        """[T, K·outputs]: each pair through its own expert's matrix, times SiLU(`gate`), which has that shape too."""

    @abstractmethod
    def combine(self, x: Tensor, choice: Choice, residual: Tensor, scale: float) -> Tensor:
        """`residual` plus `scale` times the sum of the K runs of each row of x, weighted by their shares."""

    # The cache's operations

    @abstractmethod
    def rotate_and_store(
        self, qkv: QKV, rope: Tensor, pages: ExactPages, segments: Worklist, layer: int, out: Tensor
    ) -> None:
        """Applies RoPE to each Segment's queries and keys, and writes its keys and values into its own page.

        The queries go to their rows of the contiguous `out`. `rope` is as in Records.
        """

    @abstractmethod
    def attend_exact(self, q: Tensor, pages: ExactPages, segments: Worklist, layer: int, into: Partial) -> None:
        """Overwrites each Segment's rows of `into`."""

    @abstractmethod
    def attend_records(self, q: Tensor, records: Records, segments: Worklist, code: LayerCode, into: Partial) -> None:
        """Merges attention over rebuilt pages and their sinks into each RecordSegment's rows of `into`."""

    @abstractmethod
    def rebuild(self, records: Records, work: Worklist, code: LayerCode) -> None:
        """Advances each Rebuild's slot from the layer before to this one."""

    @abstractmethod
    def encode(self, records: Records, work: Worklist, code: LayerCode, source: ExactPages, source_layer: int) -> None:
        """Writes this layer's part of each Seal's record, and advances its slot just as `rebuild` would."""

    @abstractmethod
    def expand(self, records: Records, work: Worklist, code: LayerCode, target: ExactPages) -> None:
        """Writes the keys (after RoPE) and values in each Expand's slot into layer 0 of an exact page."""

    @abstractmethod
    def encode_hot(self, hot: HotPages, work: Worklist, code: HotCode, source: ExactPages, source_layer: int) -> None:
        """Writes this layer's part of each Heat's hot copy. After `rebuild` and `expand`, that is from a record."""

    @abstractmethod
    def attend_hot(self, q: Tensor, hot: HotPages, segments: Worklist, code: HotCode, into: Partial) -> None:
        """Merges attention over hot copies and their sinks into each HotSegment's rows of `into`."""

    @abstractmethod
    def load_hot(self, code: HotCode) -> HotCode:
        """As `load`."""

    @abstractmethod
    def load(self, code: LayerCode) -> LayerCode:
        """The form of `code` that this back end's kernels take."""

    @abstractmethod
    def scratch(self, slots: int, heads: Heads, device: torch.device) -> Tensor:
        """All the memory that records need beyond themselves, [slots, …]. On the meta device it only has a size."""

    @abstractmethod
    def state(self, records: Records, slot: int, layer: int) -> Tensor:
        """fp32 [PAGE, 2C]: a slot that was last advanced to `layer`. For checks."""

    def sample(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """Draws a token from each row of logits, without waiting for the device. It can't be part of a recorded step.

        The result is int32 [rows] on the device, with −1 for a row whose logits are not numbers. Back ends draw from
        the same distribution, but a seed's token may differ between them.
        """
        return sampling.sample(logits, draws)

    def arena(self, blocks: int, block_bytes: int) -> Tensor:
        return torch.empty(blocks, block_bytes, dtype=torch.uint8, device=self.device)

    def like(self, x: Tensor) -> Tensor:
        """Contiguous room for another such activation."""
        return x.new_empty(x.shape)

    def partial(self, q: Tensor, heads: Heads) -> Partial:
        """Room for the attention of queries `q`."""
        return Partial(
            q.new_empty(q.shape, dtype=torch.float32), q.new_empty(len(q), heads.queries, dtype=torch.float32)
        )

    def record(self, step: Callable[[Tensor], Tensor], ids: Tensor) -> Program:
        """A function of n that gives `step(ids[:n])`, valid until its next call.

        A back end may call `step` only once and replay its operations. So `step` must do nothing but call this
        back end and take column slices, and all that varies between calls must lie in tensors and work lists.
        """
        return lambda n: step(ids[:n])

    def exclusive(self) -> AbstractContextManager[None]:
        """Keeps torch's own operations from competing with this back end's, for the length of a step."""
        return nullcontext()
