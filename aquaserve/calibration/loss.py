"""Measures the quality that each way of reading the cache loses, through the engine that serves."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from aquaserve.calibration.progress import stage
from aquaserve.config.settings import PATHS, EngineConfig
from aquaserve.engine.engine import Engine
from aquaserve.kv_cache.bundle import Bundle, Loss
from aquaserve.kv_cache.placement import place
from aquaserve.models.loading.model import Model
from aquaserve.system.errors import UserError
from aquaserve.worker.request import Request, SamplingParams

LOGIT_ROWS = 128
STEP_TOKENS = 8192  # records are rebuilt once a step, so few steps are quickest
HIDDEN_STATES_ONLY = SamplingParams(max_tokens=0, hidden_states=True)
_MODES = {"exact": "exact", "record": "aqua", "hot": "direct", "rebuilt": "adaptive"}


@dataclass(frozen=True)
class Score:
    """How one way of reading the cache does on a text."""

    bits: float  # a value, from the bytes that a page really takes
    perplexity: float
    loss: Loss


class Reader:
    """Runs texts through an engine that reads its cache by one path, or exactly."""

    def __init__(self, model: Model, bundle: Bundle | None, path: str, context: int) -> None:
        config = EngineConfig(
            kv_cache=_MODES[path],
            max_model_len=context,
            max_num_batched_tokens=min(context, STEP_TOKENS),
            max_num_seqs=1,
            enable_prefix_caching=False,
            via_records=path == "rebuilt",
        )
        self.engine = Engine(model, config, bundle)
        # Blocks are padded most where records and hot copies share them, so that is what is reported.
        shared = place("exact" if path == "exact" else "adaptive", model.decoder.spec.cache_groups, bundle)
        self.bits = shared.bits_per_value("hot" if path == "rebuilt" else path)

    def states(self, row: Sequence[int]) -> Tensor:
        """Runs a text, and returns the last layer's output at each position, which is far smaller than its logits."""
        (output,) = self.engine.run([Request(0, tuple(row), HIDDEN_STATES_ONLY)])
        if output.error:
            raise UserError(output.error)
        return torch.cat(output.hidden_states)


def readers(model: Model, bundle: Bundle, context: int) -> dict[str, Reader]:
    return {path: Reader(model, bundle, path, context) for path in ("exact", *PATHS["adaptive"])}


def _read(
    readers: Mapping[str, Reader], rows: Sequence[Sequence[int]]
) -> Iterator[tuple[Sequence[int], dict[str, Tensor]]]:
    """Yields each row with each reader's hidden states, at the positions that predict a token of it."""
    with stage("loss", len(rows) * (len(readers) + 1)) as advance:
        for row in rows:
            states = {}
            for name, reader in readers.items():
                states[name] = reader.states(row)[:-1]
                advance()
            yield row, states
            advance()  # scoring a row takes about as long as reading it


def score(readers: Mapping[str, Reader], rows: Sequence[Sequence[int]]) -> dict[str, Score]:
    """Scores every token but the first of each row. The reader named "exact" is the baseline."""
    decoder = readers["exact"].engine.decoder
    nll, divergence = dict.fromkeys(readers, 0.0), dict.fromkeys(readers, 0.0)
    for row, states in _read(readers, rows):
        targets = torch.tensor(row[1:], device=decoder.ops.device)[:, None]
        for start in range(0, len(targets), LOGIT_ROWS):
            part = slice(start, start + LOGIT_ROWS)
            with decoder.ops.exclusive():
                exact = decoder.logits(states["exact"][part]).float().log_softmax(1)
                probs = exact.exp()
                for name, x in states.items():
                    found = exact if name == "exact" else decoder.logits(x[part]).float().log_softmax(1)
                    nll[name] -= float(found.gather(1, targets[part]).sum())
                    divergence[name] += 0 if found is exact else float(found.sub_(exact).mul_(probs).sum().neg())

    count, context = sum(len(row) - 1 for row in rows), max(map(len, rows))
    return {
        name: Score(
            reader.bits,
            math.exp(nll[name] / count),
            Loss(divergence[name] / count, math.expm1((nll[name] - nll["exact"]) / count), count, context),
        )
        for name, reader in readers.items()
    }
