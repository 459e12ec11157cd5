"""How many tokens a budget holds in each form, and whether the process's real memory agrees. Linux, on a CPU.

    python benchmarks/capacity.py [MODEL]

Each form runs in a fresh process, which fills its cache with distinct prompts, each as long as it allows.
"""

import ctypes
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from workload import bundle_path, make_parser, prompt, timed, verdict

from aquaserve.config.settings import EngineConfig, ModelConfig
from aquaserve.engine.engine import Engine
from aquaserve.models.loading.hub import locate
from aquaserve.models.loading.model import load_model, open_bundle

BUDGET = 64 << 20


def resident() -> int:
    ctypes.CDLL(None).malloc_trim(0)  # or memory that loading freed would be used again unseen
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("RssAnon"))
    return int(line.split()[1]) << 10


def fill(config: ModelConfig, bundle: Path, form: str) -> tuple[int, int, int, int]:
    """The tokens that it says fit, the longest request, the most that it held, and the memory that they took."""
    settings = EngineConfig(kv_cache=form, kv_cache_memory_bytes=BUDGET, max_model_len=8192)
    engine = Engine(load_model(config), settings, open_bundle(bundle, config))
    engine.runner.forward(len(engine.runner.ids))  # with no work for the cache, this touches only the activations
    info, before, pages, launch = engine.info, resident(), [], engine.runner.launch
    engine.runner.launch = lambda *step: pages.extend(engine.scheduler.cache.pool.pages) or launch(*step)
    fits = info.num_blocks * info.block_size
    for seed in range(-(-fits // info.max_model_len)):
        timed(engine, prompt(info.max_model_len - 1, seed), 1)
    return fits, info.max_model_len, max(pages) * info.block_size, resident() - before


def main() -> None:
    args = make_parser(__doc__).parse_args()
    config, held = ModelConfig(locate(args.model)), {}
    for form in ("exact", "aqua", "adaptive"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            fits, longest, held[form], grown = process.submit(fill, config, bundle_path(args, config), form).result()
        print(
            f"{form:<9}{fits:>7,} tokens fit, {longest:,} in one request; {held[form]:,} took {grown / 2**20:.1f} MiB"
        )
    for form in ("aqua", "adaptive"):
        verdict(f"{form} against exact", held[form] / held["exact"], 6)


if __name__ == "__main__":
    main()
