"""How a byte budget is divided. No torch."""

from dataclasses import dataclass

from aquaserve.config.paging import PAGE


@dataclass(frozen=True)
class CacheLayout:
    """All forms draw equal blocks from one arena.

    A page is *kept* as exact values, as a record or, with `direct`, as a hot copy. With `adaptive` it may have a hot
    copy as well. In every form but `exact`, page 0 has one more block, for the sinks, and a running sequence has a
    *tail*: its unfinished page, exact. A page takes its blocks when it opens, so sealing it never waits for memory.
    """

    form: str
    block_bytes: int
    blocks: int
    max_length: int  # of a sequence, in tokens
    record_blocks: int = 0  # in a page. This and the rest are 0 where the form has no use for them.
    hot_blocks: int = 0
    tail_blocks: int = 0
    hot_length: int = 0  # longer sequences attend to records
    scratch_pages: int = 0  # how many records one step can rebuild or encode
    staging_pages: int = 0  # how many pages one step can seal straight from a prompt
    side_bytes: int = 0  # scratch and staging

    @property
    def seals(self) -> bool:
        return self.tail_blocks > 0

    @property
    def kept_blocks(self) -> int:
        return self.record_blocks or self.hot_blocks or 1

    @property
    def copy_blocks(self) -> int:
        """Of a hot copy that can be dropped."""
        return self.hot_blocks if self.record_blocks else 0

    @property
    def fixed_blocks(self) -> int:
        return self.tail_blocks + self.seals

    @property
    def pages(self) -> int:
        """How many can be kept, beside one tail."""
        return (self.blocks - self.fixed_blocks) // self.kept_blocks

    @property
    def hot_pages(self) -> int:
        """How many of them can be hot at once."""
        return (self.blocks - self.fixed_blocks) // (self.record_blocks + self.hot_blocks) if self.hot_blocks else 0

    @property
    def nbytes(self) -> int:
        return self.blocks * self.block_bytes + self.side_bytes

    def slots_for(self, start: int, end: int, hot: bool) -> int:
        """The scratch slots that computing these positions takes: the records they read, and the whole pages."""
        if not self.record_blocks:
            return 0
        return (start if start % PAGE else end) // PAGE - hot * (start // PAGE)
