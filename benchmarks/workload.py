"""What the CPU benchmarks share: their arguments, their prompts, and timing a request."""

import argparse
import random
import time
from dataclasses import dataclass
from pathlib import Path

from aquaserve.calibration.bundles import cached_path
from aquaserve.config.settings import CalibrationConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kv_cache.bundle import Bundle
from aquaserve.models.loading.model import open_bundle
from aquaserve.worker.request import Request, SamplingParams


def make_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kv-bundle", type=Path, help="(default: the one that `aquaserve calibrate MODEL` cached)")
    return parser


def bundle_path(args: argparse.Namespace, model: ModelConfig) -> Path:
    return args.kv_bundle or cached_path(model, CalibrationConfig())


def bundle_of(args: argparse.Namespace, model: ModelConfig) -> Bundle:
    return open_bundle(bundle_path(args, model), model)


def prompt(length: int, seed: int = 0) -> list[int]:
    rng = random.Random(seed)
    return [rng.randrange(100, 20_000) for _ in range(length)]


@dataclass(frozen=True)
class Timing:
    first_token: float  # seconds
    total: float
    tokens: list[int]
    cached: int

    @property
    def decode_rate(self) -> float:
        return (len(self.tokens) - 1) / (self.total - self.first_token)


def timed(engine: Engine, ids: list[int], outputs: int) -> Timing:
    """One greedy request, alone."""
    start, params = time.perf_counter(), SamplingParams(outputs, temperature=0, ignore_eos=True)
    seen = [(time.perf_counter() - start, output) for output in engine.run([Request(0, tuple(ids), params)])]
    return Timing(seen[0][0], seen[-1][0], [output.token or 0 for _, output in seen], seen[0][1].cached_tokens)


def verdict(name: str, ratio: float, target: float) -> None:
    print(f"{name}: {ratio:.2f}× (target {target:.2f}×: {'met' if ratio >= target else 'MISSED'})", flush=True)
