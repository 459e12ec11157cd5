"""Scores each try of a calibration on the same texts, and reads again only the paths that a try changed."""

import logging
from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from aquaserve.calibration.guard import Widths
from aquaserve.calibration.loss import Reader, Rows, score, work_of
from aquaserve.calibration.progress import stage
from aquaserve.calibration.streamed_reader import streamed_readers
from aquaserve.config.settings import ModelConfig
from aquaserve.kv_cache.bundle import Bundle, Loss

log = logging.getLogger("aquaserve")


class _RememberingReader(Reader):
    """A Reader that runs only the rows that `known` lacks, and adds them to it."""

    def __init__(self, reader: Reader, known: dict[tuple[int, ...], Tensor]) -> None:
        self.head, self.bits, self._reader, self._known = reader.head, reader.bits, reader, known

    def states(self, row: Sequence[int]) -> Tensor:
        if (key := tuple(row)) not in self._known:
            self._known[key] = self._reader.states(row).cpu()
        return self._known[key].to(self.head.ops.device)


class HeldOut:
    """Texts that no bundle is fitted on, and what is known of them so far."""

    def __init__(self, model: ModelConfig, texts: Sequence[Rows]) -> None:
        self._model, self._texts = model, texts
        self._exact_states: dict[tuple[int, ...], Tensor] = {}
        self._losses: list[dict[tuple[str, object], Loss]] = [{} for _ in texts]  # by path, and the widths it reads

    def worst_losses(
        self, bundle: Bundle, widths: Widths, fails: Callable[[Mapping[str, Loss]], object]
    ) -> dict[str, Loss]:
        """Each path's worst loss on any of the texts. It stops after one on which the bundle `fails`."""
        readers = streamed_readers(self._model, bundle)
        exact = {"exact": _RememberingReader(readers.pop("exact"), self._exact_states)}
        keys = {path: (path, getattr(widths, path, widths)) for path in readers}  # a rebuilt copy reads both
        unread = [
            exact | {path: readers[path] for path in readers if keys[path] not in known} for known in self._losses
        ]
        worst: dict[str, Loss] = {}
        with stage("loss", sum(map(work_of, unread, self._texts))) as advance:
            for rows, own, known in zip(self._texts, unread, self._losses, strict=True):
                scores = score(own, rows, advance)
                for path, key in keys.items():
                    loss = known[key] = known.get(key) or scores[path].loss
                    log.info("%s, %.2f bits: %s", path, readers[path].bits, loss)
                    worst[path] = max(loss, worst.get(path, loss), key=lambda found: found.nats)
                if fails(worst):
                    break
        return worst
