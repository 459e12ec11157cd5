"""Two workers on a core each beside one worker on both: one stream's decode, and what each process holds.

    python benchmarks/workers.py [MODEL] [--enable-expert-parallel]

The cache is exact, and each worker's is as large as the same number of tokens needs.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache
from statistics import median

import psutil
import torch
from workload import make_parser, prompt, timed, verdict

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.kv_cache.cache import KVCache
from aquaserve.models.decoder import Decoder
from aquaserve.models.loading.hub import locate
from aquaserve.models.loading.model import load_model

OUTPUTS, CORES, CACHED_TOKENS = 33, 2, 4096


@cache
def _engine(config: ModelConfig) -> Engine:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    torch.set_num_threads(CORES)
    settings = EngineConfig(max_model_len=CACHED_TOKENS, max_num_seqs=1, enable_prefix_caching=False)
    return Engine(load_model(config), settings)


def _decode(config: ModelConfig, context: int) -> tuple[float, list[int]]:
    timing = timed(_engine(config), prompt(context), OUTPUTS)
    return timing.decode_rate, timing.tokens


def _own_bytes(decoder: Decoder, kv_cache: KVCache) -> tuple[int, int, int]:
    matrices = {id(one): one for one in (decoder.embedding, *(product.matrix for product in decoder.products()))}
    kv_cache.arena.zero_()  # or its untouched pages would not be resident
    return sum(one.data.nbytes for one in matrices.values()), kv_cache.layout.nbytes, psutil.Process().memory_info().rss


def _holdings(config: ModelConfig) -> list[tuple[int, int, int]]:
    """Each worker's bytes of weights, of cache, and resident in all."""
    from workers import _own_bytes  # by a name that a follower can import

    runner = _engine(config).runner
    return runner.peers.ask(_own_bytes, runner.decoder, runner.cache)


def main() -> None:
    parser = make_parser(__doc__)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--enable-expert-parallel", action="store_true")
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    configs = {
        workers: ModelConfig(
            locate(args.model), tensor_parallel_size=workers, enable_expert_parallel=args.enable_expert_parallel
        )
        for workers in (1, 2)
    }
    rates: dict[int, list[float]] = {workers: [] for workers in configs}
    tokens = {}
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        leaders = {workers: stack.enter_context(ProcessPoolExecutor(1, spawn)) for workers in configs}
        for turn in range(args.rounds):
            for workers in list(configs)[:: (-1) ** turn]:
                rate, tokens[workers] = leaders[workers].submit(_decode, configs[workers], args.context).result()
                rates[workers].append(rate)
        held = {workers: leaders[workers].submit(_holdings, configs[workers]).result() for workers in configs}

    print("workers  tokens/s   weights, MiB   cache   resident")
    for workers, each in held.items():
        for sizes in each:
            print(f"{workers:>7}{median(rates[workers]):>10.2f}" + "".join(f"{size >> 20:>11,}" for size in sizes))
    print(f"The replies are {'the same' if tokens[1] == tokens[2] else 'DIFFERENT'}.")
    verdict("Two workers' decode against one's", median(b / a for a, b in zip(*rates.values(), strict=True)), 0.8)
    one, most = (max(weights + kv_cache for weights, kv_cache, _ in each) for each in held.values())
    print(f"The larger worker holds {most / one:.1%} of one's weights and cache (target under 60%)")


if __name__ == "__main__":
    main()
