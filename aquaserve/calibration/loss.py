"""Measures the quality that each way of reading the cache loses."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aquaserve.config.paging import PAGE, pages_for
from aquaserve.config.settings import EngineConfig
from aquaserve.kv_cache.bundle import Bundle, Loss
from aquaserve.models.decoder import Decoder
from aquaserve.models.spec import ModelSpec

MODES = {"exact": "exact", "record": "aqua", "hot": "direct", "rebuilt": "adaptive"}  # in which each path is read

Rows = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Score:
    """How one way of reading the cache does on a text."""

    bits: float  # a value, from the bytes that a page really takes
    perplexity: float
    loss: Loss
    excess: tuple[float, ...]  # for each page of the text, its tokens' nats beyond those with the exact cache


class Reader(ABC):
    """Runs texts with a cache that is read by one path, or exactly."""

    head: Decoder  # which turns its states into logits
    bits: float

    @abstractmethod
    def states(self, row: Sequence[int]) -> Tensor:
        """Runs a text, and returns the last layer's output at each position, which is far smaller than its logits."""


def path_config(path: str, context: int, step_tokens: int, sequences: int = 1) -> EngineConfig:
    """Settings under which every sealed page is read by one path."""
    return EngineConfig(
        kv_cache=MODES[path],
        max_model_len=context,
        max_num_batched_tokens=step_tokens,
        max_num_seqs=sequences,
        gpu_memory_utilization=1,  # with no prefix caching it takes only what it can use
        enable_prefix_caching=False,
        via_records=path == "rebuilt",
    )


def path_bits(spec: ModelSpec, bundle: Bundle | None, path: str) -> float:
    """Blocks are padded most where records and hot copies share them, so that is what is reported."""
    shared = spec.place("exact" if path == "exact" else "adaptive", bundle)
    return shared.bits_per_value("hot" if path == "rebuilt" else path)


def work_of(readers: Mapping[str, Reader], rows: Rows) -> int:
    """How often `score` calls `advance`: for each page read, and once more, since scoring it takes about as long."""
    return sum(pages_for(len(row)) for row in rows) * (len(readers) + 1)


def _read(readers: Mapping[str, Reader], row: Sequence[int], advance: Callable[[], object]) -> dict[str, Tensor]:
    """Each reader's hidden states, at the positions that predict a token of the row."""
    states = {}
    for name, reader in readers.items():
        states[name] = reader.states(row)[:-1]
        for _ in range(pages_for(len(row))):
            advance()
    return states


def score(readers: Mapping[str, Reader], rows: Rows, advance: Callable[[], object] = int) -> dict[str, Score]:
    """Scores every token but the first of each row. The reader named "exact" is the baseline."""
    decoder = readers["exact"].head
    nll: dict[str, list[float]] = {name: [] for name in readers}
    divergence = dict.fromkeys(readers, 0.0)
    for row in rows:
        states = _read(readers, row, advance)
        targets = torch.tensor(row[1:], device=decoder.ops.device)[:, None]
        for start in range(0, len(row), PAGE):
            part = slice(start, start + PAGE)
            advance()
            if start == len(targets):
                break
            with decoder.ops.exclusive():
                exact = decoder.logits(states["exact"][part]).float().log_softmax(1)
                probs = exact.exp()
                for name, x in states.items():
                    found = exact if name == "exact" else readers[name].head.logits(x[part]).float().log_softmax(1)
                    nll[name].append(-float(found.gather(1, targets[part]).sum()))
                    divergence[name] += 0 if found is exact else float(found.sub_(exact).mul_(probs).sum().neg())

    count, context = sum(len(row) - 1 for row in rows), max(map(len, rows))
    scores = {}
    for name, reader in readers.items():
        excess = tuple(ours - exact for ours, exact in zip(nll[name], nll["exact"], strict=True))
        loss = Loss(divergence[name] / count, math.expm1(sum(excess) / count), count, context)
        scores[name] = Score(reader.bits, math.exp(sum(nll[name]) / count), loss, excess)
    return scores
