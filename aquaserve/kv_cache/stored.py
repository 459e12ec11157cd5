"""Between what each worker holds of a page or a state, and the one form in which the lower tiers store it.

That form is what a single worker holds, so a disk cache doesn't depend on the number of workers.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from aquaserve.config.paging import SINKS
from aquaserve.kernels.layout import TAPS
from aquaserve.kv_cache.placement import STRIPE_UNIT, GroupPlacement, Placement
from aquaserve.kv_cache.spec import RecurrentGroup
from aquaserve.parallel.share import Share

_UNIT = np.dtype((np.void, STRIPE_UNIT))
_PADDING = -1

# Given the number of each unit of a piece of the stored form, and a worker, the units that it holds, in its order.
Held = Callable[[np.ndarray, Share], np.ndarray]


class StoredForm:
    """One kind of stored thing. `pieces` are its parts in order, each with its bytes."""

    def __init__(self, pieces: Sequence[tuple[int, Held]], share: Share) -> None:
        self.nbytes, self._workers = sum(size for size, _ in pieces), share.workers
        if share.workers > 1:
            ends = np.cumsum([size // STRIPE_UNIT for size, _ in pieces])
            numbers = list(zip(np.split(np.arange(ends[-1], dtype=np.int32), ends[:-1]), pieces, strict=True))
            own = [np.concatenate([held(n, one).ravel() for n, (_, held) in numbers]) for one in share.everyones()]
            self._sources = np.concatenate(own)
            self._places = np.zeros(ends[-1], np.int32)
            self._places[self._sources[self._sources != _PADDING]] = np.flatnonzero(self._sources != _PADDING)

    def join(self, held: np.ndarray) -> np.ndarray:
        """From all workers' bytes, one after another, to the stored ones."""
        return held if self._workers == 1 else held.view(_UNIT).take(self._places).view(np.uint8)

    def split(self, stored: np.ndarray) -> np.ndarray:
        """From the stored bytes to a row for each worker."""
        held = stored if self._workers == 1 else stored.view(_UNIT).take(self._sources).view(np.uint8)
        return held.reshape(self._workers, -1)


def _padded(units: np.ndarray, multiple: int) -> np.ndarray:
    return np.pad(units, [(0, 0)] * (units.ndim - 1) + [(0, -units.shape[-1] % multiple)], constant_values=_PADDING)


def _stripe(units: np.ndarray, share: Share) -> np.ndarray:
    return _padded(units, share.workers).reshape(share.workers, -1)[share.rank]


def _sinks(placement: GroupPlacement, units: np.ndarray, share: Share) -> np.ndarray:
    assert placement.stripes
    layers, slices, each = len(placement.extents), placement.stripes.slices, placement.stripes.heads.kv
    by_head = (
        units.reshape(layers, slices, 2 * SINKS, each, -1).swapaxes(1, 2).reshape(layers, 2 * SINKS, slices * each, -1)
    )
    return by_head[:, :, share.heads(slices * each)]


def _state(group: RecurrentGroup, units: np.ndarray, share: Share) -> np.ndarray:
    shape, layers, each = group.shape, len(group.layers), STRIPE_UNIT // 4  # channels in a unit
    matrices, inputs = np.split(units.reshape(layers, shape.tiles, -1), [shape.state_tiles], 1)
    matrices = matrices.reshape(layers, shape.heads, -1)[:, share.heads(shape.heads)]
    inputs = inputs.reshape(layers, -1, TAPS, shape.tile_channels // each).swapaxes(1, 2).reshape(layers, TAPS, -1)
    *parts, _ = np.split(inputs, np.cumsum(shape.widths) // each, 2)
    counts = shape.key_heads, shape.key_heads, shape.heads
    own = [part.reshape(layers, TAPS, n, -1)[:, :, share.heads(n)] for part, n in zip(parts, counts, strict=True)]
    inputs = _padded(np.concatenate([part.reshape(layers, TAPS, -1) for part in own], 2), shape.tile_channels // each)
    inputs = inputs.reshape(layers, TAPS, -1, shape.tile_channels // each).swapaxes(1, 2)
    return np.concatenate([matrices.reshape(layers, -1), inputs.reshape(layers, -1)], 1)


def page_form(placement: Placement, *, first: bool) -> StoredForm:
    """Each group's records, layer by layer, and in a sequence's `first` page its sinks."""
    pieces: list[tuple[int, Held]] = []
    for one in placement.groups:
        heads, slices = (one.stripes.heads, one.stripes.slices) if one.stripes else (one.group.attention.heads, 1)
        pieces += [(size, _stripe) for size in one.record_sizes]
        pieces += [(len(one.extents) * slices * heads.sink_bytes, partial(_sinks, one))] * first
    return StoredForm(pieces, placement.share)


def state_form(placement: Placement) -> StoredForm | None:
    """The tiles of a recurrent state, if the model has one."""
    group = placement.whole_recurrent
    return StoredForm([(group.state_bytes, partial(_state, group))], placement.share) if group else None
