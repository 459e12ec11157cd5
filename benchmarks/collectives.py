"""Counts the collectives of Llama-3.3-70B's steps on 4 workers, and ESTIMATES their speed on H100s.

    python benchmarks/collectives.py

The counts are the leader's, on a pretend GPU, in `adaptive`. The bytes are those that it puts in. Nothing is timed: the
estimate is arithmetic on the counts and on the assumptions below, with no overlap of collectives and kernels.
"""

import logging
import os
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from pretend_gpu import PretendGpu
from random_model import Shape, random_bundle, random_tensors, write_config
from workload import prompt

from aquaserve.config.paging import PAGE
from aquaserve.config.settings import EngineConfig
from aquaserve.engine.engine import Engine
from aquaserve.kernels.layout import Heads
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.configs import read_spec
from aquaserve.models.loading.model import Model, backend_of
from aquaserve.parallel.peers import Peers
from aquaserve.parallel.share import Share
from aquaserve.worker.request import Request, SamplingParams

LLAMA_70B = Shape(Heads(64, 8, 128, 128**-0.5, torch.bfloat16), 28672, 128256, 80, 131072)
WORKERS, BATCHES, CONTEXT, PROMPT = 4, (1, 64), 8192, 2048

# Assumed shares of an H100 SXM's ratings: its memory, its dense bf16 products, and NVLink in one direction.
MEMORY, FLOPS, LINK = 0.8 * 3.35e12, 0.6 * 989e12, 0.7 * 450e9
LATENCY = 15e-6  # assumed, of a small NCCL collective in a graph


class Traffic(NamedTuple):
    calls: Counter[str]
    bytes: Counter[str]

    @property
    def seconds(self) -> float:
        """A ring sends what it sums twice. A worker's own part of anything stays where it is."""
        sent = (self.bytes.total() + self.bytes["all_reduce"]) * (WORKERS - 1) / WORKERS
        return self.calls.total() * LATENCY + sent / LINK


def _leader_alone() -> Engine:
    """Worker 0, whose collectives are counted and go nowhere. It has no graphs, whose replays count none."""
    PretendGpu(hollow=True)
    peers = Peers(Share(0, WORKERS))
    peers._group = SimpleNamespace(**dict.fromkeys(("allreduce", "broadcast", "alltoall_base"), lambda *_: None))
    with tempfile.TemporaryDirectory() as folder:
        write_config(LLAMA_70B, Path(folder))
        decoder = Decoder(read_spec(Path(folder)), random_tensors(LLAMA_70B, "cuda"), backend_of("triton", peers))
    config = EngineConfig(
        max_num_seqs=max(BATCHES), max_model_len=CONTEXT, kv_cache_memory_bytes=32 << 30, kv_host_memory_bytes=0
    )
    return Engine(Model(decoder, frozenset()), config, random_bundle(LLAMA_70B), overlap=False)


def _steps(engine: Engine, batch: int, length: int, reply: int) -> list[Traffic]:
    """The traffic of each step of so many requests, and then of what they leave to be done."""
    peers, found = engine.runner.peers, []
    for id in range(batch):
        engine.add(Request(id, tuple(prompt(length, id + batch * length)), SamplingParams(reply, ignore_eos=True)))
    while engine.busy:
        found.append(_counted(peers, engine.step))
    return [*found, _counted(peers, engine.runner.cache.settle)]


def _counted(peers: Peers, work: Callable[[], object]) -> Traffic:
    peers.calls, peers.bytes = Counter(), Counter()
    work()
    return Traffic(peers.calls, peers.bytes)


def _row(name: str, traffic: Traffic) -> None:
    kinds = ", ".join(f"{count} {kind}" for kind, count in traffic.calls.items())
    print(f"{name:<34}{traffic.bytes.total() / 1e6:>10.2f} MB   {kinds}")


def main() -> None:
    logging.disable(logging.WARNING)
    engine = _leader_alone()
    weights = sum(product.matrix.data.nbytes for product in engine.decoder.products())
    layout = engine.runner.cache.layout
    hot = layout.page.hot * layout.block_bytes * CONTEXT // PAGE
    print(f"Counted. A worker reads {weights / 1e9:.1f} GB of weights, and {hot / 1e6:.0f} MB a context of {CONTEXT}.")

    estimates = {}
    for batch in BATCHES:
        _row(name := f"a decode of {batch}", decode := _steps(engine, batch, 2, 3)[-2])
        estimates[name] = batch, max((weights + batch * hot) / MEMORY, batch * weights / FLOPS), decode.seconds
    _row(name := f"a prompt of {PROMPT:,}, sealed", read := _steps(engine, 1, PROMPT, 1)[0])
    estimates[name] = PROMPT, PROMPT * weights / FLOPS, read.seconds  # two operations for a weight's two bytes
    steps, plain = _steps(engine, 1, PAGE - 2, 5)[1:], _steps(engine, 1, 3, 3)[-2]
    more = (
        sum(every, Counter()) - sum([one] * (len(steps) - 1), Counter())
        for *every, one in zip(*steps, plain, strict=True)
    )
    _row("more, when a decode fills a page", Traffic(*more))

    print("\nESTIMATED, not measured:          kernels, ms   collectives, ms   tokens/s")
    for name, (tokens, kernels, collectives) in estimates.items():
        print(f"{name:<34}{1e3 * kernels:>11.1f}{1e3 * collectives:>18.1f}{tokens / (kernels + collectives):>11,.0f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["AQUASERVE_CACHE_DIR"]:  # for made-up tiles
        main()
