"""What a cache form costs in quality, measured through the engine that serves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from tqdm import tqdm

from aquaserve.engine.config import EngineConfig
from aquaserve.engine.engine import Engine
from aquaserve.engine.model import Model
from aquaserve.engine.request import Request, SamplingParams
from aquaserve.engine.scheduler import Chunk
from aquaserve.kv_cache.bundle import Bundle, Loss

LOGIT_ROWS = 128


@dataclass(frozen=True)
class Score:
    bits: float  # a value, from the bytes that a page really takes
    perplexity: float
    loss: Loss


def _states(engine: Engine, row: Sequence[int]) -> Tensor:
    """The last residual stream at each position. It is far smaller than the logits that it gives."""
    parts: list[Tensor] = []

    def keep(chunk: Chunk, states: Tensor) -> None:
        parts.append(states.clone())

    engine.runner.observer = keep
    list(engine.run([Request(0, tuple(row), SamplingParams(max_tokens=0))]))
    return torch.cat(parts)


def score(model: Model, bundles: dict[str, Bundle], rows: Sequence[Sequence[int]]) -> dict[str, Score]:
    """Scores "exact", and each bundle under its name, on every token but the first of each row."""
    context, decoder = max(map(len, rows)), model.decoder
    config = EngineConfig(max_model_len=context, max_num_seqs=1)
    engines = {name: Engine(model, config, bundle) for name, bundle in {"exact": None, **bundles}.items()}
    surprise, divergence = dict.fromkeys(engines, 0.0), dict.fromkeys(engines, 0.0)
    for row in tqdm(rows, desc="Measuring loss", unit=" texts"):
        states = {name: _states(engine, row)[:-1] for name, engine in engines.items()}
        targets = torch.tensor(row[1:], device=decoder.ops.device)[:, None]
        for start in range(0, len(targets), LOGIT_ROWS):
            part = slice(start, start + LOGIT_ROWS)
            with decoder.ops.exclusive():
                found = {name: decoder.logits(x[part]).float().log_softmax(1) for name, x in states.items()}
                chances = found["exact"].exp()
                for name, logprobs in found.items():
                    surprise[name] -= float(logprobs.gather(1, targets[part]).sum())
                    divergence[name] += float(torch.linalg.vecdot(chances, found["exact"] - logprobs).sum())

    count = sum(len(row) - 1 for row in rows)
    return {
        name: Score(
            engine.info.bits_per_value,
            math.exp(surprise[name] / count),
            Loss(divergence[name] / count, math.expm1((surprise[name] - surprise["exact"]) / count), count, context),
        )
        for name, engine in engines.items()
    }
