"""What a back end may provide beyond `Backend`."""

from collections.abc import Callable, Iterable
from typing import Protocol, runtime_checkable

from torch import Tensor

Step = Callable[[], Tensor]


@runtime_checkable
class Capturing(Protocol):
    def capture(self, steps: Iterable[Step], rows: Tensor) -> list[Step]:
        """For each step, a function that repeats its launches. A result is valid until the next call of any of them.

        Each step is run and captured before the next is drawn. Its work lists must hold only Segments and HotSegments
        of one token. A replay reads the tensors and those lists afresh, and a list may then be shorter, but no longer.
        Only the first `rows[0]` (int32) rows of a replay are real. The others may hold anything, and change nothing.
        """
