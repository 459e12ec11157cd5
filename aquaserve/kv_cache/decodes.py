"""Plans the attention of a step's decodes, for a back end that takes them apart from its prompts."""

import numpy as np
import torch

from aquaserve.config.paging import PAGE
from aquaserve.kernels.transfer import Uploads
from aquaserve.kernels.worklist import Decode, Split, Worklist

MOST_WAVES = 4  # of splits through the device. More even out unequal contexts, but each split has a fixed cost,
PAGES_A_WAVE = 16  # which so many pages repay


class DecodeWork:
    """The work lists of `attend_decodes`. Contexts are split by their lengths, so as to fill the device."""

    def __init__(self, seqs: int, wave: int, window: int, device: torch.device) -> None:
        """A `wave` is as many splits as run at once."""
        self._wave, self._window = wave, window
        self.decodes = Worklist(Decode, seqs, device)
        self.splits = Worklist(Split, self._most_splits(seqs), device)

    def _waves(self, decodes: int) -> int:
        return min(MOST_WAVES, (decodes + 1) // 2)

    def _most_splits(self, decodes: int) -> int:
        return decodes and self._waves(decodes) * self._wave + decodes - 1

    def fill_blank(self, decodes: int, uploads: Uploads) -> None:
        """No work, in lists as long as those of any step with so many decodes."""
        self.decodes.fill([], uploads, decodes)
        self.splits.fill([], uploads, self._most_splits(decodes))

    def fill(self, columns: np.ndarray, uploads: Uploads) -> None:
        """`columns` are each Decode's row, position, first, entry and sinks, and its Splits' start."""
        row, position, first, entry, sinks, start = columns
        pages, begin = -(-first // PAGE), 0 * first
        if self._window:
            seen = np.maximum(position - self._window + 1, 0)
            begin = seen // PAGE
            pages = np.where(seen < first, pages - begin, 0)
        total = max(int(pages.sum()), 1)
        wanted = self._wave * min(max(total // (self._wave * PAGES_A_WAVE), 1), self._waves(len(row)))
        counts = np.minimum(np.maximum(pages * wanted // total, 1), pages)
        before = counts.cumsum() - counts
        decodes = np.array([row, np.ones_like(row), position, first, entry, sinks, before, counts])
        self.decodes.fill(decodes.T, uploads)

        fields = np.array([row, position, first, start, begin, pages, counts, before])
        *own, begin, pages, counts, before = fields.repeat(counts, 1)
        share = np.arange(len(pages)) - before
        ends = begin + share * pages // counts, begin + (share + 1) * pages // counts
        self.splits.fill(np.array([*own, *ends]).T, uploads)
