"""The part of a weight that one worker reads. Checkpoints are mapped, so what is not picked is never read."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from aquaserve.kernels.quantized import QuantizedWeight

Index = range | Tensor | None  # None is all


def positions(index: range | Tensor) -> Tensor:
    return torch.arange(index.start, index.stop) if isinstance(index, range) else index


def pick(x: Tensor, dim: int, index: Index) -> Tensor:
    if isinstance(index, range):
        return x.narrow(dim, index.start, len(index))
    return x if index is None else x.index_select(dim, index.to(x.device))


def chained(*runs: tuple[int, range | Tensor]) -> Tensor:
    """The index into things that are laid end to end, given each one's length and the index into it."""
    starts = torch.tensor([0, *(length for length, _ in runs)]).cumsum(0)
    return torch.cat([start + positions(index) for start, (_, index) in zip(starts, runs, strict=False)])


class Part(NamedTuple):
    """Of a weight [..., outputs, columns]. A quantized one's columns may be its inputs in another order."""

    outputs: Index = None
    columns: range | None = None
    experts: range | None = None

    def rows_of(self, x: Tensor) -> Tensor:
        return pick(pick(x, 0, self.experts), -2, self.outputs)


ALL = Part()


def in_columns(weight: QuantizedWeight, own: range, codes: Tensor) -> QuantizedWeight:
    """A weight cut to these columns, which have these codes. A group that is cut in two shares its scale."""
    if weight.scales.shape[-1] == 1:
        group, kept = len(own), torch.zeros(1, dtype=torch.int64)
    else:
        group = math.gcd(weight.group, own.start)
        kept = torch.arange(own.start, own.stop, group) // weight.group
    scales, zeros = pick(weight.scales, -1, kept), None if weight.zeros is None else pick(weight.zeros, -1, kept)
    cut = replace(weight, codes=codes, scales=scales, zeros=zeros, group=group)
    if weight.order is None:
        return cut
    return replace(cut, order=pick(weight.order, -1, own), spare_inputs=weight.shape[-1] - len(own))


class PackedCodes(NamedTuple):
    """A weight's codes as a checkpoint packs them."""

    words: Tensor  # [..., outputs, inputs], each over its number in a word
    unpack: Callable[[Tensor], Tensor]  # from any rows and columns of those to uint8 codes
    per_word: tuple[int, int] = (1, 1)  # outputs and inputs
    inputs: int = 0  # if the last words are not full

    @property
    def shape(self) -> tuple[int, ...]:
        *experts, rows, columns = self.words.shape
        return *experts, rows * self.per_word[0], self.inputs or columns * self.per_word[1]

    def read(self, experts: range | None, outputs: Index, inputs: range | Tensor) -> Tensor:
        rows, outputs = _words_of(outputs, self.per_word[0])
        columns, within = _words_of(inputs, self.per_word[1])
        codes = self.unpack(pick(Part(rows, experts=experts).rows_of(self.words), -1, columns))
        return pick(pick(codes, -2, outputs), -1, within)


def _words_of(index: Index, per_word: int) -> tuple[Index, Index]:
    """The words that hold these codes, and the codes' places among those words'."""
    if index is None or per_word == 1:
        return index, None
    if isinstance(index, range):
        skipped = index.start % per_word
        return range(index.start // per_word, -(-index.stop // per_word)), range(skipped, skipped + len(index))
    words, which = (index // per_word).unique(return_inverse=True)
    return words, which * per_word + index % per_word


@dataclass(frozen=True)
class StoredWeight:
    """A quantized weight whose codes are still unread."""

    described: QuantizedWeight  # its codes have only a shape
    codes: PackedCodes

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def read(self, part: Part = ALL) -> QuantizedWeight:
        whole, own = self.described, part.columns or range(self.shape[-1])
        inputs = own if whole.order is None else pick(whole.order, -1, own).long()
        codes = self.codes.read(part.experts, part.outputs, inputs)
        zeros = None if whole.zeros is None else part.rows_of(whole.zeros)
        rows = replace(whole, scales=part.rows_of(whole.scales), zeros=zeros)
        return in_columns(rows, own, codes) if part.columns else replace(rows, codes=codes)
